"""Most of a checkpoint's tensors are experts, and running vLLM's loader on each is most of a load's CPU time.

So an expert's tensor is left out, and given the copies that the same expert's had in an earlier layer, if:

- every `load_weights` on the way to its layer is one that has been read, and routes an expert by its name alone;
- the two layers are vLLM's own class, with equal settings, placement maps and parameters;
- that earlier tensor was only copied, into its layer's parameters;
- a tensor of its kind has been traced in this layer too, and landed as in the earlier one.
"""

import enum
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import vllm
from torch import nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from gpuload.lazy import Lazy, Stored
from gpuload.modules.through import views
from gpuload.modules.through.copies import Content, CopyLayout, PendingCopy
from gpuload.modules.through.read_ahead import Given
from gpuload.modules.through.trace import Trace

_READ_VERSIONS = [(0, 35), (0, 36)]
_READ_FAMILIES = ["DeepseekV2", "Glm4Moe", "MiniMaxM2", "Mixtral", "Qwen3Moe", "Qwen3Next"]
_READ_CLASSES = ["MoERunner", "RoutedExperts"]
_READ_CLASSES += [family + role for family in _READ_FAMILIES for role in ("Model", "ForCausalLM")]
_READ_LOADERS = {f"{name}.load_weights" for name in _READ_CLASSES}

_EXPERTS = ".experts."


class _Landing(NamedTuple):
    """One copy of an expert's tensor."""

    parameter: str
    start: int
    layout: CopyLayout
    content: Content  # the tensor, or what the loader made of it, without its stored tensor


class _Placement(NamedTuple):
    """What the loader did with an expert's tensor."""

    kind: str  # such as "up_proj.weight"
    landings: list[_Landing]


# A name within a layer, such as "7.up_proj.weight", and all about its tensor but where that is stored.
_Key = tuple[str, tuple[int, ...], Hashable]


@dataclass
class _ExpertLayer:
    storages: dict[str, torch.UntypedStorage]  # of its parameters
    placements: dict[_Key, _Placement]  # shared by the layers that are alike
    confirmed: set[str] = field(default_factory=set)  # kinds of tensor


