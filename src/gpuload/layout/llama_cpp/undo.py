"""The inverses of llama.cpp's conversions, as far as several families share them.

A step edits one layer's tensors in place, while they still have llama.cpp's names. It runs on every layer, and on the
tensors outside them, so it passes over a layer that lacks what it concerns.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from gpuload import lazy
from gpuload.layout.experts import stack_numbered
from gpuload.layout.llama_cpp.model import NUMBER, GgufLayer
from gpuload.lazy import Lazy

Step = Callable[[GgufLayer], None]

_GGML_MAX_DIMS = 4
_ONE_EXPERT = re.compile(rf"(?P<stem>ffn_(?:gate|up|down))\.(?P<number>{NUMBER})\.weight")

# Helpers for writing steps


def require_rank(tensor: Lazy, *ranks: int) -> Lazy:
    """Return the tensor, or raise if it is empty or has none of these numbers of dimensions."""
    if len(tensor.shape) not in ranks or 0 in tensor.shape:
        raise lazy.tensor_error(tensor, f"its shape {list(tensor.shape)} does not suit its name; try names='stored'")
    return tensor


def require_dim(tensor: Lazy, dim: int) -> Lazy:
    """Return the tensor, or raise if it is empty or has no dimension `dim`."""
    return require_rank(tensor, *range(dim + 1, _GGML_MAX_DIMS + 1))


def rename(layer: GgufLayer, old_stem: str, new_stem: str) -> None:
    """Give a layer's weight and bias a new stem, where the old one means different things in different layers."""
    for suffix in layer.suffixes(old_stem):
        layer.add(new_stem + suffix, layer.pop(old_stem + suffix))


