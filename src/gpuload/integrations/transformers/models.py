"""`from_pretrained`: a transformers model built empty, and filled by the loader."""

import math
import os
import re
from collections import Counter
from typing import Any, cast

import torch

from gpuload import checkpoint as checkpoints
from gpuload.checkpoint import Checkpoint, Source, origin_of, tensors_of
from gpuload.errors import file_error
from gpuload.integrations.transformers import building, classes, configuration
from gpuload.integrations.transformers.conventions import record_load
from gpuload.integrations.transformers.matching import match_empty_model
from gpuload.integrations.transformers.options import (
    MODEL_DTYPES,
    PretrainedOptions,
    asked_dtype,
    override,
    sort_options,
)
from gpuload.modules import state_dicts
from gpuload.modules.fill import FillOptions, fill, ordinary_tensors
from gpuload.modules.opening import is_state_dict
from gpuload.modules.placement import DeviceMap
from gpuload.modules.state_dicts import StateDict
from gpuload.runtime.devices import Device, resolve_device
from gpuload.storage import local
from gpuload.transfer.call import Progress, public_call
from gpuload.transfer.plan.targets import decoded_dtype, result_dtype
from gpuload.transfer.quantizing import Quantize
from gpuload.weight_map import source_of

# The id may be followed by a variant, a revision or a path.
_HUB_ID = re.compile(r"(?:hf://)?(?P<id>\w[\w.-]*/\w[\w.-]*)(?:[:@/].*)?", re.ASCII)
# The activations of these model types pass 65504, whatever a quantizer or a converter wrote in their configuration.
_OVERFLOWS_FLOAT16 = re.compile(r"(t5|pali|embedding_?)?gemma[2-4]\w*|t5gemma|glm4|plamo2")


def from_pretrained(
    source: Source | StateDict,
    *,
    config: Any = None,
    device: Device | None = None,
    device_map: DeviceMap | None = None,
    dtype: torch.dtype | str | None = None,
    dequantize: bool = True,
    quantize: Quantize = None,
    model_class: Any = None,
    strict: bool = True,
    progress: Progress = None,
    group: Any = None,
    **options: Any,
) -> Any:
    """A transformers model in eval mode.

        model = gpuload.from_pretrained("model.gguf", dtype=torch.bfloat16)

    Args:
        source: What `gpuload.open` takes, or a mapping from names to tensors, such as an edited `WeightMap`.
        config: A configuration, a dict, a folder or a Hub id. By default it comes from the source.
        device: Where the model is to be. By default CUDA, if there is one.
        device_map: A device, "cpu" or "disk" for each submodule or glob; or "auto", "balanced" or "sequential".
        dtype: A dtype or its name. "auto" is the configuration's, and None that of most of the weights.
        dequantize: If False, quantized weights stay packed.
        quantize: A format in which to pack the dense matrices of layers and experts, as in `gpuload.load`.
        model_class: A transformers model class, or an auto class. By default the configuration names it.
        strict: If False, what the checkpoint lacks is initialised as transformers would, with a warning.
        progress: Whether to show a bar, or a function of `(done, total)` bytes.
        group: A process group whose ranks all make this call, and share the reading.
        **options: Those of `gpuload.open`; `attn_implementation`, `experts_implementation`, `trust_remote_code`,
            `max_memory`, `torch_dtype`, `ignore_mismatched_sizes`, `generation_config` and `use_kernels`, as in
            transformers, except that the last is off by default; and fields of the configuration, such as `num_labels`.

    Returns:
        The model, of the class that `model_class` or the configuration names.
    """
    with public_call(progress, group, device) as call, call.opening(), ordinary_tensors():
        chosen = sort_options(options)
        dtype = asked_dtype(dtype, chosen.torch_dtype)
        if device_map is None:
            device = resolve_device(device)
        # The dtype is built into the model, which keeps a few tensors wider. So the load is to keep each tensor's own.
        fill_options = FillOptions(
            device, device_map, dtype=None, dequantize=dequantize, quantize=quantize, max_memory=chosen.max_memory
        )
        fill_options.check()

        weights, checkpoint = _open(source, chosen)
        whole_config = _whole_config(checkpoint, config, _name_or_path(source, checkpoint), chosen)
        model_class = classes.choose_class(whole_config, model_class, chosen)
        dtype = _model_dtype(dtype, whole_config, weights)
        model_config = classes.config_for(model_class, whole_config)
        override(model_config, chosen.fields)

        resize = chosen.ignore_mismatched_sizes
        match = match_empty_model(weights, model_class, model_config, dtype, strict=strict, resize=resize)
        model: Any = match.module
        if model.can_generate():
            model.generation_config = _generation_config(checkpoint, model.config, config, chosen)
        building.initialise(model, match.slots, stored=match.assignments)
        fill(match, fill_options, call)
        record_load(model, match.slots)
    model.eval()
    if chosen.use_kernels:
        model.set_use_kernels(True)
    return model


