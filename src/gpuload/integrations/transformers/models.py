"""`from_pretrained`: a transformers model built empty, and filled by the loader."""

import inspect
import math
import os
import re
import time
from collections import Counter
from typing import Any

import torch

from gpuload import checkpoint as checkpoints
from gpuload.checkpoint import Checkpoint, Source, origin_of
from gpuload.errors import fault, listing, warn
from gpuload.integrations.transformers import building, classes, configuration, gguf_models
from gpuload.integrations.transformers.options import Options, asked_dtype, override, sorted_options
from gpuload.layout.roles import parse_name
from gpuload.modules.fill import Request, fill
from gpuload.modules.fit import Fitting, fit
from gpuload.modules.match import Slot
from gpuload.modules.placement import DeviceMap
from gpuload.quant.backends import KERNEL_DTYPES
from gpuload.runtime.devices import Device, resolve_device
from gpuload.transfer.progress import Progress, check_progress
from gpuload.transfer.ranks import together
from gpuload.transfer.targets import decoded_dtype, result_dtype

_MODEL_DTYPES = (*KERNEL_DTYPES, torch.float64)
_HUB_ID = re.compile(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)(?:[:@/].*)?", re.ASCII)
# BatchNorm's counter, and the vector with which wav2vec2 masks its input. Models are published without them.
_TRAINING_ONLY = r"\b(num_batches_tracked|masked_spec_embed)$"
_NEW_HEAD = "pass strict=False if these are a new head, which is then untrained"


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
    with together(group, device) as ranks, torch.inference_mode(False):  # the model must be fit for training
        chosen = sorted_options(options)
        dtype = asked_dtype(dtype, chosen.torch_dtype)
        if device_map is None:
            device = resolve_device(device)
        request = Request(device, device_map, None, dequantize, chosen.max_memory)
        request.check()
        check_progress(progress)

        defaults = {} if isinstance(source, Checkpoint) else {"names": "hf"}
        checkpoint = checkpoints.opened(source, **defaults | chosen.open)
        _account_for_adapter(checkpoint)
        settings = _settings(checkpoint, config, _name_or_path(source, checkpoint), chosen)
        model_class = classes.resolve(settings, model_class, chosen)
        if dtype == "auto" and settings.dtype in _MODEL_DTYPES:
            dtype = settings.dtype
        if not isinstance(dtype, torch.dtype):
            dtype = model_dtype(checkpoint)
        settings = classes.config_for(model_class, settings)
        override(settings, chosen.fields)

        fitting = empty_model(checkpoint, settings, dtype, model_class, strict, chosen.ignore_mismatched_sizes)
        model: Any = fitting.module
        if model.can_generate():
            model.generation_config = _generation_config(checkpoint, model.config, config, chosen)
        building.initialise(model, fitting.slots, fitting.fillings)
        fill(fitting, request, progress=progress, group=ranks, started=started)
    return model.eval()


def model_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """That of most of the weights."""
    decoded = decoded_dtype(checkpoint)
    elements = Counter[torch.dtype]()
    for tensor in checkpoint.values():
        elements[result_dtype(tensor.stored_as, None, decoded)] += math.prod(tensor.shape)
    return next((dtype for dtype, _ in elements.most_common() if dtype in _MODEL_DTYPES), decoded)


def _account_for_adapter(checkpoint: Checkpoint) -> None:
    """transformers applies an adapter that it finds in a model's folder."""
    origin = origin_of(checkpoint)
    if origin.kind == "gguf" or origin.sidecars.get("adapter_config.json") is None:
        return
    remedy = "add it to the model with peft.PeftModel.from_pretrained"
    if origin.blob.basename.startswith("adapter_model"):
        raise fault(origin.blob, f"this is a PEFT adapter; load its base model, and {remedy}")
    warn(f"{origin.blob}: the PEFT adapter beside it is not applied; unless it is merged already, {remedy}")


def _name_or_path(source: Source, checkpoint: Checkpoint) -> str:
    """Where a saved adapter says that its base is, and where a model's own code is looked for."""
    hub_id = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if hub_id and not os.path.exists(hub_id[1]):
        return hub_id[1]
    origin = origin_of(checkpoint)
    return str(origin.blob if origin.kind == "gguf" else origin.sidecars.store)