class Shortcut:
    """The expert layers of a model for which the shortcut holds."""

    def __init__(self, model: nn.Module) -> None:
        self._layers: dict[str, _ExpertLayer] = {}
        alike: dict[str, dict[_Key, _Placement]] = {}
        for path, module in model.named_modules():
            if type(module) is RoutedExperts and _has_known_loaders(model, path):
                storages = {name: parameter.untyped_storage() for name, parameter in module.named_parameters()}
                placements = alike.setdefault(_settings(module), {})
                self._layers[module.layer_name + "."] = _ExpertLayer(storages, placements)

    def stand_ins(self, trace: Trace, positions: Iterable[int]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the stand-ins that the loader has to see. It has finished with each when it asks for the next."""
        remaining = iter(positions)
        while (position := self._repeat_known(trace, remaining)) is not None:
            name = trace.reader.names[position]
            layer, key, stored = self._find(name, trace.reader.tensors[position])
            number, _, kind = key[0].partition(".")
            if layer is None or stored is None or not number.isdecimal():
                yield name, trace.stand_in(position)
                continue

            known = layer.placements.get(key)
            journal = trace.pending.journal = []
            yield name, trace.stand_in(position)
            trace.pending.journal = None
            landings = _find_landings(journal, layer, stored)
            if known is None:
                if landings is not None:
                    layer.placements[key] = _Placement(kind, landings)
            elif known.landings != landings:  # the layers are not alike after all
                layer.placements = {}
                layer.confirmed.clear()
            elif landings:
                layer.confirmed.add(kind)

    def _find(self, name: str, tensor: Given) -> tuple[_ExpertLayer | None, _Key, Stored | None]:
        """A tensor's layer, if it is one of these; its key; and its only stored tensor."""
        before, experts, rest = name.partition(_EXPERTS)
        layer = self._layers.get(before + experts)
        if isinstance(tensor, Stored):
            return layer, (rest, tensor.shape, tensor.format.name), tensor
        pieces = tuple([piece._replace(stored=()) for piece in tensor.pieces])
        return layer, (rest, tensor.shape, pieces), _only_stored(tensor)

    def _repeat_known(self, trace: Trace, positions: Iterator[int]) -> int | None:
        """Give tensors their copies, up to the first that the loader has to see. Returns its position."""
        names, tensors = trace.reader.names, trace.reader.tensors
        repeated: dict[torch.UntypedStorage, list[PendingCopy]] = defaultdict(list)
        unknown = None
        for position in positions:
            layer, key, stored = self._find(names[position], tensors[position])
            known = layer.placements.get(key) if layer and stored else None
            if layer is None or known is None or known.kind not in layer.confirmed:
                unknown = position
                break
            for parameter, start, layout, content in known.landings:
                repeated[layer.storages[parameter]].append(PendingCopy(start, layout, content, stored))
        with torch._C.DisableTorchFunction():
            for storage, copies in repeated.items():
                trace.pending.add(storage, copies)
        return unknown


def _has_known_loaders(model: nn.Module, path: str) -> bool:
    if vllm.__version_tuple__[:2] not in _READ_VERSIONS:
        return False
    module: Any = model
    for child in [*path.split("."), None]:
        loader = getattr(type(module), "load_weights", None)
        if loader and not (loader.__module__.startswith("vllm.") and loader.__qualname__ in _READ_LOADERS):
            return False
        if module is not model and "load_weights" in vars(module):
            return False
        module = module.get_submodule(child) if child else module
    # A reload by layers, and online quantization, wrap these to count what has come.
    loaders = [getattr(parameter, "weight_loader", None) for parameter in module.parameters()]
    has_own_loaders = all(loader in (None, module.weight_loader) for loader in loaders)
    is_on_meta = any(parameter.is_meta for parameter in module.parameters())
    return has_own_loaders and not is_on_meta and module.shared_expert_online_loader is None


def _settings(layer: Any) -> str:
    """All that `RoutedExperts.load_weights` and its `weight_loader` look at, besides the tensor and its name."""
    manager = layer.expert_map_manager
    placement = None if manager.expert_map is None else manager.expert_map.tolist()
    holders = [layer, manager, layer.moe_config, layer.moe_config.moe_parallel_config, layer.quant_config]
    holders += [layer.quant_method, *layer.parameters()]
    values = [(type(holder), _plain_attributes(holder)) for holder in holders]
    layouts = [(name, views.view_of(parameter), parameter.device) for name, parameter in layer.named_parameters()]
    return repr((placement, values, layouts))


def _plain_attributes(holder: Any) -> list[tuple[str, Any]]:
    """Numbers, strings and the like, except the layer's own name."""
    attributes = getattr(holder, "__dict__", {}).items()
    return [
        (name, value) for name, value in attributes if _is_plain(value) and not name.endswith(("layer_name", "prefix"))
    ]


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | enum.Enum | torch.dtype)


def _find_landings(
    journal: list[tuple[torch.UntypedStorage, PendingCopy | None]], layer: _ExpertLayer, stored: Stored
) -> list[_Landing] | None:
    """The copies of a tensor in a journal. None if the loader did more with the layer than copy it in."""
    parameter_of = {storage: name for name, storage in layer.storages.items()}
    landings = []
    for storage, copy in journal:
        if copy is None and storage not in parameter_of:  # such as the placement map
            continue
        if copy is None or storage not in parameter_of or _only_stored(copy.content.tensor) is not stored:
            return None
        landings.append(_Landing(parameter_of[storage], copy.start, copy.layout, copy.content.with_stored(())))
    return landings


def _only_stored(tensor: Lazy) -> Stored | None:
    """The stored tensor that holds all of this one, if there is one."""
    if len(tensor.pieces) != 1:
        return None
    [piece] = tensor.pieces
    return piece.stored[0] if len(piece.stored) == 1 and not piece.parts else None
