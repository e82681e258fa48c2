"""The keywords that people pass to transformers' `from_pretrained`, sorted by what they bear on."""

import copy
import difflib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from gpuload.checkpoint import OPEN_OPTIONS
from gpuload.integrations.transformers.configuration import import_transformers
from gpuload.modules.placement import MaxMemory
from gpuload.storage import local

MODEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")  # a configuration has these with an underscore
# gpuload always loads in that way, and leaves what is on disk in the checkpoint's own files.
_WITHOUT_EFFECT = ("low_cpu_mem_usage", "use_safetensors", "weights_only", "offload_folder")
_NO_QUANTIZING = "pass quantize='Q4_K' or 'Q8_0', or dequantize=False to keep a quantized checkpoint packed"
_REFUSED = {
    "gguf_file": "name the file as the source, or its type with variant=",
    "quantization_config": _NO_QUANTIZING,
    "load_in_4bit": _NO_QUANTIZING,
    "load_in_8bit": _NO_QUANTIZING,
    "state_dict": "pass it as the source",
}


class PretrainedOptions(NamedTuple):
    """The `**options` of `from_pretrained`.

    `revision="v2", num_labels=3` is sorted into `open={"revision": "v2"}` and `fields={"num_labels": 3}`.
    """

    open: dict[str, Any]  # those of `gpuload.open`
    torch_dtype: torch.dtype | str | None
    trust_remote_code: bool
    max_memory: MaxMemory | None
    ignore_mismatched_sizes: bool
    generation_config: Any
    use_kernels: bool
    fields: dict[str, Any]  # all the rest, which must be fields of the configuration or of the settings for generation

    @property
    def access(self) -> dict[str, Any]:
        """The keywords with which transformers is to reach any repository of the Hub."""
        return {key: self.open[key] for key in ("token", "cache_dir", "local_files_only") if key in self.open}

    def access_to_source(self, name_or_path: str) -> dict[str, Any]:
        """The keywords with which transformers is to find the source's own files."""
        if local.exists(name_or_path):  # a folder has its subfolder in it already
            return self.access
        return self.access | {key: self.open[key] for key in ("revision", "subfolder") if self.open.get(key)}


def sort_options(given: Mapping[str, Any]) -> PretrainedOptions:
    """Sort the keywords, and refuse those that gpuload cannot honour. `override` refuses unknown ones."""
    rest = {key: value for key, value in given.items() if key not in _WITHOUT_EFFECT}
    for key, advice in _REFUSED.items():
        if rest.pop(key, None):
            raise TypeError(f"from_pretrained() does not take {key}; {advice}")
    return PretrainedOptions(
        open={key: rest.pop(key) for key in OPEN_OPTIONS if key in rest},
        torch_dtype=rest.pop("torch_dtype", None),
        trust_remote_code=rest.pop("trust_remote_code", None) is True,
        max_memory=rest.pop("max_memory", None),
        ignore_mismatched_sizes=rest.pop("ignore_mismatched_sizes", False),
        generation_config=copy.deepcopy(rest.pop("generation_config", None)),
        use_kernels=bool(rest.pop("use_kernels", False)),
        fields=rest,
    )


def asked_dtype(dtype: torch.dtype | str | None, torch_dtype: torch.dtype | str | None) -> torch.dtype | str | None:
    """What these two spellings of one option ask for: a dtype, "auto" or None."""
    asked = {_parse_dtype(value) for value in (dtype, torch_dtype) if value is not None}
    if len(asked) > 1:
        raise ValueError(f"dtype={dtype!r} and torch_dtype={torch_dtype!r} disagree; pass one")
    return asked.pop() if asked else None


def _parse_dtype(value: torch.dtype | str) -> torch.dtype | str:
    if value == "auto":
        return value
    dtype = vars(torch).get(value.removeprefix("torch.")) if isinstance(value, str) else value
    if dtype not in MODEL_DTYPES:
        raise ValueError(f"dtype must be 'auto', or a floating dtype of 16 bits or more or its name, not {value!r}")
    return dtype


def override(config: Any, fields: Mapping[str, Any]) -> None:
    """Set fields of a configuration. A dict sets those of one that is nested, such as `text_config`."""
    if "num_labels" in fields and "id2label" in fields and fields["num_labels"] != len(fields["id2label"]):
        raise ValueError(f"num_labels is {fields['num_labels']}, but id2label has {len(fields['id2label'])} labels")
    for key, value in fields.items():
        if key in _IMPLEMENTATIONS:
            setattr(config, f"_{key}", value)
        elif key in config.sub_configs and isinstance(value, Mapping):
            override(getattr(config, key), value)
        elif hasattr(config, key) and not callable(getattr(config, key)):
            setattr(config, key, value)
        elif not _is_for_generation(key):  # those are applied once the model is built
            raise TypeError(f"from_pretrained() got an unknown option {key!r}{_hint(config, key)}")


def _is_for_generation(key: str) -> bool:
    return key in import_transformers().GenerationConfig().to_dict()


def _hint(config: Any, key: str) -> str:
    """The end of the message about an unknown option."""
    for name in config.sub_configs:
        if hasattr(getattr(config, name, None), key):
            return f"; pass {name}={{{key!r}: ...}}"
    own_options = set(PretrainedOptions._fields) - {"open", "fields"}
    near = difflib.get_close_matches(key, [*vars(config), *OPEN_OPTIONS, *_IMPLEMENTATIONS, *own_options], n=1)
    if near:
        return f"; did you mean {near[0]!r}?"
    return f", which is no field of {type(config).__name__} either"
