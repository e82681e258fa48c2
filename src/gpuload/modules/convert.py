"""Any checkpoint as a dense Hugging Face folder."""

import copy
import json
import math
from pathlib import Path

import torch

from gpuload import checkpoint as checkpoints
from gpuload.checkpoint import Checkpoint
from gpuload.layout import experts
from gpuload.layout.quantized import is_activation_part
from gpuload.modules import pretrained
from gpuload.readers.source import locate
from gpuload.saving import write_weights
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
    if checkpoint._origin.config and given is None:  # as it is, so that models unknown to transformers convert too
        config = copy.deepcopy(dict(checkpoint._origin.config))
        for part in config, config.get("text_config") or {}:
            for key in "quantization_config", "compression_config", "torch_dtype":
                part.pop(key, None)
            part["dtype"] = name
        return {"config.json": json.dumps(config, indent=2).encode()}
    settings = pretrained.model_config(checkpoint, given)
    model = pretrained.empty_model(checkpoint, copy.deepcopy(settings), dtype).module
    settings.architectures, settings.dtype = [type(model).__name__], name
    generation = pretrained.generation_config(checkpoint, settings, given)
    return {
        "config.json": settings.to_json_string().encode(),
        "generation_config.json": generation.to_json_string().encode(),
    }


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
    path, variant = locate(source, variant, also=_COMPANIONS)
    stacked = checkpoints.open(path, names="hf", variant=variant)
    origin = stacked._origin
    if out.suffix.lower() == ".safetensors":
        raise ValueError(f"{out} looks like a file, but convert writes a folder")
    if out.expanduser().resolve() == origin.path.parent.resolve() and origin.kind != "gguf":
        raise ValueError(f"{out} is the source's own folder; name another")
    extras = {
        path.name: path.read_bytes() for glob in _COMPANIONS for path in origin.path.parent.glob(glob) if path.is_file()
    }
    extras |= _json_files(stacked, config, dtype or pretrained.model_dtype(stacked))

    quantized = any(tensor.format.scheme for tensor in stacked.values())
    separate = experts.arranged(dict(stacked), "separate")
    tensors = {name: tensor for name, tensor in separate.items() if not (quantized and is_activation_part(name))}
    decoded = decoded_dtype(stacked)
    sizes = {name: math.prod(t.shape) * result_dtype(t, dtype, decoded).itemsize for name, t in tensors.items()}

    def fetch(names: list[str]) -> WeightMap:
        return load(Checkpoint({name: tensors[name] for name in names}, origin), "cpu", dtype)

    write_weights(out, sizes, fetch, overwrite=overwrite, shard_bytes=shard_bytes, extras=extras)
    return sum(sizes.values())
