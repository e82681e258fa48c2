"""Stored tensors that a module has no place for: those that are harmless, and those that must never be dropped."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch

from gpuload.formats import WIDE_FLOATS
from gpuload.layout.quantized import is_activation_part, is_scaled
from gpuload.lazy import Lazy
from gpuload.modules.conventions import Conversion
from gpuload.modules.destinations import ReadTargets
from gpuload.modules.slots import Slot, unsaved_paths
from gpuload.transfer.plan.targets import make_target

# Buffers that older models saved, and that today's compute.
_COMPUTED = re.compile(r"\b(masked_bias|causal_mask|inv_freq|position_ids)$")
# GPT-2 calls its causal mask a bias. It is [1, 1, positions, positions].
_MASK = re.compile(r"(attn|attention)\.bias$")
_MASK_DIMENSIONS = 4
# Layers for speculative decoding: Qwen keeps them apart, and DeepSeek and GLM number them after the last layer.
_PREDICTION_LAYER = re.compile(r"(model\.)?mtp\.|.*\blayers\.\d+\.(?=eh_proj\.weight$)")


def find_unexpected(
    stored: Mapping[str, Lazy],
    used: Collection[str],
    slots: Sequence[Slot],
    ignored: Collection[str],
    read: ReadTargets,
) -> list[str]:
    """The stored names that no slot takes, less the harmless ones. `ignored` is `Conventions.ignored_names`."""
    unused = [name for name in stored if name not in used]
    unsaved = unsaved_paths(slots)
    prediction_layers = _prediction_layers(unused, used)
    is_quantized = any(is_scaled(tensor) for tensor in stored.values())

    def is_harmless(name: str) -> bool:
        if name in unsaved or _COMPUTED.search(name) or name.startswith(prediction_layers):
            return True
        if _MASK.search(name) and len(stored[name].shape) == _MASK_DIMENSIONS:
            return True
        if is_quantized and is_activation_part(name):
            return True
        return any(re.search(pattern, name) for pattern in ignored)

    remaining = {name: stored[name] for name in unused if not is_harmless(name)}
    zero_biases = _zero_biases(remaining, read)
    return [name for name in remaining if name not in zero_biases]


def _prediction_layers(unused: Sequence[str], used: Collection[str]) -> tuple[str, ...]:
    """The prefixes of the multi-token prediction layers, if the module takes nothing from them."""
    matches = filter(None, map(_PREDICTION_LAYER.match, unused))
    prefixes = tuple({match.group() for match in matches})
    if any(name.startswith(prefixes) for name in used):  # its configuration may count one layer too many
        return ()
    return prefixes


def _is_bias(name: str) -> bool:
    return name.endswith((".bias", "_bias")) or name == "bias"


def _zero_biases(unused: Mapping[str, Lazy], read: ReadTargets) -> set[str]:
    """auto-gptq stores a bias of zeros for every layer that has none. The bias of an unused layer is not one."""
    biases = {}
    for name, tensor in unused.items():
        weight_name = name.removesuffix("bias") + "weight"
        if _is_bias(name) and tensor.format in WIDE_FLOATS and weight_name not in unused:
            biases[name] = tensor
    if not biases:
        return set()
    loaded = read([make_target(name, tensor, torch.device("cpu"), torch.float64) for name, tensor in biases.items()])
    return {name for name, values in loaded.items() if not values.any()}


def scale_conflicts(unexpected: Sequence[str], stored: Conversion, used: Collection[str]) -> Iterator[str]:
    """A conflict for each unexpected tensor beside a quantized weight, which may mean nothing without it."""
    formats = {}  # of the quantized weights, by their layers
    for name in used:
        if _is_quantized(stored.tensors[name]):
            formats[_parent(name)] = stored.tensors[name].format

    for name in unexpected:
        layer = _parent(name)
        if layer not in formats and _parent(layer).endswith("experts"):
            layer = _parent(layer)  # fusing has moved the weights from `experts.w1.weight` to `experts.gate_up_proj`
        if layer in formats and not _is_bias(name):
            stored_name = stored.stored_names[name]
            yield f"quantization: {stored_name} is beside a weight in {formats[layer]}, and would not be applied"


def _parent(name: str) -> str:
    parent, _, _ = name.rpartition(".")
    return parent


def _is_quantized(tensor: Lazy) -> bool:
    return tensor.stored_as.kind in ("blocks", "scaled") or tensor.format.startswith(("F8", "F4"))
