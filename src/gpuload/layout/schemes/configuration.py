"""Find a checkpoint's quantization configuration, wherever its writer left it, and read and check its values."""

import functools
import re
import reprlib
from collections.abc import Collection
from typing import Any

from gpuload.errors import file_error
from gpuload.layout.schemes.layer import AS_STORED, Config, UnsupportedError
from gpuload.readers.sidecars import Sidecars
from gpuload.readers.source import Origin

# A key that is added to the configuration where a file's metadata shows that it was prepared for ComfyUI. That step may
# have rearranged NVFP4's scales into tiles, and leaves no trace of whether it did.
MAY_BE_SWIZZLED = "may_be_swizzled"

_GPTQ_FILE = "quantize_config.json"
_AWQ_FILE = "quant_config.json"
_MODELOPT_FILE = "hf_quant_config.json"

_METHOD_ALIASES = {
    "auto_round": "auto-round",
    "intel/auto-round": "auto-round",
    "modelopt_fp4": "modelopt",
    "modelopt_fp8": "modelopt",
    "modelopt_mixed": "modelopt",
}
# For a configuration with no `quant_method`: a key that only one method has.
_METHODS_BY_KEY = {"quant_algo": "modelopt", "load_in_4bit": "bitsandbytes", "load_in_8bit": "bitsandbytes"}
_OLD_AWQ_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


def quantization_config(origin: Origin) -> Config | None:
    """Return the configuration, if there is one. Its `quant_method` is always text, under the method's usual name."""
    config = _in_model_config(origin.sidecars) or _in_own_file(origin.sidecars)
    if not config:
        return None
    result = {**config, "quant_method": _method_name(config)}
    if "quantization_config" in origin.metadata:
        result[MAY_BE_SWIZZLED] = True
    return result


def _method_name(config: Config) -> str:
    name = str(config.get("quant_method") or "").lower()
    if name:
        return _METHOD_ALIASES.get(name, name)
    for key, method in _METHODS_BY_KEY.items():
        if key in config:
            return method
    return "of this configuration"  # as in "the quantization method ... is not supported"


def _in_model_config(sidecars: Sidecars) -> Config | None:
    """The `quantization_config` of config.json."""
    settings = sidecars.settings()
    config = settings.get("quantization_config")
    if not config:
        return None
    if not isinstance(config, dict):
        raise file_error(sidecars.store.location("config.json"), f"quantization_config is not an object; {AS_STORED}")

    if config.get("quant_method") == "gptq":  # the GPTQ libraries write v2 to their own file, and read it first
        return {**config, **(sidecars.get(_GPTQ_FILE) or {})}
    if config.get("quant_method"):
        return config
    if settings.get("quantization") == config:  # MLX writes it under both keys
        return {"quant_method": "mlx"}
    exported = sidecars.get(_MODELOPT_FILE) or {}
    return {**_modelopt_settings(exported), **_modelopt_settings(config), **config}


def _in_own_file(sidecars: Sidecars) -> Config | None:
    """Find the configuration in a file of its own, where older writers keep it. That file may not name the method."""
    config = sidecars.get(_GPTQ_FILE) or sidecars.get(_AWQ_FILE)
    if config:
        is_awq = "w_bit" in config or "zero_point" in config
        renamed = {_OLD_AWQ_KEYS.get(key, key): value for key, value in config.items()}
        method = config.get("method") or ("awq" if is_awq else "gptq")  # "method" is GPTQModel's newer key
        return {"quant_method": method, **renamed}
    exported = sidecars.get(_MODELOPT_FILE)
    if exported:
        return {"quant_method": "modelopt", **exported, **_modelopt_settings(exported)}
    return None


def _modelopt_settings(exported: Config) -> Config:
    """ModelOpt's own form has its settings one level down."""
    settings = exported.get("quantization")
    return settings if isinstance(settings, dict) else {}


# Reading its values


# Values of `Scheme.block`.
BY_TENSOR = (0, 0)
BY_ROW = (1, 0)
BY_COLUMN = (0, 1)

_LARGEST_GROUP = 2**31 - 1  # the kernels count in int32
_NAMES_A_ROTATION = re.compile(r"rotat|hadamard|quarot|spinquant|convrot|transform(?!er)", re.IGNORECASE)
_OFF = ("none", "false", "identity")


def setting(config: Config, key: str, *allowed: Any, default: Any = None) -> Any:
    """Return the value of `key`, or `default` if it is absent or null. It must be one of `allowed`, in any case."""
    value = config.get(key)
    if value is None:
        value = default
    if isinstance(value, str):
        value = value.lower()
    if value not in allowed:
        raise UnsupportedError(f"{key}={reprlib.repr(value)} is not supported, only {' or '.join(map(repr, allowed))}")
    return allowed[allowed.index(value)]  # so that 4.0 gives 4


def group_size(value: Any, key: str = "group_size") -> int:
    """Check the size of a group or of a block's side. A whole dimension is -1 in a configuration, and 0 here."""
    if type(value) is not int or not (value == -1 or 1 <= value <= _LARGEST_GROUP):
        raise UnsupportedError(f"{key}={reprlib.repr(value)} is neither a positive whole number nor -1")
    return 0 if value == -1 else value


def block_size(config: Config, key: str) -> tuple[int, int]:
    """Read the rows and columns that share a scale, from a list of two sizes."""
    value = config.get(key)
    if type(value) is not list or len(value) != 2:
        raise UnsupportedError(f"{key}={reprlib.repr(value)} is not a pair of sizes")
    rows, columns = value
    return group_size(rows, key), group_size(columns, key)


def by_row_or_tensor(scales_shape: tuple[int, ...]) -> tuple[int, int]:
    """Infer `Scheme.block` from the scales' shape, for a weight with one scale for each row or one in all."""
    if scales_shape and scales_shape[0] != 1:
        return BY_ROW
    return BY_TENSOR


@functools.lru_cache(maxsize=1024)
def _names_a_rotation(key: str) -> bool:
    """Whether a key is about rotations. A key with dots, such as BERT's `cls.predictions.transform`, names a layer."""
    return key.isidentifier() and _NAMES_A_ROTATION.search(key) is not None


def refuse_rotations(config: Config, known: Collection[str] = ()) -> None:
    """Refuse any key, at any depth, that turns on a rotation. The method itself reads the `known` keys.

    Rotated weights are right only beside rotated activations, and gpuload rotates none. Producers keep inventing keys
    for that, so this goes by the words in a key.
    """
    pending: list[Any] = [{key: value for key, value in config.items() if key not in known}]
    while pending:
        container = pending.pop()
        entries = container.items() if isinstance(container, dict) else (("", value) for value in container)
        for key, value in entries:
            if value and _names_a_rotation(key) and not (isinstance(value, str) and value.lower() in _OFF):
                raise UnsupportedError(f"rotations and other transforms ({key}) are not supported")
            if isinstance(value, dict | list):
                pending.append(value)