def interleave(tensors: list[Lazy], groups: int) -> Lazy:
    """Cut the rows of each tensor into `groups` runs, and take one run from each tensor in turn."""
    grouped = [lazy.unflatten(tensor, 0, [groups, tensor.shape[0] // groups]) for tensor in tensors]
    return lazy.flatten(lazy.cat(grouped, 1), 0)


# Functions that make a step


def join(stem: str, *part_stems: str, dim: int = 0) -> Step:
    """Make a step that concatenates several of the GGUF's tensors into the one that the checkpoint has."""

    def step(layer: GgufLayer) -> None:
        for suffix in layer.suffixes(part_stems[0]):
            names = [part_stem + suffix for part_stem in part_stems]
            if all(name in layer for name in names):
                parts = [require_dim(layer.pop(name), dim) for name in names]
                layer.add(stem + suffix, lazy.cat(parts, dim))

    return step


def apply(change: Callable[[Lazy], Lazy], *names: str) -> Step:
    """Make a step that applies a function to each of these tensors."""

    def step(layer: GgufLayer) -> None:
        for name in names:
            if name in layer:
                layer[name] = change(layer[name])

    return step


def transpose(*names: str) -> Step:
    """Make a step for matrices, or stacks of matrices, that the checkpoint has as [in, out]."""
    return apply(lambda tensor: lazy.transpose(require_rank(tensor, 2, 3)), *names)


def as_matrices(*names: str) -> Step:
    """Make a step for matrices of one row, which may be stored as vectors."""
    return apply(lambda tensor: lazy.stack([tensor]) if len(tensor.shape) == 1 else tensor, *names)


def as_vectors(*names: str) -> Step:
    """Make a step for vectors to which llama.cpp gives a second dimension."""
    return apply(lambda tensor: lazy.reshape(tensor, [math.prod(tensor.shape)]), *names)


def minus_one(tensor: Lazy) -> Lazy:
    return lazy.apply_fixup(tensor, lazy.MINUS_ONE)


def norms_minus_one(*, but: str | None = None) -> Step:
    """Make a step for a model that adds 1 to its norms' weights, where llama.cpp stores the sum. `but` is exempt."""

    def step(layer: GgufLayer) -> None:
        for name, tensor in layer.items():
            if name.endswith("norm.weight") and name != but:
                layer[name] = minus_one(tensor)

    return step


# Attention


def head_counts(layer: GgufLayer) -> tuple[int, int]:
    """The layer's query heads, and its key-value heads."""
    heads = layer.count("attention.head_count")
    return heads, layer.count("attention.head_count_kv", heads)


def queries_and_keys(layer: GgufLayer) -> Iterator[tuple[str, int]]:
    """Yield the name of each weight and bias of Q and K, with the number of heads that its rows make."""
    for suffix in layer.suffixes("attn_q"):
        heads, _ = head_counts(layer)
        yield "attn_q" + suffix, heads
    for suffix in layer.suffixes("attn_k"):
        _, kv_heads = head_counts(layer)
        yield "attn_k" + suffix, kv_heads


def unzip_qk(layer: GgufLayer) -> None:
    """llama.cpp's RoPE rotates neighbouring rows together, and Hugging Face's pairs the two halves of a head."""
    for name, heads in queries_and_keys(layer):
        layer[name] = lazy.unzip_rows(require_rank(layer[name], 1, 2), heads)


def split_qkv(layer: GgufLayer, query_width: int = 1) -> None:
    """Undo --fuse-qkv. `query_width` is 2 if each query head carries its gate, and so is twice as wide as a key."""
    for suffix in layer.suffixes("attn_qkv"):
        if "ssm_a" in layer:  # Kimi's linear layers have equal thirds
            heads = kv_heads = 1
        else:
            heads, kv_heads = head_counts(layer)
        thirds = _split_in_three(layer.pop("attn_qkv" + suffix), heads * query_width, kv_heads)
        for stem, third in zip(("attn_q", "attn_k", "attn_v"), thirds, strict=True):
            layer.add(stem + suffix, third)


def qkv_by_head(layer: GgufLayer) -> None:
    """llama.cpp has all of Q, then K, then V. The checkpoint has (queries, key, value) for each key-value head."""
    for suffix in layer.suffixes("attn_qkv"):
        heads, kv_heads = head_counts(layer)
        thirds = _split_in_three(layer["attn_qkv" + suffix], heads, kv_heads)
        layer["attn_qkv" + suffix] = interleave(thirds, kv_heads)


def _split_in_three(fused: Lazy, heads: int, kv_heads: int) -> list[Lazy]:
    """Split [(heads + 2 * kv_heads) * head_dim, ...] in three."""
    rows = require_rank(fused, 1, 2).shape[0]
    head_dim, remainder = divmod(rows, heads + 2 * kv_heads)
    if remainder or heads % kv_heads:
        raise lazy.tensor_error(fused, f"its {rows} rows do not make {heads} query and {kv_heads} key-value heads")
    return lazy.split(fused, 0, [heads * head_dim, kv_heads * head_dim, kv_heads * head_dim])


# Experts


def stack_experts(layer: GgufLayer) -> None:
    """Old files have a tensor for each expert. In any file, the metadata must agree on their number."""
    experts_by_stem: dict[str, dict[int, Lazy]] = defaultdict(dict)
    seen = 0
    for name in list(layer):
        match = _ONE_EXPERT.fullmatch(name)
        if match:
            number = int(match["number"])
            experts_by_stem[match["stem"]][number] = layer.pop(name)
            seen = max(seen, number + 1)
    for stem, experts in experts_by_stem.items():
        count = max(seen, layer.count("expert_count", seen))
        layer.add(f"{stem}_exps.weight", stack_numbered(experts, count, stem + ".{}.weight", "names='stored'"))

    for name, stacked in layer.items():
        if name.endswith("_exps.weight"):
            held = require_rank(stacked, 3).shape[0]
            claimed = layer.count("expert_count", held)
            if held != claimed:
                cause = f"it holds {held} experts, but the metadata says {claimed}"
                raise lazy.tensor_error(stacked, f"{cause}; try names='stored'")


def split_gate_up(layer: GgufLayer) -> None:
    """Undo --fuse-gate-up-exps, which makes [experts, 2 * width, hidden]."""
    if "ffn_gate_up_exps.weight" in layer:
        fused = require_rank(layer.pop("ffn_gate_up_exps.weight"), 3)
        width = fused.shape[1] // 2
        gate, up = lazy.split(fused, 1, [width, width])
        layer.add("ffn_gate_exps.weight", gate)
        layer.add("ffn_up_exps.weight", up)


join_gate_up = join("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", dim=1)
transpose_experts = transpose("ffn_gate_up_exps.weight", "ffn_down_exps.weight")


# State-space and linear-attention layers

log_of_decay = apply(lambda decay: lazy.apply_fixup(decay, lazy.LOG_OF_MINUS), "ssm_a")  # it is stored as -exp(A_log)


def depthwise_kernels(layer: GgufLayer) -> None:
    """A convolution's kernel is [channels, 1, width], whatever dimensions of 1 llama.cpp has added or dropped."""
    for name, tensor in layer.items():
        if name.startswith(("ssm_conv1d", "shortconv.conv")) and name.endswith(".weight"):
            *channel_sizes, width = require_rank(tensor, 2, 3, 4).shape
            layer[name] = lazy.reshape(tensor, [math.prod(channel_sizes), 1, width])


# Sequences of steps

# The converter's options, and its older versions, group matrices in several ways. Most families start with one of these
# two, which reach the checkpoint's way from any of them.
SEPARATE_MATRICES = (split_qkv, stack_experts, split_gate_up)
FUSED_EXPERTS = (split_qkv, stack_experts, join_gate_up)

LLAMA = (*SEPARATE_MATRICES, unzip_qk)
TRANSPOSED_EXPERTS = (*FUSED_EXPERTS, transpose_experts)
MAMBA = (log_of_decay, depthwise_kernels)
MAMBA2 = (*MAMBA, as_vectors("ssm_a", "ssm_d", "ssm_norm.weight"))
