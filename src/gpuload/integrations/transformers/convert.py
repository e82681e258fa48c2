"""Any checkpoint as a dense Hugging Face folder."""

import copy
import json
import math
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from gpuload import checkpoint as checkpoints
from gpuload.checkpoint import Checkpoint, origin_of, settings_of, with_experts, with_tensors
from gpuload.integrations.transformers import configuration, models
from gpuload.layout.quantized import is_activation_part, is_scaled
from gpuload.readers.locate import locate
from gpuload.readers.source import read
from gpuload.saving import write_weights
from gpuload.storage.store import Store
from gpuload.transfer.targets import decoded_dtype, result_dtype
from gpuload.weights import WeightMap, load

_COMPANIONS = (
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "spiece.model",
    "chat_template.*",
    "*processor_config.json",
    "generation_config.json",
)


def _json_files(checkpoint: Checkpoint, given: str | None, dtype: torch.dtype) -> dict[str, bytes]:
    name = str(dtype).removeprefix("torch.")
    if settings_of(checkpoint) and given is None:  # as it is, so that models unknown to transformers convert too
        config = dict(checkpoint.config)
        for part in config, config.get("text_config") or {}:
            for key in "quantization_config", "compression_config", "torch_dtype":
                part.pop(key, None)
            part["dtype"] = name
        return {"config.json": json.dumps(config, indent=2).encode()}
    settings = configuration.model_config(checkpoint, given)
    model = models.empty_model(checkpoint, copy.deepcopy(settings), dtype).module
    settings.architectures, settings.dtype = [type(model).__name__], name
    generation = configuration.generation_config(checkpoint, settings, given)
    return {
        "config.json": settings.to_json_string().encode(),
        "generation_config.json": generation.to_json_string().encode(),
    }


def _companions(folder: Store) -> dict[str, bytes]:
    """The other files that belong with a model."""
    found = {}
    for name in folder.names():
        if "/" not in name and any(fnmatchcase(name, glob) for glob in _COMPANIONS):
            with suppress(FileNotFoundError):  # a dangling link
                blob = folder.blob(name)
                found[name] = blob.read(0, blob.size)
    return found


def convert(
    source: str,
    out: Path,
    *,
    variant: str | None,
    config: str | None,
    dtype: torch.dtype | None,
    shard_bytes: int,
    overwrite: bool,
) -> int:
    """Returns the bytes of weights written."""
    contents = read(locate(source, variant, also=_COMPANIONS))
    stacked = checkpoints.laid_out(contents, checkpoints.Options(names="hf", variant=variant))
    origin = origin_of(stacked)
    if out.suffix.lower() == ".safetensors":
        raise ValueError(f"{out} looks like a file, but convert writes a folder")
    if out.expanduser().resolve() == Path(str(origin.blob.folder)).resolve() and origin.kind != "gguf":
        raise ValueError(f"{out} is the source's own folder; name another")
    extras = _companions(origin.blob.folder) | _json_files(stacked, config, dtype or models.model_dtype(stacked))

    quantized = any(map(is_scaled, stacked.values()))
    separate = with_experts(stacked, "separate")
    tensors = {name: tensor for name, tensor in separate.items() if not (quantized and is_activation_part(name))}
    decoded = decoded_dtype(stacked)
    sizes = {
        name: math.prod(tensor.shape) * result_dtype(tensor.stored_as, dtype, decoded).itemsize
        for name, tensor in tensors.items()
    }

    def fetch(names: list[str]) -> WeightMap:
        return load(with_tensors(stacked, {name: tensors[name] for name in names}), "cpu", dtype)

    write_weights(out, sizes, fetch, overwrite=overwrite, shard_bytes=shard_bytes, extras=extras)
    return sum(sizes.values())
