"""A checkpoint's transformers configuration, and its settings for generation."""

import copy
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuload.checkpoint import Checkpoint, origin_of
from gpuload.errors import CheckpointError, file_error
from gpuload.integrations.transformers import gguf_config, gguf_generation, gguf_models
from gpuload.layout.llama_cpp.towers import has_mmproj
from gpuload.storage import local
from gpuload.storage.urls import without_secrets

# Many GGUF repositories hold a config.json that names the model type and nothing else. A real one has one of these.
_SIZE_KEYS = {"hidden_size", "n_embd", "d_model", "text_config"}
# A file may choose among these. For any other, transformers may download a kernel from the Hub and run it.
_BUILT_IN = {
    "_attn_implementation_internal": ("eager", "sdpa", "flex_attention"),
    "_experts_implementation_internal": ("eager", "batched_mm", "grouped_mm"),
}


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("this needs transformers: pip install 'gpuload[transformers]'") from error
    return transformers


def nested_configs(config: Any) -> Iterator[Any]:
    """A configuration, and all that are nested in it."""
    yield config
    for name in config.sub_configs:
        part = getattr(config, name, None)
        if part is not None:
            yield from nested_configs(part)


def model_config(checkpoint: Checkpoint | None, given: Any, **hub_options: Any) -> Any:
    """A new configuration of the weights as they load, which is not quantized.

    Args:
        checkpoint: The weights, or None for some that came from no file.
        given: A configuration, a dict, a folder or a Hub id. With None it comes from the checkpoint.
        **hub_options: How transformers is to reach the Hub.
    """
    where = "the state dict" if checkpoint is None else origin_of(checkpoint).blob
    if given is None:
        if checkpoint is None:
            raise TypeError("a state dict does not say what model it is of; pass config=")
        config = _own_config(checkpoint)
    elif isinstance(given, Mapping):
        config = _from_fields(given, where)
    elif isinstance(given, str | os.PathLike):
        config = _from_path(path_or_hub_id(given), where, **hub_options)
    else:
        config = copy.deepcopy(given)
    if checkpoint is not None and origin_of(checkpoint).kind == "gguf":
        config = gguf_models.restrict_config(config, checkpoint, import_transformers().CONFIG_MAPPING)
    for part in config, config.get_text_config():
        part.__dict__.pop("quantization_config", None)
    return config


def _own_config(checkpoint: Checkpoint) -> Any:
    """The configuration from the config.json beside the weights, or else from a GGUF's metadata."""
    origin = origin_of(checkpoint)
    beside = origin.sidecars.get("config.json")
    if origin.kind != "gguf":
        if beside is None:
            raise file_error(origin.blob, "there is no config.json beside it; pass config=")
        return _from_fields(beside, origin.blob)

    if beside is not None and _SIZE_KEYS.intersection(beside):
        config = _from_fields(beside, origin.blob)
        gguf_config.require_agreement(checkpoint, config.get_text_config())
        return config
    if has_mmproj(origin.metadata):
        remedy = "pass config= (the original model's folder or Hub id)"
        raise file_error(origin.blob, f"an mmproj file does not record all of its configuration; {remedy}")
    fields = gguf_config.config_fields(checkpoint, import_transformers().CONFIG_MAPPING)
    return _from_fields(fields, origin.blob)


def _from_fields(fields: Mapping[str, Any], where: object) -> Any:
    """A configuration with these fields. Only to a file does transformers apply all that it knows of older ones."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(dict(fields), default=str))
        return _from_path(scratch, where, shown_as="config.json")


def path_or_hub_id(given: str | os.PathLike[str]) -> str:
    """A `config=` for transformers to read. A URL is refused, as transformers would quote it with its secrets."""
    shown = without_secrets(given)
    if shown != os.fspath(given):
        raise ValueError(f"a configuration cannot come from the URL {shown}; pass a folder, a Hub id or a dict")
    path = os.path.expanduser(given)
    local.exists(path)  # on a mount that hangs, Ctrl-C can end this wait, but not the one in transformers
    return path


def _from_path(path: str, where: object, shown_as: str | None = None, **hub_options: Any) -> Any:
    """Read a file, a folder or a Hub id. An error names the checkpoint as `where`, and the path as `shown_as`."""
    try:
        config = import_transformers().AutoConfig.from_pretrained(path, trust_remote_code=False, **hub_options)
    except (OSError, ImportError):
        raise
    except Exception as error:  # each configuration class checks its fields in its own way
        cause = " ".join(str(error).replace(path, shown_as or path).split())
        remedy = "pass config=, or build the module yourself and use load_into"
        raise file_error(where, f"transformers refuses its configuration ({cause}); {remedy}") from None
    config.name_or_path = ""
    for part in nested_configs(config):
        for field, built_in in _BUILT_IN.items():
            if getattr(part, field, None) not in built_in:
                setattr(part, field, None)
    return config


def generation_config(checkpoint: Checkpoint | None, config: Any, given: Any, **hub_options: Any) -> Any:
    """The settings for generation: from beside the weights, else from the folder or Hub id `given`, else `config`."""
    try:
        return _generation_config(checkpoint, config, given, hub_options)
    except (CheckpointError, OSError):
        raise
    except Exception as error:  # each field is checked in its own way
        where = config.name_or_path if checkpoint is None else origin_of(checkpoint).blob
        cause = f"transformers refuses its settings for generation ({' '.join(str(error).split())})"
        raise file_error(where, f"{cause}; correct them, or pass generation_config=") from None


def _generation_config(checkpoint: Checkpoint | None, config: Any, given: Any, hub_options: Mapping[str, Any]) -> Any:
    transformers = import_transformers()
    origin = None if checkpoint is None else origin_of(checkpoint)
    saved = None if origin is None else origin.sidecars.get("generation_config.json")
    if saved is not None:
        return transformers.GenerationConfig.from_dict(copy.deepcopy(saved))

    # Older models keep their beams and forced tokens in config.json, and a configuration object drops those.
    fields = given if isinstance(given, Mapping) else None
    if isinstance(given, str | os.PathLike):
        with suppress(OSError):  # many models have none
            return transformers.GenerationConfig.from_pretrained(path_or_hub_id(given), **hub_options)
        fields, _ = transformers.PreTrainedConfig.get_config_dict(path_or_hub_id(given), **hub_options)
    elif fields is None and origin is not None:
        beside = origin.sidecars.get("config.json")
        is_in_force = origin.kind != "gguf" or (given is None and _SIZE_KEYS.intersection(beside or ()))
        fields = beside if is_in_force else None
    generation = transformers.GenerationConfig.from_model_config(copy.deepcopy(dict(fields)) if fields else config)

    if origin is not None and origin.kind == "gguf":
        _add_stop_tokens(generation, gguf_generation.stop_tokens(origin.metadata))
        generation.suppress_tokens = gguf_generation.suppressed_tokens(origin.metadata) or generation.suppress_tokens
    return generation


def _add_stop_tokens(generation: Any, more: Iterable[int]) -> None:
    """Add to the tokens that end generation. transformers holds them as None, one id, or a list of several."""
    known = generation.eos_token_id
    if not isinstance(known, list):
        known = [known]
    stops = [token for token in dict.fromkeys([*known, *more]) if token is not None]
    if len(stops) > 1:
        generation.eos_token_id = stops
    else:
        generation.eos_token_id = stops[0] if stops else None
