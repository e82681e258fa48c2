"""A checkpoint held against a module: which tensor goes where, and all that does not fit. Nothing is written."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from gpuload import checkpoint as checkpoints
from gpuload.checkpoint import Checkpoint, Source, origin_of, with_experts
from gpuload.errors import CheckpointError, printable
from gpuload.formats import WIDE_FLOATS
from gpuload.layout import experts
from gpuload.lazy import LazyTensor
from gpuload.modules import state_dicts, values
from gpuload.modules.adapters import active_adapter
from gpuload.modules.conversions import Converted, converted
from gpuload.modules.destinations import Reader, obstacle
from gpuload.modules.match import Slot, matched, slots_of, unexpected, with_declared_ties
from gpuload.modules.state_dicts import StateDict
from gpuload.readers.sidecars import Sidecars
from gpuload.runtime.devices import DTYPES
from gpuload.transfer.targets import Target
from gpuload.weights import load_targets

Shapes = Mapping[str, torch.Size]


class LoadResult(NamedTuple):
    """The module's keys that the checkpoint lacks, and the checkpoint's that the module has no place for."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Filling(NamedTuple):
    """What one slot is to be filled with."""

    name: str  # the module's
    stored_name: str
    tensor: LazyTensor


class Fitting(NamedTuple):
    module: nn.Module
    where: str  # how messages name the source
    state_dict: StateDict | None  # the source, if it is in memory
    slots: list[Slot]
    fillings: dict[Slot, Filling]
    result: LoadResult
    conflicts: list[str]  # errors even with strict=False
    resized: list[str]  # the missing keys that are stored, but in another shape

    def require(self, missing: Sequence[str], extra: Sequence[str], advice: str = "") -> None:
        """Raise if there are conflicts or such keys. `advice` is given only if it would settle everything."""
        unsaved = {path for slot in self.slots if not slot.keys for path in slot.paths}
        meta = "is on meta and never saved; build the module under accelerate.init_empty_weights()"
        problems = list(self.conflicts)
        problems += [f"{key} {meta}" if key in unsaved else f"missing: {key}" for key in missing]
        problems += [f"unexpected: {name}" for name in extra]
        if not problems:
            return
        head = f"{self.where} does not fit {type(self.module).__name__}, which is untouched; check the configuration"
        if advice and not self.conflicts:
            head += f", or {advice}"
        raise CheckpointError("\n  ".join(map(printable, [head, *problems])))

    def are_apart(self, names: Collection[str]) -> bool:
        """Whether these belong to components of which nothing is loaded, such as a head. Others change the model."""
        used = {name for filling in self.fillings.values() for name in (filling.name, filling.stored_name)}
        return bool(used) and set(map(_component, used)).isdisjoint(map(_component, names))


def _component(name: str) -> str:
    """The child of the module that holds a tensor, or "" for the module itself."""
    return name.partition(".")[0] if "." in name else ""


def reader(state_dict: StateDict | None, dequantize: bool = True) -> Reader:
    """For a look at some values ahead of the load itself."""

    def read(targets: Sequence[Target]) -> Mapping[str, torch.Tensor]:
        if state_dict is None:
            return load_targets(targets, "torch", progress=False)
        return state_dicts.copy_targets(state_dict, targets, dequantize)

    return read


class _Opened(NamedTuple):
    """A source, in the module's form."""

    where: str
    form: Converted
    state_dict: StateDict | None = None
    sidecars: Sidecars | None = None


def _opened(module: nn.Module, source: Source | StateDict, shapes: Shapes, options: Mapping[str, Any]) -> _Opened:
    # Experts are fused last, since a transformers model may have its own way.
    layout = "separate" if experts.layout_of(shapes) == "separate" else "stacked"
    if isinstance(source, Checkpoint) or not isinstance(source, Mapping):
        defaults = {} if isinstance(source, Checkpoint) else {"experts": layout}
        checkpoint = checkpoints.opened(source, **{**defaults, **options})
        if experts.layout_of(shapes) != "fused":
            checkpoint = with_experts(checkpoint, layout)
        origin = origin_of(checkpoint)
        return _Opened(str(origin.blob), converted(module, checkpoint, shapes), sidecars=origin.sidecars)

    if options:
        raise TypeError(f"{', '.join(options)} applies to files, and the source is a state dict")
    source = cast(StateDict, source)
    stored = state_dicts.described(source)
    if all(shapes.get(name) == tensor.shape for name, tensor in stored.items()):  # not the form that is saved
        return _Opened(state_dicts.NAME, Converted(stored, {name: name for name in stored}, {}), source)
    return _Opened(state_dicts.NAME, converted(module, experts.arranged(stored, layout), shapes), source)


class _Match(NamedTuple):
    names: dict[str, str]  # of the source's tensors, by the module's keys
    needed: Collection[Slot]
    conflicts: list[str]


def _match(module: nn.Module, source: _Opened, slots: Sequence[Slot], keys: Collection[str]) -> _Match:
    """The source is either the whole module's, or its adapter's."""
    names = matched(source.form.tensors, keys)
    adapter = active_adapter(module)
    in_adapter = matched(source.form.tensors, adapter.keys) if adapter else {}
    if adapter is None or all(name in keys for name in in_adapter):
        return _Match(names, set(slots), [])
    names |= {adapter.keys[saved_name]: name for saved_name, name in in_adapter.items()}
    own = set(adapter.keys.values())
    saved_config = source.sidecars.get("adapter_config.json") if source.sidecars else None
    needed = {slot for slot in slots if own.intersection(slot.keys)}
    return _Match(names, needed, list(adapter.conflicts(saved_config or {})))


