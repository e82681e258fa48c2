"""`from_pretrained`: a transformers model built empty, and filled by the loader."""

import math
import os
import re
import time
from collections import Counter
from typing import Any

import torch

from gpuload import checkpoint as checkpoints
from gpuload.checkpoint import Checkpoint, Source, origin_of
from gpuload.errors import fault, warn
from gpuload.integrations.transformers import building, classes, configuration
from gpuload.integrations.transformers.fitting import fit_empty_model
from gpuload.integrations.transformers.options import MODEL_DTYPES, Options, asked_dtype, override, sort_options
from gpuload.modules.fill import Request, fill, ordinary_tensors
from gpuload.modules.placement import DeviceMap
from gpuload.runtime.devices import Device, resolve_device
from gpuload.transfer.progress import Progress, check_progress
from gpuload.transfer.ranks import together
from gpuload.transfer.targets import decoded_dtype, result_dtype

# The id may be followed by a variant, a revision or a path.
_HUB_ID = re.compile(r"(?:hf://)?(?P<id>\w[\w.-]*/\w[\w.-]*)(?:[:@/].*)?", re.ASCII)


def from_pretrained(
    source: Source,
    *,
    config: Any = None,
    device: Device | None = None,
    device_map: DeviceMap | None = None,
    dtype: torch.dtype | str | None = None,
    dequantize: bool = True,
    model_class: Any = None,
    strict: bool = True,
    progress: Progress = None,
    group: Any = None,
    **options: Any,
) -> Any:
    """A transformers model in eval mode.

        model = gpuload.from_pretrained("model.gguf", dtype=torch.bfloat16)

    Args:
        source: What `gpuload.open` takes.
        config: A configuration, a dict, a folder or a Hub id. By default it comes from the source.
        device: Where the model is to be. By default CUDA, if there is one.
        device_map: A device for each submodule, or "auto", "balanced" or "sequential".
        dtype: A dtype or its name. "auto" is the configuration's, and None that of most of the weights.
        dequantize: If False, quantized weights stay packed.
        model_class: A transformers model class, or an auto class. By default the configuration names it.
        strict: If False, what the checkpoint lacks is initialised as transformers would, with a warning.
        progress: Whether to show a bar, or a function of `(done, total)` bytes.
        group: A process group whose ranks all make this call, and share the reading.
        **options: Those of `gpuload.open`; `attn_implementation`, `experts_implementation`, `trust_remote_code`,
            `max_memory`, `torch_dtype`, `ignore_mismatched_sizes` and `generation_config`, as in transformers; and
            fields of the configuration, such as `num_labels`.
    """
    started = time.perf_counter()
    with together(group, device) as ranks, ordinary_tensors():
        chosen = sort_options(options)
        dtype = asked_dtype(dtype, chosen.torch_dtype)
        if device_map is None:
            device = resolve_device(device)
        # The dtype is built into the model, which keeps a few tensors wider. So the load is to keep each tensor's own.
        request = Request(device, device_map, dtype=None, dequantize=dequantize, max_memory=chosen.max_memory)
        request.check()
        check_progress(progress)

        checkpoint = _open(source, chosen)
        _account_for_adapter(checkpoint)
        whole_config = _whole_config(checkpoint, config, _name_or_path(source, checkpoint), chosen)
        model_class = classes.resolve(whole_config, model_class, chosen)
        dtype = _model_dtype(dtype, whole_config, checkpoint)
        model_config = classes.config_for(model_class, whole_config)
        override(model_config, chosen.fields)

        resize = chosen.ignore_mismatched_sizes
        fitting = fit_empty_model(checkpoint, model_class, model_config, dtype, strict=strict, resize=resize)
        model: Any = fitting.module
        if model.can_generate():
            model.generation_config = _generation_config(checkpoint, model.config, config, chosen)
        building.initialise(model, fitting.slots, stored=fitting.assignments)
        fill(fitting, request, progress=progress, group=ranks, started=started)
    return model.eval()


def _open(source: Source, options: Options) -> Checkpoint:
    """A model needs Hugging Face's names, so a GGUF whose names cannot be converted is an error."""
    defaults = {} if isinstance(source, Checkpoint) else {"names": "hf"}
    return checkpoints.opened(source, **(defaults | options.open))


def _account_for_adapter(checkpoint: Checkpoint) -> None:
    """transformers applies an adapter that it finds in a model's folder. gpuload does not, and says so."""
    origin = origin_of(checkpoint)
    if origin.kind == "gguf" or origin.sidecars.get("adapter_config.json") is None:
        return
    remedy = "add it to the model with peft.PeftModel.from_pretrained"
    if origin.blob.basename.startswith("adapter_model"):
        raise fault(origin.blob, f"this is a PEFT adapter; load its base model, and {remedy}")
    warn(f"{origin.blob}: the PEFT adapter beside it is not applied; unless it is merged already, {remedy}")


def _name_or_path(source: Source, checkpoint: Checkpoint) -> str:
    """Where a saved adapter says that its base is, and where a model's own code is looked for."""
    hub = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if hub and not os.path.exists(hub["id"]):
        return hub["id"]
    origin = origin_of(checkpoint)
    return str(origin.blob if origin.kind == "gguf" else origin.sidecars.store)


def _whole_config(checkpoint: Checkpoint, given: Any, name_or_path: str, options: Options) -> Any:
    """The configuration of all that the checkpoint holds. `given` is the caller's `config`."""
    if options.trust_remote_code:
        given = classes.remote_config(checkpoint, given, name_or_path, options)
    config = configuration.model_config(checkpoint, given, **options.access)
    # A repository's own code is looked for where its configuration came from, which may not be where the weights are.
    points_to_code = options.trust_remote_code and hasattr(config, "auto_map") and config.name_or_path
    if not points_to_code:
        config.name_or_path = name_or_path
    return config


def _model_dtype(asked: torch.dtype | str | None, config: Any, checkpoint: Checkpoint) -> torch.dtype:
    if isinstance(asked, torch.dtype):
        return asked
    if asked == "auto" and config.dtype in MODEL_DTYPES:
        configured: torch.dtype = config.dtype
        return configured
    return commonest_dtype(checkpoint)


def commonest_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """The dtype that most of the values load to, among those that a model can compute in."""
    decoded = decoded_dtype(checkpoint)
    counts = Counter[torch.dtype]()
    for tensor in checkpoint.values():
        counts[result_dtype(tensor.stored_as, None, decoded)] += math.prod(tensor.shape)
    for dtype, _ in counts.most_common():
        if dtype in MODEL_DTYPES:
            return dtype
    return decoded


def _generation_config(checkpoint: Checkpoint, model_config: Any, given: Any, options: Options) -> Any:
    """The settings for generation, with the caller's overrides. `given` is the caller's `config`."""
    generation = options.generation_config
    if generation is None:
        generation = configuration.generation_config(checkpoint, model_config, given, **options.access)
    overrides = {key: value for key, value in options.fields.items() if hasattr(generation, key)}
    generation.update(**overrides)
    return generation
