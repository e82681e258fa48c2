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
from gpuload.integrations.transformers import gguf_config
from gpuload.readers.locate import PathLike

_SIZE_KEYS = {"hidden_size", "n_embd", "d_model", "text_config"}


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("this needs transformers: pip install 'transformers>=5.17'") from error
    return transformers


def model_config(checkpoint: Checkpoint, given: Any) -> Any:
    """A configuration of the weights as they load, which is not quantized."""
    origin = origin_of(checkpoint)
    if given is None:
        given = origin.sidecars.get("config.json")
        # Many GGUF repositories hold a config.json that names the model type and nothing else.
        if origin.kind == "gguf" and not _SIZE_KEYS & set(given or ()):
            given = gguf_config.config_fields(checkpoint)
        elif given is None:
            raise fault(origin.blob, "there is no config.json beside it; pass config=")
    config = _parsed(given, origin.blob) if isinstance(given, Mapping | str | os.PathLike) else copy.deepcopy(given)
    if origin.kind == "gguf":  # it holds the language model alone, and a head only if llama.cpp is to use it
        config = config.get_text_config()
        if "lm_head.weight" in checkpoint or "embed_out.weight" in checkpoint:
            config.tie_word_embeddings = False
    for part in config, config.get_text_config():
        part.__dict__.pop("quantization_config", None)
    return config


def _parsed(given: Mapping[str, Any] | PathLike, where: object) -> Any:
    """Always from a file, since only that way does transformers apply all that it knows of older configurations."""
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(given, Mapping):
            Path(scratch, "config.json").write_text(json.dumps(dict(given), default=str))
        try:
            source = scratch if isinstance(given, Mapping) else os.path.expanduser(given)
            config = import_transformers().AutoConfig.from_pretrained(source, trust_remote_code=False)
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


def generation_config(checkpoint: Checkpoint, config: Any, given: Any) -> Any:
    settings = import_transformers().GenerationConfig
    saved = origin_of(checkpoint).sidecars.get("generation_config.json")
    if saved is not None:
        return settings.from_dict(copy.deepcopy(saved))
    if isinstance(given, str | os.PathLike):
        with suppress(OSError):  # many models have none
            return settings.from_pretrained(os.path.expanduser(given))
    generation = settings.from_model_config(config)
    if origin_of(checkpoint).kind == "gguf":
        known = generation.eos_token_id
        stops = [*(known if isinstance(known, list) else [known]), *gguf_config.stop_tokens(checkpoint.metadata)]
        stops = [token for token in dict.fromkeys(stops) if token is not None]
        generation.eos_token_id = stops if len(stops) > 1 else next(iter(stops), None)
    return generation
