"""The three layouts of a mixture of experts. For E experts with H inputs and I hidden units:

separate   experts.<number>.up_proj.weight   [I, H]
stacked    experts.up_proj.weight            [E, I, H]
fused      experts.gate_up_proj              [E, 2 * I, H], with gate before up
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from gpuload import lazy
from gpuload.errors import listing
from gpuload.layout import Tensors, shards
from gpuload.lazy import Lazy

_Entry = tuple[str, Lazy]  # a name and its tensor


class _Projections(NamedTuple):
    """The names of an expert's three matrices."""

    gate: str
    up: str
    down: str


NUMBERED = re.compile(r"(?P<experts>(?:.*\.)?experts)\.(?P<number>0|[1-9][0-9]{0,8})\.(?P<rest>.+)", re.DOTALL)
_STACKED = re.compile(
    r"(?P<experts>(?:.*\.)?experts)\.(?P<projection>gate_proj|up_proj|down_proj|w1|w2|w3)\.(?P<attribute>.+)"
)
# Unsloth gives gpt-oss a list of Linear layers for each of its experts' two parameters, so that they can be quantized.
_LISTED = re.compile(
    r"(?P<parameter>.*experts\.(?:gate_up|down)_proj)s\.(?P<number>[0-9]{1,9})\.(?P<attribute>weight|bias)"
)
_LLAMA_NAMES = _Projections(gate="gate_proj", up="up_proj", down="down_proj")
_MIXTRAL_NAMES = _Projections(gate="w1", up="w3", down="w2")
_FUSED_SUFFIXES = {"weight": "", "bias": "_bias"}
_FUSED_NAMES = ("experts.down_proj", "experts.down_proj_bias")  # those that begin as a stacked name does
_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
_MOST_SHOWN = 20  # of the missing experts, in a message


def configured_count(settings: Mapping[str, Any]) -> int:
    """Return the number of experts in a layer by config.json, or 0 if it gives none."""
    for key in _COUNT_KEYS:
        count = settings.get(key)
        if type(count) is int:
            return count
    return 0


def layout_of(names: Collection[str]) -> str:
    """Return "separate", "fused" or "stacked": the layout in which tensors with these names hold their experts."""
    if any(NUMBERED.fullmatch(name) or _LISTED.fullmatch(name) for name in names):
        return "separate"
    if any(name.endswith("experts.gate_up_proj") for name in names):
        return "fused"
    return "stacked"


def arrange_experts(tensors: Tensors, layout: str, configured: int = 0) -> Tensors:
    """Put the experts in `layout`. Stacking raises if a layer has fewer than `configured` experts.

    Experts that are stored fused stay fused.
    """
    entries = _unstack_experts(tensors) if layout == "separate" else _stack_experts(tensors, configured)
    result = shards.mark_fused_dims(collect_unique(entries))
    return collect_unique(_fuse_experts(result)) if layout == "fused" else result


def join_gpt_oss_lists(tensors: Tensors, configured: int) -> Tensors:
    """Join Unsloth's lists of gpt-oss experts into the parameters that transformers has: [E, in, out] and [E, out]."""
    lists: dict[tuple[str, str], dict[int, Lazy]] = defaultdict(dict)
    entries = []
    for name, tensor in tensors.items():
        if match := _LISTED.fullmatch(name):
            lists[match["parameter"], match["attribute"]][int(match["number"])] = tensor
        else:
            entries.append((name.replace(".router.linear.", ".router."), tensor))
    for (parameter, attribute), members in lists.items():
        count = max(configured, max(members) + 1)
        stack = stack_numbered(members, count, f"{parameter}s.{{}}.{attribute}", "experts='separate'")
        entries.append(
            (parameter + _FUSED_SUFFIXES[attribute], lazy.transpose(stack) if len(stack.shape) == 3 else stack)
        )
    return collect_unique(entries)


def collect_unique(entries: Iterable[_Entry]) -> Tensors:
    """Make a dict of names and tensors. Two tensors with one name raise."""
    tensors: Tensors = {}
    for name, tensor in entries:
        if tensors.setdefault(name, tensor) is not tensor:
            raise lazy.tensor_error(tensor, f"two tensors would be named '{name}'; use names='stored'")
    return tensors


def stack_numbered(members: dict[int, Lazy], count: int, template: str, remedy: str) -> Lazy:
    """Stack the experts from 0 to `count`, or raise if some are missing.

    For the error, `template` is an expert's name with `{}` for its number, and `remedy` is the option to suggest.
    """
    if len(members) < count:
        all_missing = (number for number in range(count) if number not in members)
        missing = list(islice(all_missing, _MOST_SHOWN))  # the count may be a claim of billions
        example = template.replace("{}", str(missing[0]), 1)
        numbers = listing(missing, _MOST_SHOWN)
        cause = f"{count - len(members)} of {count} experts are missing (numbers {numbers}), such as '{example}'"
        raise lazy.tensor_error(members[min(members)], f"{cause}; load every shard, or use {remedy}")
    return lazy.stack([members[number] for number in range(count)])


