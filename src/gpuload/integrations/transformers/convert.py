"""Any checkpoint as a dense Hugging Face folder that works: weights, configuration, tokenizer and all."""

import copy
import json
import math
from pathlib import Path
from typing import Any

import torch

from gpuload import checkpoint as checkpoints
from gpuload.checkpoint import Checkpoint, origin_of, settings_of, with_experts, with_tensors
from gpuload.errors import listing, warn
from gpuload.integrations.transformers import classes, companions, configuration
from gpuload.integrations.transformers.companions import Files, as_json, read_files
from gpuload.integrations.transformers.convert_companions import companion_files
from gpuload.integrations.transformers.fitting import fit_empty_model
from gpuload.integrations.transformers.models import default_dtype
from gpuload.layout.quantized import is_activation_part, is_scaled
from gpuload.layout.schemes.companions import layer_of
from gpuload.lazy import LazyTensor
from gpuload.readers import locate
from gpuload.readers.sidecars import QUANTIZATION_SIDECARS
from gpuload.readers.source import read
from gpuload.saving import checked_destination, is_single_file, write_weights
from gpuload.storage.access import Access
from gpuload.storage.local import Folder
from gpuload.transfer.targets import decoded_dtype, result_dtype
from gpuload.weight_map import WeightMap
from gpuload.weights import load

# Fields of config.json that describe the source's files, and would be untrue of the new ones.
_STALE_FIELDS = ("quantization_config", "compression_config", "torch_dtype", "transformers_weights")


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
    out = checked_destination(out)
    if is_single_file(out):
        raise ValueError(f"{out} looks like a file, but convert writes a folder")
    contents = read(locate.locate(source, variant, access, also=companions.ALL))
    checkpoint = checkpoints.laid_out(contents, checkpoints.Options(names="hf", variant=variant, access=access))
    _require_another_folder(checkpoint, out)

    config_files = _config_files(checkpoint, config, dtype or default_dtype(checkpoint, "", None))
    fields = json.loads(config_files["config.json"])
    extras = companion_files(origin_of(checkpoint), config, fields) | config_files

    tensors = _saved_tensors(checkpoint)
    decoded = decoded_dtype(checkpoint)
    sizes = {}
    for name, tensor in tensors.items():
        sizes[name] = math.prod(tensor.shape) * result_dtype(tensor.stored_as, dtype, decoded).itemsize

    def load_shard(names: list[str]) -> WeightMap:
        shard = with_tensors(checkpoint, {name: tensors[name] for name in names})
        return load(shard, "cpu", dtype)

    stale = (*companions.APPLIED, *QUANTIZATION_SIDECARS)
    write_weights(out, sizes, load_shard, overwrite=overwrite, shard_bytes=shard_bytes, extras=extras, companions=stale)
    return sum(sizes.values())


def _require_another_folder(checkpoint: Checkpoint, out: Path) -> None:
    """A GGUF may be converted where it lies. safetensors files would be replaced as they are read."""
    origin = origin_of(checkpoint)
    beside = origin.sidecars.store
    if origin.kind != "gguf" and isinstance(beside, Folder) and beside.path.resolve() == out.resolve():
        raise ValueError(f"{out} is the source's own folder; name another")


def _saved_tensors(checkpoint: Checkpoint) -> dict[str, LazyTensor]:
    """As transformers saves them: each expert apart, and no scales for activations, which a dense model lacks."""
    tensors = dict(with_experts(checkpoint, "separate"))
    quantized_layers = {layer_of(name) for name, tensor in tensors.items() if is_scaled(tensor)}
    if not quantized_layers:
        return tensors
    left_out = [name for name in tensors if is_activation_part(name)]
    # Only its name says that such a tensor is a cache's scale, and not a parameter of a model's own code.
    doubtful = [name for name in left_out if layer_of(name) not in quantized_layers]
    if doubtful:
        cause = f"{listing(doubtful)} look like the scales of quantized activations, and are left out"
        warn(f"{origin_of(checkpoint).blob}: {cause}; if the dense model needs them, gpuload.load(...).save keeps them")
    for name in left_out:
        del tensors[name]
    return tensors


def _config_files(checkpoint: Checkpoint, given: str | None, dtype: torch.dtype) -> Files:
    """config.json, and generation_config.json if there is one."""
    if settings_of(checkpoint) and given is None:
        return _copied_config_files(checkpoint, dtype)
    return _built_config_files(checkpoint, given, dtype)


def _copied_config_files(checkpoint: Checkpoint, dtype: torch.dtype) -> Files:
    """The source's own. transformers has no part in this, so models that it does not know convert too."""
    fields = dict(checkpoint.config)
    _describe_dense(fields, dtype)
    generation_files = read_files(origin_of(checkpoint).sidecars.store, companions.GENERATION)
    return {"config.json": as_json(fields), **generation_files}


def _built_config_files(checkpoint: Checkpoint, given: str | None, dtype: torch.dtype) -> Files:
    """Those of the model that `from_pretrained` would build. Raises if the weights do not fit it."""
    config = configuration.model_config(checkpoint, given)
    model_class = classes.default_class(config)
    own_config = classes.config_for(model_class, copy.deepcopy(config))  # building changes it
    model: Any = fit_empty_model(checkpoint, model_class, own_config, dtype).module

    config.architectures = [model_class.__name__]
    fields = json.loads(config.to_json_string())
    _describe_dense(fields, dtype)
    files = {"config.json": as_json(fields)}
    if model.can_generate():
        generation = configuration.generation_config(checkpoint, config, given)
        files["generation_config.json"] = generation.to_json_string().encode()
    return files


def _describe_dense(fields: dict[str, Any], dtype: torch.dtype) -> None:
    """Make config.json true of dense weights of this dtype, here and in the parts of a multimodal model."""
    for key in _STALE_FIELDS:
        fields.pop(key, None)
    fields["dtype"] = str(dtype).removeprefix("torch.")
    for key, part in fields.items():
        if isinstance(part, dict) and (key == "text_config" or "dtype" in part or "torch_dtype" in part):
            _describe_dense(part, dtype)