def fit(module: nn.Module, source: Source | StateDict, options: Mapping[str, Any], resize: bool = False) -> Fitting:
    """`options` are those of `open`. With `resize`, a tensor of another shape counts as missing."""
    slots, unfillable = slots_of(module)
    _require_fillable(slots)
    shapes = {key: slot.tensor.shape for slot in slots for key in slot.keys}
    opened = _opened(module, source, shapes, options)
    names, needed, conflicts = _match(module, opened, slots, shapes)
    form = opened.form
    read = reader(opened.state_dict)

    @functools.cache
    def differ(first: str, second: str) -> bool:
        if first not in names or second not in names:
            return False
        return not values.same_values(form.tensors[names[first]], form.tensors[names[second]], read)

    slots = with_declared_ties(module, slots, differ)
    fillings = {}
    resized = []
    for slot in slots:
        found = [key for key in slot.keys if key in names]
        if not found:
            continue
        name = names[found[0]]
        filling = Filling(found[0], form.stored_names[name], form.tensors[name])
        if name in form.refused:
            conflicts.append(f"form: {form.refused[name]}")
        elif resize and filling.tensor.shape != slot.tensor.shape:
            resized += slot.keys
        else:
            conflicts += _misfits(filling, slot.tensor)
        if found[0] not in resized:
            fillings[slot] = filling
        for other in found[1:]:
            if differ(found[0], other):
                pair = f"{filling.stored_name} and {form.stored_names[names[other]]}"
                conflicts.append(f"tie: {pair} differ in the checkpoint but are one tensor in the module")

    missing = [key for slot in slots if slot in needed and slot not in fillings for key in _wanted_keys(slot)]
    used = set(names.values())
    unused = {name: form.tensors[name] for name in unexpected(module, form.tensors, used, slots)}
    spare = _without_zero_biases(unused, read)
    conflicts += _dropped_scales(spare, form, used)
    result = LoadResult(missing + unfillable, list(dict.fromkeys(form.stored_names[name] for name in spare)))
    return Fitting(module, opened.where, opened.state_dict, slots, fillings, result, conflicts, resized)


def _require_fillable(slots: Sequence[Slot]) -> None:
    for slot in slots:
        if slot.keys and (cause := obstacle(slot.tensor, [owner for owner, _ in slot.owners])):
            raise ValueError(f"the module is untouched, as {slot.paths[0]} {cause}")


def _wanted_keys(slot: Slot) -> list[str]:
    """What to report if nothing fills the slot."""
    if slot.tensor.is_meta:
        return slot.keys or slot.paths
    # torch, too, lets a checkpoint do without BatchNorm's counter.
    return [key for key in slot.keys if not key.endswith("num_batches_tracked")]


def _is_bias(name: str) -> bool:
    return name.endswith((".bias", "_bias")) or name == "bias"


def _without_zero_biases(spare: Mapping[str, LazyTensor], read: Reader) -> list[str]:
    """auto-gptq stores a bias of zeros for every layer that has none. That of a spare layer is still spare."""
    biases = {
        name: tensor
        for name, tensor in spare.items()
        if _is_bias(name) and tensor.format in WIDE_FLOATS and name.removesuffix("bias") + "weight" not in spare
    }
    zero = values.all_zero(biases, read)
    return [name for name in spare if name not in zero]


def _dropped_scales(spare: Sequence[str], form: Converted, used: Collection[str]) -> Iterator[str]:
    """A quantized weight may mean nothing without what is stored beside it, so strict=False does not drop that."""
    formats = {name.rpartition(".")[0]: form.tensors[name].format for name in used if _is_quantized(form.tensors[name])}
    for name in spare:
        layer = name.rpartition(".")[0]
        format = formats.get(layer)
        if layer.rpartition(".")[0].endswith("experts"):  # whose weights have been fused
            format = format or formats.get(layer.rpartition(".")[0])
        if format and not _is_bias(name):
            yield f"quantization: {form.stored_names[name]} is beside a weight in {format}, and would not be applied"


def _is_quantized(tensor: LazyTensor) -> bool:
    return tensor.stored_as.kind in ("blocks", "scaled") or tensor.format.startswith(("F8", "F4"))


def _holds(held: torch.dtype, own: torch.dtype) -> bool:
    """Floats may be rounded. Nothing else may lose a value."""
    if held == own or torch.float4_e2m1fn_x2 in (held, own):
        return held == own
    if any(dtype.is_floating_point or dtype.is_complex for dtype in (held, own)):
        return (held.is_floating_point, held.is_complex) == (own.is_floating_point, own.is_complex)
    if torch.bool in (held, own):
        return own in (torch.bool, torch.uint8)  # older checkpoints hold masks as bytes
    return torch.iinfo(held).min <= torch.iinfo(own).min and torch.iinfo(own).max <= torch.iinfo(held).max


def _misfits(filling: Filling, held: torch.Tensor) -> Iterator[str]:
    _, name, stored = filling
    own = DTYPES.get(stored.format, torch.float32)
    if stored.shape != held.shape:
        yield f"shape: {name} is {list(stored.shape)} in the checkpoint and {list(held.shape)} in the module"
    elif not _holds(held.dtype, own) or (own != held.dtype and not stored.stored_as.castable):
        yield f"dtype: {name} is {stored.format} in the checkpoint and {held.dtype} in the module"
