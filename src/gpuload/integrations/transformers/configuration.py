"""Which transformers model a checkpoint is: its configuration, its class, and its settings for generation."""

import copy
import json
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuload.checkpoint import Checkpoint, origin_of
from gpuload.errors import fault
from gpuload.integrations.transformers import gguf_config, gguf_models
from gpuload.readers.locate import PathLike

_SIZE_KEYS = {"hidden_size", "n_embd", "d_model", "text_config"}


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("this needs transformers: pip install 'transformers>=5.17'") from error
    return transformers


def model_config(checkpoint: Checkpoint, given: Any, **hub_options: Any) -> Any:
    """A configuration of the weights as they load, which is not quantized."""
    origin = origin_of(checkpoint)
    if isinstance(given, Mapping | str | os.PathLike):
        config = _parsed(given, origin.blob, **hub_options)
    elif given is not None:
        config = copy.deepcopy(given)
    else:
        config = _own_config(checkpoint)
    if origin.kind == "gguf":
        config = gguf_models.held_part(config, checkpoint, import_transformers().CONFIG_MAPPING)
    for part in config, config.get_text_config():
        part.__dict__.pop("quantization_config", None)
    return config


def _own_config(checkpoint: Checkpoint) -> Any:
    origin = origin_of(checkpoint)
    beside = origin.sidecars.get("config.json")
    # Many GGUF repositories hold a config.json that names the model type and nothing else.
    if origin.kind == "gguf" and not _SIZE_KEYS & set(beside or ()):
        if gguf_models.has_tower(checkpoint):
            remedy = "pass config= (the original model's folder or Hub id)"
            raise fault(origin.blob, f"an mmproj file does not record all of its configuration; {remedy}")
        return _parsed(gguf_config.config_fields(checkpoint, import_transformers().CONFIG_MAPPING), origin.blob)
    if beside is None:
        raise fault(origin.blob, "there is no config.json beside it; pass config=")
    config = _parsed(beside, origin.blob)
    if origin.kind == "gguf":
        gguf_config.warn_of_contradictions(checkpoint, config.get_text_config())
    return config


def _parsed(given: Mapping[str, Any] | PathLike, where: object, **hub_options: Any) -> Any:
    """Always from a file, since only that way does transformers apply all that it knows of older configurations."""
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(given, Mapping):
            Path(scratch, "config.json").write_text(json.dumps(dict(given), default=str))
        try:
            source = scratch if isinstance(given, Mapping) else os.path.expanduser(given)
            config = import_transformers().AutoConfig.from_pretrained(source, trust_remote_code=False, **hub_options)
        except (OSError, ImportError):
            raise
        except Exception as error:  # each configuration class checks its fields in its own way
            cause = " ".join(str(error).replace(scratch, "config.json").split())
            remedy = "pass config=, or build the module yourself and use load_into"
            raise fault(where, f"transformers refuses its configuration ({cause}); {remedy}") from None
    config.name_or_path = ""
    return config


def model_class(config: Any) -> Any:
    transformers = import_transformers()
    named = getattr(transformers, str((config.architectures or [""])[0]), None)
    if getattr(named, "config_class", None) is type(config):
        return named
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return causal[type(config)] if type(config) in causal else transformers.MODEL_MAPPING[type(config)]


def generation_config(checkpoint: Checkpoint, config: Any, given: Any, **hub_options: Any) -> Any:
    settings = import_transformers().GenerationConfig
    saved = origin_of(checkpoint).sidecars.get("generation_config.json")
    if saved is not None:
        return settings.from_dict(copy.deepcopy(saved))
    if isinstance(given, str | os.PathLike):
        with suppress(OSError):  # many models have none
            return settings.from_pretrained(os.path.expanduser(given), **hub_options)
    generation = settings.from_model_config(config)
    if origin_of(checkpoint).kind == "gguf":
        known = generation.eos_token_id
        stops = [*(known if isinstance(known, list) else [known]), *gguf_config.stop_tokens(checkpoint.metadata)]
        stops = [token for token in dict.fromkeys(stops) if token is not None]
        generation.eos_token_id = stops if len(stops) > 1 else next(iter(stops), None)
    return generation
