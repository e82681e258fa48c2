"""`load_into` and `unpack`: the steps of `modules/`, with what transformers, diffusers and PEFT add to them.

None of those libraries is imported for a module that is not theirs.
"""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from gpuload.checkpoint import Source
from gpuload.integrations.peft import has_adapter, open_adapter
from gpuload.integrations.transformers.conventions import conventions_of, record_load, update_quantizers
from gpuload.modules import hooks
from gpuload.modules.fill import FillOptions, fill, ordinary_tensors
from gpuload.modules.match import Match, match_source
from gpuload.modules.placement import DeviceMap
from gpuload.modules.state_dicts import StateDict
from gpuload.modules.unpack import unpack_weights
from gpuload.runtime.devices import Device
from gpuload.transfer.call import Progress, public_call
from gpuload.transfer.quantizing import Quantize
from gpuload.transfer.report import Report

Module = TypeVar("Module", bound=nn.Module)


class _MissingAndUnexpected(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class LoadResult(_MissingAndUnexpected):
    """The module's keys that the checkpoint lacks, and the checkpoint's that the module has no place for.

    It unpacks as that pair. Its `report` is None if the source was a state dict.
    """

    report: Report | None = None


def load_into(
    module: nn.Module,
    source: Source | StateDict,
    *,
    device: Device | None = None,
    device_map: DeviceMap | None = None,
    dtype: torch.dtype | None = None,
    dequantize: bool | None = None,
    quantize: Quantize = None,
    strict: bool = True,
    progress: Progress = None,
    group: Any = None,
    **open_options: Any,
) -> LoadResult:
    """Fill parameters in place, and create those that are on meta or must change device, dtype or packing.

        gpuload.load_into(module, "model.safetensors")

    Args:
        module: Any torch module. With PEFT's adapters in it, the source may be an adapter alone.
        source: What `gpuload.open` takes, or a mapping from names to tensors.
        device: Where the module is to be. By default each tensor stays where it is.
        device_map: A device, "cpu" or "disk" for each submodule or glob; or "auto", "balanced" or "sequential".
        dtype: For floating tensors, except those that a model's class keeps in float32. By default each keeps its own.
        dequantize: If False, quantized weights stay packed. By default those do that the module holds packed.
        quantize: A format in which to pack the dense matrices of layers and experts, as in `gpuload.load`.
        strict: If False, missing and unexpected keys are returned, and are no error.
        progress: Whether to show a bar, or a function of `(done, total)` bytes.
        group: A process group whose ranks all make this call, and share the reading.
        **open_options: Those of `gpuload.open`.

    Returns:
        The `missing_keys` and the `unexpected_keys`, with the load's `report`.
    """
    with public_call(progress, group, device) as call, call.opening(), ordinary_tensors():
        options = FillOptions(device, device_map, dtype, dequantize, quantize)
        options.check()
        adapter = open_adapter(module, source, open_options)  # first, as PEFT resizes AdaLoRA's tensors to fit a file
        match = match_source(module, conventions_of(module), adapter or source, open_options)
        match.conflicts += hooks.find_conflicts(module, match.unexpected)
        if strict:
            match.check(match.missing, match.unexpected, _advice(match))
        else:
            match.check()
        report = fill(match, options, call)
        record_load(module, match.slots)
        loaded_keys = {key for slot in match.assignments for key in slot.keys}
        hooks.run_hooks(module, loaded_keys, match.unexpected)
    result = LoadResult(match.missing, match.unexpected)
    result.report = report
    return result


def _advice(match: Match) -> str:
    """The likely way past a match's missing and unexpected keys."""
    if not match.missing:
        return "pass strict=False to leave these out" if match.are_in_unloaded_children(match.unexpected) else ""
    is_under_other_names = match.unexpected and len(match.missing) > len(match.assignments)
    if is_under_other_names and hasattr(match.module, "from_single_file"):
        call = f"{type(match.module).__name__}.from_single_file(gpuload.load(...), config=...)"
        return f"if the file has the names of the model's original code, which only diffusers translates, call {call}"
    return ""


def unpack(module: Module, dtype: torch.dtype | None = None) -> Module:
    """Replace each packed or on-disk weight with its values, so that it can be trained, merged into or saved.

    Weights are replaced one at a time, so memory never holds the packed model and the dense one together. They keep
    their devices and their ties. They require gradients, unless the module is frozen or has an adapter.

    Args:
        module: It is changed in place, and returned.
        dtype: That of the new weights. By default each keeps its own. Tensors that were dense are left as they are.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"unpack takes a torch module, not {type(module).__name__}; one weight has .dequantize()")
    unpack_weights(module, dtype, has_adapter(module))
    update_quantizers(module)
    return module
