"""The three layouts of a mixture of experts: stacked, fused and separate."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from gpuload import lazy
from gpuload.errors import listing
from gpuload.layout import gate_up
from gpuload.lazy import LazyTensor

Tensors = dict[str, LazyTensor]

NUMBERED = re.compile(r"(?P<experts>(?:.*\.)?experts)\.(?P<number>0|[1-9][0-9]{0,8})\.(?P<rest>.+)", re.DOTALL)
_STACKED = re.compile(r"((?:.*\.)?experts)\.(gate_proj|up_proj|down_proj|w1|w2|w3)\.(.+)")
_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")


def configured_count(settings: Mapping[str, Any]) -> int:
    """How many experts a layer has by config.json, or 0 if that does not say."""
    return next((settings[key] for key in _COUNT_KEYS if type(settings.get(key)) is int), 0)


def layout_of(names: Collection[str]) -> str:
    """The layout in which these names hold their experts."""
    if any(NUMBERED.fullmatch(name) for name in names):
        return "separate"
    return "fused" if any(name.endswith("experts.gate_up_proj") for name in names) else "stacked"


def stack_numbered(members: dict[int, LazyTensor], count: int, template: str, way_out: str) -> LazyTensor:
    if len(members) < count:
        missing = list(islice((n for n in range(count) if n not in members), 20))
        first = template.replace("{}", str(missing[0]), 1)
        cause = (
            f"{count - len(members)} of {count} experts are missing (numbers {listing(missing, 20)}), such as '{first}'"
        )
        raise lazy.blame(members[min(members)], f"{cause}; load every shard, or use {way_out}")
    return lazy.stack([members[number] for number in range(count)])


def collected(entries: Iterator[tuple[str, LazyTensor]]) -> Tensors:
    tensors: Tensors = {}
    for name, tensor in entries:
        if tensors.setdefault(name, tensor) is not tensor:
            raise lazy.blame(tensor, f"two tensors would be named '{name}'; use names='stored'")
    return tensors


def _stacked(tensors: Tensors, configured: int) -> Iterator[tuple[str, LazyTensor]]:
    groups: dict[tuple[str, str], dict[int, LazyTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if "experts." in name and (match := NUMBERED.fullmatch(name)):
            groups[match["experts"], match["rest"]][int(match["number"])] = tensor
        else:
            yield name, tensor
    counts: dict[str, int] = defaultdict(lambda: configured)
    for (prefix, _), members in groups.items():
        counts[prefix] = max(counts[prefix], max(members) + 1)
    for (prefix, rest), members in groups.items():
        stacked = stack_numbered(members, counts[prefix], f"{prefix}.{{}}.{rest}", "experts='separate'")
        yield f"{prefix}.{rest}", stacked


def _is_stacked(tensors: Tensors, name: str) -> re.Match[str] | None:
    match = _STACKED.fullmatch(name)
    weight = tensors.get(f"{match[1]}.{match[2]}.weight") if match else None
    return match if weight and len(weight.shape) == 3 and tensors[name].shape[:1] == weight.shape[:1] else None


def _separate(tensors: Tensors) -> Iterator[tuple[str, LazyTensor]]:
    for name, tensor in tensors.items():
        if (match := _is_stacked(tensors, name)) and 0 not in tensor.shape and tensor.stored_as.kind != "unknown":
            yield from ((f"{match[1]}.{n}.{match[2]}.{match[3]}", one) for n, one in enumerate(lazy.unbind(tensor)))
        else:
            yield name, tensor


def _fused(tensors: Tensors) -> Iterator[tuple[str, LazyTensor]]:
    for name, tensor in tensors.items():
        match = _is_stacked(tensors, name)
        if not match or match[3] not in ("weight", "bias"):
            yield name, tensor
            continue
        prefix, projection, kind = match.groups()
        gate, up, down = next(trio for trio in _PROJECTIONS if projection in trio)
        suffix = "_bias" if kind == "bias" else ""
        if projection == down:
            yield f"{prefix}.down_proj{suffix}", tensor
            continue
        other_name = f"{prefix}.{up if projection == gate else gate}.{kind}"
        other = tensors.get(other_name)
        if other is None or other.shape != tensor.shape or len(tensor.shape) < 2:
            cause = f"has shape {list(other.shape)}, not {list(tensor.shape)}" if other else "is missing"
            raise lazy.blame(tensor, f"it cannot be fused, as '{other_name}' {cause}; use experts='stacked'")
        if projection == gate:
            yield f"{prefix}.gate_up_proj{suffix}", replace(lazy.cat([tensor, other], 1), fused_dim=1)


def arranged(tensors: Tensors, layout: str, configured: int = 0) -> Tensors:
    result = gate_up.marked(collected(_separate(tensors) if layout == "separate" else _stacked(tensors, configured)))
    return collected(_fused(result)) if layout == "fused" else result
