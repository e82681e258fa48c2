"""What a transformers model declares about its weights, and what it must be told once they have changed.

diffusers' models make some of the same declarations. This file imports neither library for a module that is not theirs.
"""

import functools
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from gpuload.integrations.peft import has_adapter
from gpuload.integrations.transformers.conversions import convert_tensors
from gpuload.modules.conventions import Conventions
from gpuload.modules.file_tensor import READ_ONLY
from gpuload.modules.slots import Slot, slots_by_key

_HALVES = (torch.float16, torch.bfloat16)


def conventions_of(module: nn.Module) -> Conventions:
    """The rules for loading any torch module, which are empty for a plain one."""
    return Conventions(
        convert=functools.partial(convert_tensors, module) if _is_transformers_model(module) else None,
        ties=getattr(module, "all_tied_weights_keys", {}),
        ignored_names=getattr(module, "_keys_to_ignore_on_load_unexpected", None) or (),
        float32_paths=functools.partial(float32_paths, module),
        unsplit_classes=getattr(module, "_no_split_modules", None) or (),
        tables=getattr(module, "_no_placement_params", None) or (),
        has_adapter=has_adapter(module),
    )


def _is_transformers_model(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")  # there can be none until someone has imported it
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def float32_paths(module: nn.Module, dtype: torch.dtype) -> set[str]:
    """The paths of the few tensors, such as a router's bias, that a model in `dtype` keeps in float32.

    The model may be `module`, or lie within it.
    """
    paths: set[str] = set()
    if dtype not in _HALVES:
        return paths
    for prefix, model in module.named_modules():
        patterns = list(_float32_patterns(model, dtype))
        if not patterns:
            continue
        pattern = re.compile("|".join(patterns))
        for path, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers()):
            if tensor.is_floating_point() and pattern.search(path):
                paths.add(f"{prefix}.{path}" if prefix else path)
    return paths


def _float32_patterns(model: nn.Module, dtype: torch.dtype) -> Iterator[str]:
    # A wrapper, such as PEFT's, passes on the attributes of its model, but its class does not.
    model_class = type(model)
    if hasattr(model_class, "_get_dtype_plan"):  # transformers lists globs
        for glob in model_class._get_dtype_plan(model, dtype):
            yield glob.replace("*", ".*")
    else:  # diffusers lists the names of submodules
        for name in getattr(model_class, "_keep_in_fp32_modules", None) or ():
            yield rf"(^|\.){re.escape(name)}(\.|$)"


def record_load(module: nn.Module, slots: Iterable[Slot]) -> None:
    """Tell a module that has been filled which of its weights are read-only, and which of its ties are broken.

    A copy that was stored with other values is no longer tied, and must not be left out when the model is saved.
    """
    update_quantizers(module)
    ties = vars(module).get("all_tied_weights_keys", {})
    by_key = slots_by_key(slots)
    for copy, original in list(ties.items()):
        if by_key.get(copy) is not by_key.get(original):
            del ties[copy]


def update_quantizers(module: nn.Module) -> None:
    """Give each transformers model in the module a quantizer if it has read-only weights, or else take ours away."""
    if not _is_transformers_model(module):
        for child in module.children():
            update_quantizers(child)
        return
    model: Any = module
    quantizer = getattr(model, "hf_quantizer", None)
    has_read_only = any(isinstance(parameter, READ_ONLY) for parameter in model.parameters())
    if has_read_only and quantizer is None:
        from gpuload.integrations.transformers.quantizer import Quantizer  # it imports transformers

        Quantizer().attach(model)
    elif not has_read_only and getattr(model, "quantization_method", None) == "gpuload":
        model.hf_quantizer.remove_quantization_config(model)
