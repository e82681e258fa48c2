"""`from_pretrained`: a transformers model built empty, and filled by the loader."""

import math
import re
import threading
from collections import Counter
from typing import Any

import torch

from gpuload import checkpoint as checkpoints
from gpuload.checkpoint import Checkpoint, Source, origin_of
from gpuload.errors import listing, warn
from gpuload.integrations.transformers.configuration import generation_config, model_class, model_config
from gpuload.layout.roles import parse_name
from gpuload.modules.fill import Fitting, fill, fit
from gpuload.modules.placement import DeviceMap
from gpuload.quant.backends import KERNEL_DTYPES
from gpuload.runtime.devices import Device
from gpuload.transfer.targets import check_dtype, decoded_dtype, result_dtype

# Building a model swaps torch's default dtype and `register_parameter` for the whole process.
_building = threading.Lock()


def model_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """That of most of the weights."""
    decoded, elements = decoded_dtype(checkpoint), Counter[torch.dtype]()
    for tensor in checkpoint.values():
        elements[result_dtype(tensor.stored_as, None, decoded)] += math.prod(tensor.shape)
    return next((dtype for dtype, _ in elements.most_common() if dtype in (*KERNEL_DTYPES, torch.float64)), decoded)


def _keep_in_float32(model: Any, dtype: torch.dtype) -> None:
    """The few tensors that transformers itself holds wider than the model."""
    patterns = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    patterns += list(getattr(model, "_keep_in_fp32_modules", None) or ()) if dtype == torch.float16 else []
    for name, tensor in model.state_dict(keep_vars=True).items() if dtype.itemsize < 4 else ():
        if tensor.is_floating_point() and any(re.search(rf"(^|\.){pattern}($|\.)", name) for pattern in patterns):
            tensor.data = tensor.data.float()


def empty_model(checkpoint: Checkpoint, config: Any, dtype: torch.dtype) -> Fitting:
    """The model on meta, checked against the checkpoint."""
    from accelerate import init_empty_weights

    with _building, init_empty_weights(include_buffers=False):
        model = model_class(config)._from_config(config, dtype=dtype)
    _keep_in_float32(model, dtype)
    fitting = fit(model, checkpoint)
    missing, extra = fitting.result
    # A spare head is harmless. A spare tensor within a layer means that the configuration is wrong.
    fitting.require(missing, [name for name in extra if parse_name(name).layer is not None])
    if extra:
        warn(f"{origin_of(checkpoint).blob}: {type(model).__name__} has no use for {listing(extra)}")
    return fitting


def from_pretrained(
    source: Source,
    *,
    config: Any = None,
    device: Device | None = None,
    device_map: DeviceMap | None = None,
    dtype: torch.dtype | None = None,
    dequantize: bool = True,
) -> Any:
    """A transformers model in eval mode. `config` is a configuration, a dict, a folder or a Hub id."""
    check_dtype(dtype)
    checkpoint = source if isinstance(source, Checkpoint) else checkpoints.open(source, names="hf")
    settings = model_config(checkpoint, config)
    fitting = empty_model(checkpoint, settings, dtype or model_dtype(checkpoint))
    model: Any = fitting.module
    if model.can_generate():
        model.generation_config = generation_config(checkpoint, settings, config)
    fill(fitting, device, device_map, None, dequantize)
    return model.eval()