def _stack_experts(tensors: Tensors, configured: int) -> Iterator[_Entry]:
    # By what precedes the number and what follows it, and then by the number.
    numbered: dict[tuple[str, str], dict[int, Lazy]] = defaultdict(dict)
    for name, tensor in tensors.items():
        match = NUMBERED.fullmatch(name) if "experts." in name else None  # the plain search is much faster
        if match:
            numbered[match["experts"], match["rest"]][int(match["number"])] = tensor
        else:
            yield name, tensor

    # Every tensor of a layer must reach the highest number that any of them has.
    counts: dict[str, int] = defaultdict(lambda: configured)
    for (experts, _), members in numbered.items():
        counts[experts] = max(counts[experts], max(members) + 1)
    for (experts, rest), members in numbered.items():
        template = f"{experts}.{{}}.{rest}"
        yield f"{experts}.{rest}", stack_numbered(members, counts[experts], template, "experts='separate'")


def numbered_name(stacked_name: str, number: int) -> str:
    """Return the name of one expert of a stack: "experts.w1.weight" and 3 give "experts.3.w1.weight"."""
    before, experts, rest = f".{stacked_name}".rpartition(".experts.")
    return f"{before}{experts}{number}.{rest}".removeprefix(".")


def was_stacked(name: str, tensor: Lazy) -> bool:
    """Whether the tensor is a stack of experts that a safetensors file stores apart, whatever its layer is called."""
    stored = NUMBERED.fullmatch(tensor.pieces[0].name) if tensor.pieces else None
    if stored is None or NUMBERED.fullmatch(name):
        return False
    stored_layer, _, _ = stored["rest"].partition(".")
    return f"{name}.".startswith(f"{stored['experts']}.{stored_layer}.") and not name.endswith(_FUSED_NAMES)


def looks_stacked(name: str, tensors: Mapping[str, Any]) -> bool:
    """Whether a lazy or torch tensor is a stack of experts, by its name and shape. Only the usual names are known."""
    return _match_stacked(tensors, name) is not None


def _match_stacked(tensors: Mapping[str, Any], name: str) -> re.Match[str] | None:
    """Return the parts of the name, if the tensor has one entry for each expert of a stacked weight."""
    match = _STACKED.fullmatch(name)
    if match is None:
        return None
    weight = tensors.get(f"{match['experts']}.{match['projection']}.weight")
    if weight is None or len(weight.shape) != 3 or tensors[name].shape[:1] != weight.shape[:1]:
        return None
    return match


def _unstack_experts(tensors: Tensors) -> Iterator[_Entry]:
    for name, tensor in tensors.items():
        is_stacked = "experts." in name and (looks_stacked(name, tensors) or was_stacked(name, tensor))
        if not is_stacked or 0 in tensor.shape or tensor.stored_as.kind == "unknown":
            yield name, tensor
            continue
        for number, expert in enumerate(lazy.unbind(tensor)):
            yield numbered_name(name, number), expert


def _fuse_experts(tensors: Tensors) -> Iterator[_Entry]:
    """Join the gate and up projections of stacked experts, and give down its fused name."""
    for name, tensor in tensors.items():
        match = _match_stacked(tensors, name)
        if match is None or match["attribute"] not in _FUSED_SUFFIXES:
            yield name, tensor
            continue
        experts, projection, attribute = match.groups()
        names = _LLAMA_NAMES if projection in _LLAMA_NAMES else _MIXTRAL_NAMES
        suffix = _FUSED_SUFFIXES[attribute]
        if projection == names.down:
            yield f"{experts}.down_proj{suffix}", tensor
        elif projection == names.gate:
            up = _other_half(tensors, tensor, f"{experts}.{names.up}.{attribute}")
            yield f"{experts}.gate_up_proj{suffix}", replace(lazy.cat([tensor, up], 1), fused_dim=1)
        else:  # up goes with its gate, and must not be lost for want of one
            _other_half(tensors, tensor, f"{experts}.{names.gate}.{attribute}")


def _other_half(tensors: Tensors, half: Lazy, name: str) -> Lazy:
    """Return the up projection for a gate, or the gate for an up. It must be there, and have the same shape."""
    other = tensors.get(name)
    if other is None:
        cause = "is missing"
    elif other.shape != half.shape or len(half.shape) < 2:
        cause = f"has shape {list(other.shape)}, not {list(half.shape)}"
    else:
        return other
    raise lazy.tensor_error(half, f"it cannot be fused, as '{name}' {cause}; use experts='stacked'")