def _settings(checkpoint: Checkpoint, given: Any, name_or_path: str, options: Options) -> Any:
    if options.trust_remote_code:
        given = classes.remote_config(checkpoint, given, name_or_path, options)
    settings = configuration.model_config(checkpoint, given, **options.access)
    is_where_the_code_is = options.trust_remote_code and hasattr(settings, "auto_map") and settings.name_or_path
    if not is_where_the_code_is:
        settings.name_or_path = name_or_path
    return settings


def _generation_config(checkpoint: Checkpoint, settings: Any, given: Any, options: Options) -> Any:
    generation = options.generation_config
    if generation is None:
        generation = configuration.generation_config(checkpoint, settings, given, **options.access)
    generation.update(**{key: value for key, value in options.fields.items() if hasattr(generation, key)})
    return generation


def empty_model(
    checkpoint: Checkpoint,
    config: Any,
    dtype: torch.dtype,
    model_class: Any = None,
    strict: bool = True,
    resize: bool = False,
) -> Fitting:
    """The model on meta, checked against the checkpoint."""
    model_class = model_class or configuration.model_class(config)
    config = classes.config_for(model_class, config)
    arguments = {}
    has_pooler = any("pooler." in name for name in checkpoint)
    if "add_pooling_layer" in inspect.signature(model_class.__init__).parameters and strict and not has_pooler:
        arguments["add_pooling_layer"] = False
    model = building.build(model_class, config, dtype, **arguments)
    fitting = fit(model, gguf_models.adapted(model, checkpoint), {}, resize)
    _account_for_keys(fitting, strict)
    # A copy that is stored with other values is not tied, and must not be left out when the model is saved.
    slots = {key: slot for slot in fitting.slots for key in slot.keys}
    ties = model.all_tied_weights_keys.items()
    model.all_tied_weights_keys = {copy: original for copy, original in ties if slots.get(copy) is slots.get(original)}
    return fitting


def _account_for_keys(fitting: Fitting, strict: bool) -> None:
    """Raise for keys that show the configuration to be wrong, and warn of the others."""
    optional = {key for slot in fitting.slots if _is_optional(fitting.module, slot) for key in slot.keys}
    missing = [key for key in fitting.result.missing_keys if key not in optional]
    extra = fitting.result.unexpected_keys
    if strict:
        lacking = [key for key in missing if key not in fitting.resized]
        # A spare head or tower is harmless. A spare tensor in the model's own layers is not.
        stacks = {_stack(name) for filling in fitting.fillings.values() for name in (filling.name, filling.stored_name)}
        in_layers = [name for name in extra if _stack(name) is not None and _stack(name) in stacks]
        fitting.require(lacking, in_layers, _NEW_HEAD if not in_layers and _is_task_head(fitting, lacking) else "")
    else:
        fitting.require([], [])
    kind = type(fitting.module).__name__
    if missing:
        warn(f"{fitting.where} has no values for {listing(missing)}, so these are new; train this {kind} before use")
    if extra:
        warn(f"{fitting.where}: {kind} has no use for {listing(extra)}")


def _is_optional(model: Any, slot: Slot) -> bool:
    """What transformers computes, or does without. Some classes list a learned matrix too, meaning that it is tied."""
    patterns = [_TRAINING_ONLY, *(model._keys_to_ignore_on_load_missing or ())]
    is_learned_matrix = slot.tensor.requires_grad and slot.tensor.squeeze().dim() > 1
    return not is_learned_matrix and any(re.search(pattern, key) for pattern in patterns for key in slot.keys)


def _stack(name: str) -> str | None:
    """The list of layers that a tensor is in."""
    layer = parse_name(name).layer
    return None if layer is None else name.partition(f".{layer}.")[0]


def _is_task_head(fitting: Fitting, keys: list[str]) -> bool:
    """Whether they are a head that is usually trained anew. A language model's never is."""
    model: Any = fitting.module
    return not model.can_generate() and fitting.are_apart([key for key in keys if "pooler." not in key])
