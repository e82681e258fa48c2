"""Any checkpoint as a dense Hugging Face folder that works: weights, configuration, tokenizer and all."""

import copy
import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from gpuload import checkpoint as checkpoints
from gpuload.checkpoint import Checkpoint, origin_of, settings_of, with_experts, with_tensors
from gpuload.errors import CheckpointError, listing, warn
from gpuload.integrations.transformers import companions, configuration, models, tokenizer
from gpuload.integrations.transformers.companions import Files, as_json, read_files
from gpuload.layout.quantized import is_activation_part, is_scaled
from gpuload.readers import locate
from gpuload.readers.sidecars import QUANTIZATION_SIDECARS, read_json
from gpuload.readers.source import Origin, read
from gpuload.saving import checked_destination, is_single_file, write_weights
from gpuload.storage.access import Access
from gpuload.storage.local import Folder
from gpuload.storage.store import Store
from gpuload.transfer.targets import decoded_dtype, result_dtype
from gpuload.weights import WeightMap, load

_USE_CONFIG = "pass --config with the original model's folder or Hub id"
_SAMPLE = "It's a camelCase  test,\n\n  of 12345.67 (naïve) 中文 and नमस्ते!"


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
    """Returns the bytes of weights written. `config` is the original model's folder or Hub id."""
    out = checked_destination(out)
    if is_single_file(out):
        raise ValueError(f"{out} looks like a file, but convert writes a folder")
    contents = read(locate.locate(source, variant, access, also=companions.ALL))
    stacked = checkpoints.laid_out(contents, checkpoints.Options(names="hf", variant=variant, access=access))
    origin = origin_of(stacked)
    beside = origin.sidecars.store
    if origin.kind != "gguf" and isinstance(beside, Folder) and beside.path.resolve() == out.resolve():
        raise ValueError(f"{out} is the source's own folder; name another")

    settings = _settings_files(stacked, config, dtype or models.model_dtype(stacked))
    extras = _companion_files(origin, _original(config), json.loads(settings["config.json"])) | settings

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

    outdated = (*companions.APPLIED, *QUANTIZATION_SIDECARS)
    write_weights(out, sizes, fetch, overwrite=overwrite, shard_bytes=shard_bytes, extras=extras, companions=outdated)
    return sum(sizes.values())


def _settings_files(checkpoint: Checkpoint, given: str | None, dtype: torch.dtype) -> Files:
    """config.json, and generation_config.json if there is one."""
    dtype_name = str(dtype).removeprefix("torch.")
    if settings_of(checkpoint) and given is None:  # as it is, so that models unknown to transformers convert too
        config = dict(checkpoint.config)
        _describe_dense(config, dtype_name)
        generation_files = read_files(origin_of(checkpoint).sidecars.store, companions.GENERATION)
        return {"config.json": as_json(config), **generation_files}

    settings = configuration.model_config(checkpoint, given)
    model: Any = models.empty_model(checkpoint, copy.deepcopy(settings), dtype).module
    settings.architectures = [type(model).__name__]
    config = json.loads(settings.to_json_string())
    _describe_dense(config, dtype_name)
    files = {"config.json": as_json(config)}
    if model.can_generate():
        generation = configuration.generation_config(checkpoint, settings, given)
        files["generation_config.json"] = generation.to_json_string().encode()
    return files


def _describe_dense(config: dict[str, Any], dtype_name: str) -> None:
    """Drop what config.json said of the old files, here and in the parts of a multimodal model."""
    for key in "quantization_config", "compression_config", "torch_dtype", "transformers_weights":
        config.pop(key, None)
    config["dtype"] = dtype_name
    for key, part in config.items():
        if isinstance(part, dict) and (key == "text_config" or part.keys() & {"dtype", "torch_dtype"}):
            _describe_dense(part, dtype_name)


def _original(config: str | None) -> Store | None:
    """The folder that --config names."""
    if config is None:
        return None
    try:
        return locate.companions(config, ("config.json", *companions.ALL))
    except FileNotFoundError:  # transformers also takes the Hub's old names, such as "gpt2"
        warn(f"only config.json is taken from '{config}'; for its tokenizer too, give the whole Hub id, as org/name")
        return None


