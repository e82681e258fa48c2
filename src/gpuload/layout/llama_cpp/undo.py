"""The inverses of llama.cpp's conversions. Each step edits one block's tensors, still under llama.cpp's names."""

import math
import re
from collections import defaultdict
from collections.abc import Callable

from gpuload import lazy
from gpuload.layout.experts import stack_numbered
from gpuload.layout.llama_cpp.model import Block, UnknownConversionError
from gpuload.lazy import LazyTensor

Step = Callable[[Block], None]


def ranked(tensor: LazyTensor, *ranks: int) -> LazyTensor:
    if len(tensor.shape) not in ranks or 0 in tensor.shape:
        raise lazy.blame(tensor, f"its shape {list(tensor.shape)} does not suit its name; try names='stored'")
    return tensor


def renamed(old: str, new: str, when: Callable[[Block], bool] = bool) -> Step:
    """For a stem that means one thing in some blocks, and another in others."""

    def step(block: Block) -> None:
        for suffix in block.having(old) if when(block) else ():
            block.put(new + suffix, block.pop(old + suffix))

    return step


def joined(whole: str, *parts: str, dim: int = 0) -> Step:
    """The checkpoint has one tensor where the GGUF has several."""

    def step(block: Block) -> None:
        for suffix in block.having(parts[0]):
            if all(part + suffix in block for part in parts):
                tensors = [ranked(block.pop(part + suffix), *range(dim + 1, 5)) for part in parts]
                block.put(whole + suffix, lazy.cat(tensors, dim))

    return step


def transposed(*stems: str) -> Step:
    def step(block: Block) -> None:
        for name in block.keys() & {f"{stem}.weight" for stem in stems}:
            block[name] = lazy.transpose(ranked(block[name], 2, 3))

    return step


def as_rows(*names: str) -> Step:
    """A matrix of one row may be stored as a vector."""

    def step(block: Block) -> None:
        for name in block.keys() & set(names):
            if len(block[name].shape) == 1:
                block[name] = lazy.stack([block[name]])

    return step


def as_vectors(*names: str) -> Step:
    def step(block: Block) -> None:
        for name in block.keys() & set(names):
            block[name] = lazy.reshape(block[name], [math.prod(block[name].shape)])

    return step


def norms_minus_one(*but: str) -> Step:
    """llama.cpp adds the 1 that these models add to a norm's weight as they run."""

    def step(block: Block) -> None:
        for name, tensor in block.items():
            if name.endswith("norm.weight") and name.removesuffix(".weight") not in but:
                block[name] = lazy.fixed_up(tensor, lazy.MINUS_ONE)

    return step


# Attention


def _heads(block: Block) -> tuple[int, int]:
    heads = block.count("attention.head_count")
    return heads, block.count("attention.head_count_kv", heads)


def _qkv(fused: LazyTensor, heads: int, kv_heads: int) -> list[LazyTensor]:
    width, rest = divmod(ranked(fused, 1, 2).shape[0], heads + 2 * kv_heads)
    if rest or heads % kv_heads:
        raise lazy.blame(fused, f"its {fused.shape[0]} rows do not make {heads} query and {kv_heads} key-value heads")
    return lazy.split(fused, 0, [heads * width, kv_heads * width, kv_heads * width])


def split_qkv(block: Block, query_parts: int = 1) -> None:
    """Files made with --fuse-qkv. A query has two parts if it carries its gate."""
    for suffix in block.having("attn_qkv"):
        heads, kv_heads = (1, 1) if "ssm_a" in block else _heads(block)  # Kimi's linear layers have equal thirds
        thirds = _qkv(block.pop(f"attn_qkv{suffix}"), heads * query_parts, kv_heads)
        for letter, rows in zip("qkv", thirds, strict=True):
            block.put(f"attn_{letter}{suffix}", rows)


def qkv_by_head(block: Block) -> None:
    """[Q; K; V] back to (its queries, k, v) for each key-value head."""
    for suffix in block.having("attn_qkv"):
        heads, groups = _heads(block)
        thirds = _qkv(block[f"attn_qkv{suffix}"], heads, groups)
        block[f"attn_qkv{suffix}"] = interleaved(thirds, groups)


