"""`from_pretrained`: a transformers model built empty, and filled by the loader."""

import copy
import json
import math
import os
import re
import tempfile
import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from gpuload import checkpoint as checkpoints
from gpuload.checkpoint import Checkpoint, Source, origin_of
from gpuload.errors import fault, listing, warn
from gpuload.integrations.transformers import gguf_config
from gpuload.layout.roles import parse_name
from gpuload.modules.fill import Fitting, fill, fit
from gpuload.modules.placement import DeviceMap
from gpuload.quant.backends import KERNEL_DTYPES
from gpuload.readers.locate import PathLike
from gpuload.runtime.devices import Device
from gpuload.transfer.targets import check_dtype, decoded_dtype, result_dtype

# Building a model swaps torch's default dtype and `register_parameter` for the whole process.
_building = threading.Lock()
_SIZE_KEYS = {"hidden_size", "n_embd", "d_model", "text_config"}


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("this needs transformers: pip install 'transformers>=5.17'") from error
    return transformers


def model_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """That of most of the weights."""
    decoded, elements = decoded_dtype(checkpoint), Counter[torch.dtype]()
    for tensor in checkpoint.values():
        elements[result_dtype(tensor.stored_as, None, decoded)] += math.prod(tensor.shape)
    return next((dtype for dtype, _ in elements.most_common() if dtype in (*KERNEL_DTYPES, torch.float64)), decoded)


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
            config = _transformers().AutoConfig.from_pretrained(source, trust_remote_code=False)
        except (OSError, ImportError):
            raise
        except Exception as error:  # each configuration class checks its fields in its own way
            cause = " ".join(str(error).replace(scratch, "config.json").split())
            remedy = "pass config=, or build the module yourself and use load_into"
            raise fault(where, f"transformers refuses its configuration ({cause}); {remedy}") from None
    config.name_or_path = ""
    return config


def model_class(config: Any) -> Any:
    transformers = _transformers()
    named = getattr(transformers, str((config.architectures or [""])[0]), None)
    if getattr(named, "config_class", None) is type(config):
        return named
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return causal[type(config)] if type(config) in causal else transformers.MODEL_MAPPING[type(config)]


def generation_config(checkpoint: Checkpoint, config: Any, given: Any) -> Any:
    settings = _transformers().GenerationConfig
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


def _keep_in_float32(model: Any, dtype: torch.dtype) -> None:
    """The few tensors that transformers itself holds wider than the model."""
    patterns = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    patterns += list(getattr(model, "_keep_in_fp32_modules", None) or ()) if dtype == torch.float16 else []
    for name, tensor in model.state_dict(keep_vars=True).items() if dtype.itemsize < 4 else ():
        if tensor.is_floating_point() and any(re.search(rf"(^|\.){pattern}($|\.)", name) for pattern in patterns):
            tensor.data = tensor.data.float()


def empty_model(checkpoint: Checkpoint, config: Any, dtype: torch.dtype) -> Fitting:
    """The model on meta, checked against the checkpoint."""
    from accelerate import init_empty_weights

    with _building, init_empty_weights(include_buffers=False):
        model = model_class(config)._from_config(config, dtype=dtype)
    _keep_in_float32(model, dtype)
    fitting = fit(model, checkpoint)
    missing, extra = fitting.result
    # A spare head is harmless. A spare tensor within a layer means that the configuration is wrong.
    fitting.require(missing, [name for name in extra if parse_name(name).layer is not None])
    if extra:
        warn(f"{origin_of(checkpoint).blob}: {type(model).__name__} has no use for {listing(extra)}")
    return fitting


def from_pretrained(
    source: Source,
    *,
    config: Any = None,
    device: Device | None = None,
    device_map: DeviceMap | None = None,
    dtype: torch.dtype | None = None,
    dequantize: bool = True,
) -> Any:
    """A transformers model in eval mode. `config` is a configuration, a dict, a folder or a Hub id."""
    check_dtype(dtype)
    checkpoint = source if isinstance(source, Checkpoint) else checkpoints.open(source, names="hf")
    settings = model_config(checkpoint, config)
    fitting = empty_model(checkpoint, settings, dtype or model_dtype(checkpoint))
    model: Any = fitting.module
    if model.can_generate():
        model.generation_config = generation_config(checkpoint, settings, config)
    fill(fitting, device, device_map, None, dequantize)
    return model.eval()
