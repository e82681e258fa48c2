"""The inverses of llama.cpp's conversions. Each step edits one block's tensors, still under llama.cpp's names."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gpuload import lazy
from gpuload.layout.experts import stack_numbered
from gpuload.lazy import LazyTensor

Block = dict[str, LazyTensor]
Settings = Mapping[str, Any]  # the architecture's metadata, without its prefix
Step = Callable[[Block, Settings], None]


class UnknownConversionError(Exception):
    """The Hugging Face form of this GGUF is not known in full."""


def _count(settings: Settings, key: str, default: int | None = None) -> int:
    value = settings.get(key, default)
    if type(value) is not int or value < 1:
        raise UnknownConversionError(f"its metadata gives no single positive {key}")
    return value


def _heads(settings: Settings) -> tuple[int, int]:
    heads = _count(settings, "attention.head_count")
    return heads, _count(settings, "attention.head_count_kv", heads)


def _having(block: Block, stem: str) -> Iterator[str]:
    return (suffix for suffix in (".weight", ".bias") if stem + suffix in block)


def _ranked(tensor: LazyTensor, *ranks: int) -> LazyTensor:
    if len(tensor.shape) not in ranks or 0 in tensor.shape:
        raise lazy.blame(tensor, f"its shape {list(tensor.shape)} does not suit its name; try names='stored'")
    return tensor


def _put(block: Block, name: str, tensor: LazyTensor) -> None:
    if block.setdefault(name, tensor) is not tensor:
        raise UnknownConversionError(f"it holds {name} in two forms")


def _qkv(fused: LazyTensor, settings: Settings) -> list[LazyTensor]:
    heads, kv_heads = _heads(settings)
    width, rest = divmod(_ranked(fused, 1, 2).shape[0], heads + 2 * kv_heads)
    if rest or heads % kv_heads:
        raise lazy.blame(fused, f"its {fused.shape[0]} rows do not make {heads} query and {kv_heads} key-value heads")
    k, v = heads * width, (heads + kv_heads) * width
    return [lazy.narrow(fused, 0, *rows) for rows in ((0, k), (k, v), (v, fused.shape[0]))]


def split_qkv(block: Block, settings: Settings) -> None:
    """Files made with --fuse-qkv."""
    for suffix in _having(block, "attn_qkv"):
        for letter, rows in zip("qkv", _qkv(block.pop(f"attn_qkv{suffix}"), settings), strict=True):
            _put(block, f"attn_{letter}{suffix}", rows)


def qkv_by_head(block: Block, settings: Settings) -> None:
    """[Q; K; V] back to (its queries, k, v) for each key-value head."""
    for suffix in _having(block, "attn_qkv"):
        groups = _heads(settings)[1]
        thirds = [(rows, rows.shape[0] // groups) for rows in _qkv(block[f"attn_qkv{suffix}"], settings)]
        runs = [lazy.narrow(rows, 0, g * each, (g + 1) * each) for g in range(groups) for rows, each in thirds]
        block[f"attn_qkv{suffix}"] = lazy.cat(runs, 0)


def unzip_qk(block: Block, settings: Settings) -> None:
    """llama.cpp rotates neighbouring rows together; Hugging Face pairs the halves of a head."""
    for which, stem in enumerate(("attn_q", "attn_k")):
        for suffix in _having(block, stem):
            block[stem + suffix] = lazy.unzip_rows(_ranked(block[stem + suffix], 1, 2), _heads(settings)[which])


def regroup_experts(block: Block, settings: Settings) -> None:
    """Old files have a tensor for each expert, and some new ones have gate and up in one."""
    numbered: dict[str, dict[int, LazyTensor]] = defaultdict(dict)
    for name in list(block):
        if match := re.fullmatch(r"(ffn_(?:gate|up|down))\.(0|[1-9][0-9]{0,8})\.weight", name):
            numbered[match[1]][int(match[2])] = block.pop(name)
    count = max((max(members) + 1 for members in numbered.values()), default=0)
    for stem, members in numbered.items():
        expected = max(count, _count(settings, "expert_count", count))
        _put(block, f"{stem}_exps.weight", stack_numbered(members, expected, stem + ".{}.weight", "names='stored'"))
    if fused := block.pop("ffn_gate_up_exps.weight", None):
        rows = _ranked(fused, 3).shape[1]
        _put(block, "ffn_gate_exps.weight", lazy.narrow(fused, 1, 0, rows // 2))
        _put(block, "ffn_up_exps.weight", lazy.narrow(fused, 1, rows // 2, rows))
    for stem in "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps":
        if stacked := block.get(f"{stem}.weight"):
            held = _ranked(stacked, 3).shape[0]
            if held != (expected := _count(settings, "expert_count", held)):
                raise lazy.blame(
                    stacked, f"it holds {held} experts, but the metadata says {expected}; try names='stored'"
                )


def shared_gate_as_row(block: Block, settings: Settings) -> None:
    gate = block.get("ffn_gate_inp_shexp.weight")
    if gate and len(gate.shape) == 1:
        block["ffn_gate_inp_shexp.weight"] = lazy.stack([gate])


def norms_minus_one(block: Block, settings: Settings) -> None:
    for name, tensor in block.items():
        if name.endswith("norm.weight"):
            block[name] = lazy.fixed_up(tensor, lazy.MINUS_ONE)


def transposed(*stems: str) -> Step:
    def step(block: Block, settings: Settings) -> None:
        for name in block.keys() & {f"{stem}.weight" for stem in stems}:
            block[name] = lazy.transpose(_ranked(block[name], 2, 3))

    return step


def join_kv_b(block: Block, settings: Settings) -> None:
    """For each head, the rows of `attn_k_b` transposed and then those of `attn_v_b`."""
    if "attn_k_b.weight" in block and "attn_v_b.weight" in block:
        k, v = block.pop("attn_k_b.weight"), block.pop("attn_v_b.weight")
        if "attn_kv_b.weight" not in block:  # some converters write both forms
            block["attn_kv_b.weight"] = lazy.flatten(lazy.cat([lazy.transpose(_ranked(k, 3)), v], 1), 0)


def interleave_gate_up(block: Block, settings: Settings) -> None:
    for suffix in _having(block, "ffn_gate_exps"):
        if f"ffn_up_exps{suffix}" in block:
            pair = [_ranked(block.pop(f"ffn_{half}_exps{suffix}"), 2, 3) for half in ("gate", "up")]
            _put(block, f"ffn_gate_up_exps{suffix}", lazy.flatten(lazy.stack(pair, 2), 1))


def flatten_experts(block: Block, settings: Settings) -> None:
    for name, tensor in block.items():
        if name.endswith("_exps.weight"):
            block[name] = lazy.flatten(_ranked(tensor, 3), 0)
