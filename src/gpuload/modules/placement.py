"""Device maps: where each of a module's tensors lives and is computed with, and accelerate's hooks between GPUs."""

import difflib
import fnmatch
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import nn

from gpuload.modules.slots import Slot
from gpuload.runtime.devices import Device, resolve_device

DeviceMap = Mapping[str, Device] | str  # a device for each submodule's path or glob, a strategy, or one device
MaxMemory = Mapping[int | str, int | str]  # bytes or "10GiB", by GPU number, "cpu" or "disk"
Offload = Literal["cpu", "disk"]
Entry = TypeVar("Entry")

_STRATEGIES = ("auto", "balanced", "sequential")


class Place(NamedTuple):
    """The device that computes with a tensor, and where the tensor lives if that is elsewhere.

    The map `{"": 0, "experts": "cpu"}` gives the experts `Place(cuda:0, "cpu")`, and all the rest `Place(cuda:0)`.
    """

    device: torch.device
    offload: Offload | None = None


Places = dict[str, Place]  # by path. The longest that covers a tensor wins, and "" covers all.


def is_strategy(device_map: DeviceMap | None) -> bool:
    """Whether the map is to be worked out from the free memory."""
    return isinstance(device_map, str) and device_map in _STRATEGIES


def can_offload(slot: Slot) -> bool:
    """Only matrices are offloaded. Norms, biases and buffers are small, and stay on the device that computes."""
    return isinstance(slot.tensor, nn.Parameter) and slot.tensor.dim() > 1 and slot.tensor.numel() > 0


def resolve_map(module: nn.Module, slots: Iterable[Slot], device_map: DeviceMap) -> Places:
    """Resolve a map that the user wrote. An offloaded submodule computes on the GPU around it, or else on the first."""
    if not isinstance(device_map, Mapping):
        device_map = {"": device_map}
    by_path = _expand_globs(module, slots, device_map)
    devices = {path: resolve_device(device) for path, device in by_path.items() if device != "disk"}
    gpus = {path: device for path, device in devices.items() if device.type == "cuda"}
    main = next(iter(gpus.values() or devices.values()), None) or resolve_device(None)

    places = {}
    for path in by_path:
        computing = entry_for(gpus, path) or main
        if path not in devices:
            places[path] = Place(computing, "disk")
        else:
            places[path] = Place(computing, None if devices[path] == computing else "cpu")
    return places


def _expand_globs(module: nn.Module, slots: Iterable[Slot], device_map: Mapping[str, Device]) -> dict[str, Device]:
    """An entry for each path that a key matches. A plain key wins over a glob, and a glob over an earlier one."""
    paths = {path for path, _ in module.named_modules(remove_duplicate=False)}
    paths.update(path for slot in slots for path in slot.paths)
    matched: dict[str, Device] = {}
    for key, device in device_map.items():
        matches = [key] if key in paths else fnmatch.filter(sorted(paths), key)
        if not matches:
            near = difflib.get_close_matches(key, paths, n=1)
            hint = f"did you mean {near[0]!r}?" if near else "see its named_modules()"
            raise ValueError(f"the device map's {key!r} matches nothing in {type(module).__name__}; {hint}")
        matched |= dict.fromkeys(matches, device)
    return matched | {key: device for key, device in device_map.items() if key in paths}


def entry_for(by_path: Mapping[str, Entry], path: str) -> Entry | None:
    """The entry for the longest path in the map that covers `path`."""
    while path and path not in by_path:
        path, _, _ = path.rpartition(".")
    return by_path.get(path)


def place_of(places: Places, slot: Slot) -> Place | None:
    """A slot's place, which only an unsaved buffer may lack. A tied weight is offloaded if any of its names is."""
    found = [entry_for(places, path) for path in slot.paths]
    if len({place and place.device for place in found}) > 1:
        raise ValueError(f"the device map separates {' and '.join(slot.paths)}, which are tied; give them one device")
    if found[0] is None:
        if slot.keys:
            raise ValueError(f"the device map gives no device for {slot.paths[0]}; add it, or '' for all the rest")
        return None
    offloads = {place.offload for place in found if place and can_offload(slot)}
    return Place(found[0].device, "disk" if "disk" in offloads else "cpu" if "cpu" in offloads else None)


def dispatch(module: nn.Module, places: Places) -> None:
    """Add the hooks that carry activations between GPUs. The weights are in place already.

    `hf_device_map` names only the devices that compute. With "cpu" or "disk" in it, PEFT would offload them again.
    """
    # accelerate names a GPU by its number.
    hf_device_map = {
        path: place.device.index if place.device.type == "cuda" else "cpu" for path, place in places.items()
    }
    devices = set(hf_device_map.values())
    if len(devices) > 1:
        from accelerate import dispatch_model

        skip_keys = getattr(module, "_skip_keys_device_placement", None)
        dispatch_model(module, _without_overlaps(hf_device_map, module, path="", inherited=None), skip_keys=skip_keys)
    else:
        hf_device_map = dict.fromkeys([""], *devices)
    module.__dict__["hf_device_map"] = hf_device_map


def _without_overlaps(device_map: Mapping[str, Any], module: nn.Module, path: str, inherited: Any) -> dict[str, Any]:
    """The map for the submodule at `path`, with no entry inside another. `inherited` is its parent's device.

    accelerate moves everything below an entry, so an entry with exceptions inside it is spelled out child by child.
    """
    device = device_map.get(path, inherited)
    prefix = f"{path}." if path else ""
    has_exceptions = any(other.startswith(prefix) and device_map[other] != device for other in device_map)
    entries = {}
    if has_exceptions:
        for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            entries[prefix + name] = device_map.get(prefix + name, device)
        for name, child in module.named_children():
            entries |= _without_overlaps(device_map, child, prefix + name, inherited=device)
    else:
        entries[path] = device
    return {key: value for key, value in entries.items() if value is not None}