def interleaved(tensors: list[LazyTensor], groups: int) -> LazyTensor:
    """Cut the rows of each into `groups` runs, and take one run from each in turn."""
    grouped = [lazy.unflatten(tensor, 0, [groups, tensor.shape[0] // groups]) for tensor in tensors]
    return lazy.flatten(lazy.cat(grouped, 1), 0)


def unzip_qk(block: Block) -> None:
    """llama.cpp rotates neighbouring rows together; Hugging Face pairs the halves of a head."""
    for which, stem in enumerate(("attn_q", "attn_k")):
        for suffix in block.having(stem):
            block[stem + suffix] = lazy.unzip_rows(ranked(block[stem + suffix], 1, 2), _heads(block)[which])


def zip_rotated_rows(block: Block) -> None:
    """GLM rotates neighbouring rows. For a model that takes images, llama.cpp puts the even ones before the odd."""
    if "rope.dimension_sections" not in block.settings:
        return
    for which, stem in enumerate(("attn_q", "attn_k")):
        for suffix in block.having(stem):
            tensor = ranked(block[stem + suffix], 1, 2)
            heads = _heads(block)[which]
            width = tensor.shape[0] // heads
            count = block.count("rope.dimension_count")
            rotated, others = lazy.split(lazy.unflatten(tensor, 0, [heads, width]), 1, [count, width - count])
            zipped = lazy.transpose_runs(rotated, 1, (1, 2, count // 2, 1))
            block[stem + suffix] = lazy.flatten(lazy.cat([zipped, others], 1), 0)


def join_kv_b(block: Block) -> None:
    """For each head, the rows of `attn_k_b` transposed and then those of `attn_v_b`."""
    if "attn_k_b.weight" in block and "attn_v_b.weight" in block:
        keys = ranked(block.pop("attn_k_b.weight"), 3)
        values = block.pop("attn_v_b.weight")
        if "attn_kv_b.weight" not in block:  # some converters write both forms
            block["attn_kv_b.weight"] = lazy.flatten(lazy.cat([lazy.transpose(keys), values], 1), 0)


# Experts


def stack_experts(block: Block) -> None:
    """Old files have a tensor for each expert. In any file, the metadata must agree on their number."""
    numbered: dict[str, dict[int, LazyTensor]] = defaultdict(dict)
    for name in list(block):
        if match := re.fullmatch(r"(ffn_(?:gate|up|down))\.(0|[1-9][0-9]{0,8})\.weight", name):
            numbered[match[1]][int(match[2])] = block.pop(name)
    count = max((max(members) + 1 for members in numbered.values()), default=0)
    for stem, members in numbered.items():
        expected = max(count, block.count("expert_count", count))
        block.put(f"{stem}_exps.weight", stack_numbered(members, expected, stem + ".{}.weight", "names='stored'"))
    for name, stacked in block.items():
        if name.endswith("_exps.weight"):
            held = ranked(stacked, 3).shape[0]
            expected = block.count("expert_count", held)
            if held != expected:
                cause = f"it holds {held} experts, but the metadata says {expected}"
                raise lazy.blame(stacked, f"{cause}; try names='stored'")


def split_gate_up(block: Block) -> None:
    """Files made with --fuse-gate-up-exps."""
    if fused := block.pop("ffn_gate_up_exps.weight", None):
        gate, up = lazy.split(fused, 1, [ranked(fused, 3).shape[1] // 2] * 2)
        block.put("ffn_gate_exps.weight", gate)
        block.put("ffn_up_exps.weight", up)


join_gate_up = joined("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", dim=1)


def interleave_gate_up(block: Block) -> None:
    for suffix in block.having("ffn_gate_exps"):
        if f"ffn_up_exps{suffix}" in block:
            pair = [ranked(block.pop(f"ffn_{half}_exps{suffix}"), 2, 3) for half in ("gate", "up")]
            block.put(f"ffn_gate_up_exps{suffix}", lazy.flatten(lazy.stack(pair, 2), 1))


def flatten_experts(block: Block) -> None:
    for name, tensor in block.items():
        if name.endswith("_exps.weight"):
            block[name] = lazy.flatten(ranked(tensor, 3), 0)


# State-space and linear-attention layers


def log_of_decay(block: Block) -> None:
    """`ssm_a` is -exp(A_log)."""
    if "ssm_a" in block:
        block["ssm_a"] = lazy.fixed_up(block["ssm_a"], lazy.LOG_OF_MINUS)


def depthwise_kernels(block: Block) -> None:
    """A convolution is [channels, 1, width], whatever ones llama.cpp has added or dropped."""
    for name, tensor in block.items():
        if name.startswith(("ssm_conv1d", "shortconv.conv")) and name.endswith(".weight"):
            *channels, width = ranked(tensor, 2, 3, 4).shape
            block[name] = lazy.reshape(tensor, [math.prod(channels), 1, width])


def _delta_rule_sizes(block: Block) -> tuple[int, int, int]:
    """The number of key heads, and the rows that all keys and all values take."""
    key_heads = block.count("ssm.group_count")
    return key_heads, key_heads * block.count("ssm.state_size"), block.count("ssm.inner_size")


def split_delta_rule(block: Block) -> None:
    """Newer files join projections of one input, in the order named."""
    if fused := block.pop("attn_qkv_gate.weight", None):
        _, keys, values = _delta_rule_sizes(block)
        qkv, gate = lazy.split(fused, 0, [2 * keys + values, values])
        block.put("attn_qkv.weight", qkv)
        block.put("attn_gate.weight", gate)
    if fused := block.pop("ssm_beta_alpha.weight", None):
        beta, alpha = lazy.split(fused, 0, [block.count("ssm.time_step_rank")] * 2)
        block.put("ssm_beta.weight", beta)
        block.put("ssm_alpha.weight", alpha)
    if "ssm_a" in block and "attn_qkv.weight" in block:  # in other layers that name is attention's
        block.put("ssm_qkv.weight", block.pop("attn_qkv.weight"))


def group_value_heads(block: Block) -> None:
    """With K key heads and R value heads for each, llama.cpp moves value head k * R + r to place r * K + k."""
    if "ssm_a" not in block:
        return
    key_heads, keys, values = _delta_rule_sizes(block)
    value_heads = block.count("ssm.time_step_rank")
    if value_heads % key_heads:
        raise UnknownConversionError(f"its {value_heads} value heads do not divide among {key_heads} key heads")
    if value_heads == key_heads or block.settings.get("ssm.v_head_reordered") is False:
        return

    def grouped(tensor: LazyTensor, dim: int) -> LazyTensor:
        width = ranked(tensor, *range(dim + 1, 4)).shape[dim] // value_heads
        return lazy.transpose_runs(tensor, dim, (1, value_heads // key_heads, key_heads, width))

    for name, tensor in block.items():
        if name in ("attn_gate.weight", "ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"):
            block[name] = grouped(tensor, 0)
        elif name in ("ssm_qkv.weight", "ssm_conv1d.weight"):
            queries_and_keys, value_rows = lazy.split(tensor, 0, [2 * keys, values])
            block[name] = lazy.cat([queries_and_keys, grouped(value_rows, 0)], 0)
        elif name == "ssm_out.weight":
            block[name] = grouped(tensor, 1)


def qkvz_by_head(block: Block) -> None:
    """Qwen3-Next keeps (q, k, its values, their gates) for each key head."""
    if "ssm_qkv.weight" in block and "attn_gate.weight" in block:
        key_heads, keys, values = _delta_rule_sizes(block)
        qkv = lazy.split(block.pop("ssm_qkv.weight"), 0, [keys, keys, values])
        block.put("ssm_in.weight", interleaved([*qkv, ranked(block.pop("attn_gate.weight"), 2)], key_heads))


REGROUP = (split_qkv, stack_experts, split_gate_up)  # what the converter's options and older versions may have done
LLAMA = (*REGROUP, unzip_qk)
MAMBA = (log_of_decay, depthwise_kernels)
MAMBA2 = (*MAMBA, as_vectors("ssm_a", "ssm_d", "ssm_norm.weight"))
FUSED_EXPERTS = (split_qkv, stack_experts, join_gate_up)
INPUT_MAJOR = (*FUSED_EXPERTS, transposed("ffn_gate_up_exps", "ffn_down_exps"))  # experts are [E, in, out]