def _companion_files(origin: Origin, original: Store | None, config: dict[str, Any]) -> Files:
    """Each group of files comes whole from one place: the original model, or beside the source, or the GGUF."""
    beside = origin.sidecars.store

    def group(globs: tuple[str, ...]) -> Files:
        from_original = {} if original is None else read_files(original, globs)
        return from_original or read_files(beside, globs)

    files = _tokenizer_files(origin, original, config)
    if not files and origin.kind != "gguf" and "vocab_size" in config:
        warn(f"{beside} holds no tokenizer, so the converted folder has none; {_USE_CONFIG}")
    files |= group(companions.PROCESSORS)
    files |= group(companions.SENTENCE_TRANSFORMERS)
    if "modules.json" not in files and origin.kind == "gguf":
        files |= companions.pooling_files(origin.metadata)
    if "auto_map" in config or any(b'"auto_map"' in files[name] for name in files if name.endswith("config.json")):
        files |= group(companions.CODE)
    _warn_of_parts_left(origin, files)
    return files


def _tokenizer_files(origin: Origin, original: Store | None, config: dict[str, Any]) -> Files:
    if original is not None and locate.matching(original, companions.VOCABULARIES):
        return read_files(original, companions.TOKENIZER)
    beside = origin.sidecars.store
    if origin.kind != "gguf":
        return read_files(beside, companions.TOKENIZER)

    # A GGUF often lies in a folder of downloads, among the files of other models.
    if _holds_another_vocabulary(beside, origin):
        warn(f"the tokenizer.json beside {origin.blob} is another model's, so the GGUF's own tokenizer is used")
        templates = {}
    elif locate.matching(beside, companions.VOCABULARIES):
        return read_files(beside, companions.TOKENIZER)
    else:
        templates = read_files(beside, companions.TEMPLATES)
    return _own_tokenizer_files(origin, config) | templates


def _own_tokenizer_files(origin: Origin, config: dict[str, Any]) -> Files:
    try:
        own = tokenizer.from_gguf(origin)
    except CheckpointError as error:
        warn(f"{error}, by --config. The converted folder has no tokenizer")
        return {}
    files = tokenizer.saved_files(own)
    # For a few model types, AutoTokenizer keeps only the vocabulary, and puts its own rules around it.
    automatic = tokenizer.from_files(files | {"config.json": as_json(config)}, origin.blob)
    if automatic.encode(_SAMPLE, verbose=False) != own.encode(_SAMPLE, verbose=False):
        cause = f"AutoTokenizer would load its tokenizer as a {type(automatic).__name__}, which gives other ids"
        warn(f"{origin.blob}: {cause}; load the folder's with PreTrainedTokenizerFast.from_pretrained")
    return files


def _holds_another_vocabulary(folder: Store, origin: Origin) -> bool:
    """The converter respells some tokens, so this asks only whether most ids stand for the same text."""
    tokens = origin.metadata.get("tokenizer.ggml.tokens")
    if not isinstance(tokens, list) or not folder.lists("tokenizer.json"):
        return False
    with suppress(KeyError, TypeError):  # a layout that is not known here proves nothing
        vocabulary = read_json(folder.blob("tokenizer.json"))["model"]["vocab"]
        if isinstance(vocabulary, list):  # Unigram's
            vocabulary = {token: number for number, (token, _score) in enumerate(vocabulary)}
        theirs = {number: token.lstrip("#\u2581") for token, number in dict(vocabulary).items()}
        same = sum(theirs.get(number) == str(token).lstrip("#\u2581") for number, token in enumerate(tokens))
        return same < min(len(tokens), len(theirs)) / 2
    return False


def _warn_of_parts_left(origin: Origin, files: Files) -> None:
    """Subfolders that the model may need, and that were not copied."""
    copied = {name.partition("/")[0] for name in files}
    needed = set()
    if origin.kind != "gguf":
        weights = locate.matching(origin.sidecars.store, ["[!.]*/*.safetensors"])
        needed = {name.partition("/")[0] for name in weights} - {"original"}
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        modules = json.loads(files["modules.json"])
        needed |= {module["path"] for module in modules if not module["type"].endswith("Normalize")} - {""}
    if needed - copied:
        warn(f"left out of the converted folder: {listing(sorted(needed - copied))}; copy what the model needs")
