"""Any checkpoint as a dense Hugging Face folder that works: weights, configuration, tokenizer and all."""

import copy
import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from gpuload import checkpoint as checkpoints
from gpuload.checkpoint import Checkpoint, origin_of, settings_of, tensors_of, with_experts
from gpuload.integrations.transformers import building, classes, companions, configuration
from gpuload.integrations.transformers.companions import Files, read_files
from gpuload.integrations.transformers.convert_companions import companion_files
from gpuload.integrations.transformers.matching import match_empty_model, match_model
from gpuload.integrations.transformers.models import default_dtype, require_no_adapter
from gpuload.layout import quantized
from gpuload.lazy import Lazy
from gpuload.readers import locate
from gpuload.readers.sidecars import QUANTIZATION_SIDECARS
from gpuload.readers.source import read_contents
from gpuload.saving import config_json, destination, writing
from gpuload.saving.config_json import as_json
from gpuload.storage.access import Access
from gpuload.transfer.call import Call
from gpuload.transfer.plan.targets import configured_dtype, decoded_dtype, make_target, result_dtype
from gpuload.weight_map import WeightMap
from gpuload.weights import load_targets


def convert(
    source: str,
    out: Path,
    *,
    variant: str | None,
    access: Access,
    config: str | None,
    dtype: torch.dtype | None,
    shard_bytes: int,
    overwrite: bool,
) -> int:
    """Write the folder, one shard at a time, and return the bytes of weights in it.

    Args:
        source: A file, a folder, a URL or a Hub id.
        out: The folder to write.
        variant: As in `gpuload.open`.
        access: How to reach the source.
        config: The original model's folder or Hub id, for its configuration and tokenizer.
        dtype: What floating weights are cast to. With None, they are as `gpuload.load` gives them.
        shard_bytes: The most that one file is to hold.
        overwrite: Whether to replace a checkpoint that `out` holds.
    """
    out = destination.resolve_destination(out)
    if destination.is_single_file(out):
        raise ValueError(f"{out} looks like a file, but convert writes a folder")
    contents = read_contents(locate.locate(source, variant, access, also=companions.ALL))
    checkpoint = checkpoints.lay_out(contents, checkpoints.OpenOptions(names="hf", variant=variant, access=access))
    origin = origin_of(checkpoint)
    require_no_adapter(source, checkpoint)
    if destination.is_from(origin, out):  # a GGUF may be converted where it lies, but these would be replaced
        raise ValueError(f"{out} is the source's own folder; name another")

    config_files = _config_files(checkpoint, config, dtype)
    fields = json.loads(config_files["config.json"])
    extras = companion_files(checkpoint, config, fields) | config_files

    tensors = dict(tensors_of(with_experts(checkpoint, "separate")))  # as transformers saves them
    for name in quantized.activation_parts(tensors):
        del tensors[name]
    dtypes = _dtypes(checkpoint, tensors, config, dtype)
    sizes = {name: math.prod(tensor.shape) * dtypes[name].itemsize for name, tensor in tensors.items()}

    def load_shard(names: list[str]) -> WeightMap:
        targets = [make_target(name, tensors[name], torch.device("cpu"), dtypes[name]) for name in names]
        return load_targets(targets, Call(progress=None))

    label = destination.DIFFUSION if "_class_name" in fields else destination.MODEL
    shards = writing.plan_shards(out, label, sizes, shard_bytes)
    metadata = writing.filter_metadata(checkpoint.metadata, is_raw=False)
    stale = (*companions.APPLIED, *QUANTIZATION_SIDECARS)
    writing.write_weights(out, shards, load_shard, overwrite, metadata, extras, companions=stale)
    return shards.nbytes


def _dtypes(
    checkpoint: Checkpoint, tensors: dict[str, Lazy], given: str | None, asked: torch.dtype | None
) -> dict[str, torch.dtype]:
    """What each tensor is written as."""
    decoded = decoded_dtype(checkpoint)
    kept = _float32_names(checkpoint, given, asked) if asked is not None and asked.itemsize < 4 else set()
    dtypes = {}
    for name, tensor in tensors.items():
        is_kept = any(piece.name in kept for piece in tensor.pieces)
        dtypes[name] = result_dtype(tensor.stored_as, torch.float32 if is_kept else asked, decoded)
    return dtypes


def _float32_names(checkpoint: Checkpoint, given: str | None, dtype: torch.dtype) -> set[str]:
    """The stored names of the tensors that a model in `dtype` holds in float32, such as a router's bias."""
    wide: list[Lazy] = []
    with suppress(ImportError, ValueError):
        config = configuration.model_config(checkpoint, given)
        model_class = classes.default_class(config)
        model = building.build(model_class, classes.config_for(model_class, config), dtype)
        assignments = match_model(model, checkpoint).assignments
        wide = [each.tensor for slot, each in assignments.items() if slot.tensor.dtype == torch.float32]
        return {piece.name for tensor in wide for piece in tensor.pieces}

    # transformers does not know the model. Its maker had a reason for what it stored wider than the rest.
    if default_dtype(checkpoint, "", None) != torch.float32:
        wide = [tensor for tensor in tensors_of(checkpoint).values() if tensor.format == "F32"]
    return {piece.name for tensor in wide for piece in tensor.pieces}


def _config_files(checkpoint: Checkpoint, given: str | None, dtype: torch.dtype | None) -> Files:
    """config.json, and generation_config.json if there is one."""
    if settings_of(checkpoint) and given is None:
        return _copy_config_files(checkpoint, dtype)
    return _build_config_files(checkpoint, given, dtype)


def _copy_config_files(checkpoint: Checkpoint, dtype: torch.dtype | None) -> Files:
    """The source's own configuration files. transformers has no part in this, so models that it lacks convert too."""
    fields = dict(checkpoint.config)
    settings = settings_of(checkpoint)
    configured = configured_dtype(settings) if "dtype" in settings else None
    dtype = dtype or default_dtype(checkpoint, str(settings.get("model_type")), configured)
    _describe_dense(fields, dtype)
    generation_files = read_files(origin_of(checkpoint).sidecars.store, companions.GENERATION)
    return {"config.json": as_json(fields), **generation_files}


def _build_config_files(checkpoint: Checkpoint, given: str | None, dtype: torch.dtype | None) -> Files:
    """The configuration files of the model that `from_pretrained` would build. Raises if the weights do not fit it."""
    config = configuration.model_config(checkpoint, given)
    dtype = dtype or default_dtype(checkpoint, config.model_type, config.dtype)
    model_class = classes.default_class(config)
    own_config = classes.config_for(model_class, copy.deepcopy(config))  # building changes it
    model: Any = match_empty_model(checkpoint, model_class, own_config, dtype).module

    config.architectures = [model_class.__name__]
    fields = json.loads(config.to_json_string())
    _describe_dense(fields, dtype)
    files = {"config.json": as_json(fields)}
    if model.can_generate():
        generation = configuration.generation_config(checkpoint, config, given)
        files["generation_config.json"] = generation.to_json_string().encode()
    return files


def _describe_dense(fields: dict[str, Any], dtype: torch.dtype) -> None:
    """Make config.json true of dense weights of this dtype, under the usual names."""
    config_json.copy_quantization(fields, {})
    for key in "torch_dtype", "transformers_weights":
        fields.pop(key, None)
    fields["dtype"] = None
    config_json.set_dtype(fields, dtype)
