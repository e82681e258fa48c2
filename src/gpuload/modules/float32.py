"""The few tensors that a model's class keeps in float32 when the rest are narrower, such as a router's bias."""

import re
from collections.abc import Iterator

import torch
from torch import nn

_HALVES = (torch.float16, torch.bfloat16)


def kept_in_float32(module: nn.Module, dtype: torch.dtype) -> set[str]:
    """Their paths, for a model in `dtype`. The model may be `module`, or lie within it."""
    paths: set[str] = set()
    if dtype not in _HALVES:
        return paths
    for prefix, model in module.named_modules():
        patterns = list(_patterns(model, dtype))
        if not patterns:
            continue
        pattern = re.compile("|".join(patterns))
        for path, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers()):
            if tensor.is_floating_point() and pattern.search(path):
                paths.add(f"{prefix}.{path}" if prefix else path)
    return paths


def _patterns(model: nn.Module, dtype: torch.dtype) -> Iterator[str]:
    """The attributes are looked up on the class, since wrappers such as PEFT's pass on those of their model."""
    model_class = type(model)
    if hasattr(model_class, "_get_dtype_plan"):  # transformers lists globs
        for glob in model_class._get_dtype_plan(model, dtype):
            yield glob.replace("*", ".*")
    else:  # diffusers lists the names of submodules
        for name in getattr(model_class, "_keep_in_fp32_modules", None) or ():
            yield rf"(^|\.){re.escape(name)}(\.|$)"