def _open(source: Source | StateDict, options: PretrainedOptions) -> tuple[Checkpoint | StateDict, Checkpoint | None]:
    """The weights, and the checkpoint whose files describe them. A mapping has one if `gpuload.load` made it."""
    if is_state_dict(source):
        return cast(StateDict, source), source_of(source)
    # A model needs Hugging Face's names, so a GGUF whose names cannot be converted is an error.
    defaults = {} if isinstance(source, Checkpoint) else {"names": "hf"}
    checkpoint = checkpoints.open_source(cast(Source, source), **(defaults | options.open))
    require_no_adapter(source, checkpoint)
    return checkpoint, checkpoint


def require_no_adapter(source: object, checkpoint: Checkpoint) -> None:
    """A folder with both a model and an adapter is ambiguous, since the adapter may have been merged already."""
    origin = origin_of(checkpoint)
    if origin.kind == "gguf" or origin.sidecars.get("adapter_config.json") is None:
        return
    file = origin.blob.basename
    add_it = "add the adapter with peft.PeftModel.from_pretrained"
    if file.startswith("adapter_model"):
        raise file_error(origin.blob, f"this is a PEFT adapter; load its base model, and {add_it}")
    names_only_the_folder = isinstance(source, str | os.PathLike) and not os.fspath(source).endswith(file)
    if names_only_the_folder:
        remedy = f"name its {file} as the source and then, unless it is merged already, {add_it}"
        raise file_error(origin.sidecars.store, f"it holds a PEFT adapter as well as a model; {remedy}")


def _name_or_path(source: object, checkpoint: Checkpoint | None) -> str:
    """Where a saved adapter says that its base is, and where a model's own code is looked for."""
    if checkpoint is None:
        return ""
    hub = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if hub and not local.exists(hub["id"]):
        return hub["id"]
    origin = origin_of(checkpoint)
    return str(origin.blob if origin.kind == "gguf" else origin.sidecars.store)


def _whole_config(checkpoint: Checkpoint | None, given: Any, name_or_path: str, options: PretrainedOptions) -> Any:
    """The configuration of all that the checkpoint holds. `given` is the caller's `config`."""
    if options.trust_remote_code:
        given = classes.remote_config(checkpoint, given, name_or_path, options)
    config = configuration.model_config(checkpoint, given, **options.access)
    # A repository's own code is looked for where its configuration came from, which may not be where the weights are.
    points_to_code = options.trust_remote_code and hasattr(config, "auto_map") and config.name_or_path
    if not points_to_code:
        config.name_or_path = name_or_path
    return config


def _model_dtype(asked: torch.dtype | str | None, config: Any, weights: Checkpoint | StateDict) -> torch.dtype:
    if isinstance(asked, torch.dtype):
        return asked
    if asked == "auto" and config.dtype in MODEL_DTYPES:
        configured: torch.dtype = config.dtype
        return configured
    return default_dtype(weights, config.model_type, config.dtype)


def default_dtype(weights: Checkpoint | StateDict, model_type: str, configured: object) -> torch.dtype:
    """The dtype of most of the weights, but float16 only for a model that was made to compute in it.

    `configured` is the configuration's dtype. A GGUF's F16 is only storage, since llama.cpp computes in float32.
    """
    commonest = _commonest_dtype(weights)
    if commonest != torch.float16:
        return commonest
    checkpoint = weights if isinstance(weights, Checkpoint) else source_of(weights)
    is_only_storage = checkpoint is not None and origin_of(checkpoint).kind == "gguf" and configured != torch.float16
    if is_only_storage or configured == torch.bfloat16 or _OVERFLOWS_FLOAT16.fullmatch(model_type):
        return torch.bfloat16
    return commonest


def _commonest_dtype(weights: Checkpoint | StateDict) -> torch.dtype:
    """The dtype that most of the values load to, among those that a model can compute in."""
    decoded = decoded_dtype(weights) if isinstance(weights, Checkpoint) else torch.bfloat16
    tensors = tensors_of(weights) if isinstance(weights, Checkpoint) else state_dicts.describe(weights)
    counts = Counter[torch.dtype]()
    for tensor in tensors.values():
        counts[result_dtype(tensor.stored_as, None, decoded)] += math.prod(tensor.shape)
    for dtype, _ in counts.most_common():
        if dtype in MODEL_DTYPES:
            return dtype
    return decoded


def _generation_config(checkpoint: Checkpoint | None, model_config: Any, given: Any, options: PretrainedOptions) -> Any:
    """The settings for generation, with the caller's overrides. `given` is the caller's `config`."""
    generation = options.generation_config
    if generation is None:
        generation = configuration.generation_config(checkpoint, model_config, given, **options.access)
    overrides = {key: value for key, value in options.fields.items() if hasattr(generation, key)}
    generation.update(**overrides)
    return generation
