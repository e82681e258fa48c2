"""Find a checkpoint's quantization configuration, in whichever file and form its writer left it."""

from gpuload.errors import file_error
from gpuload.layout.schemes import modelopt
from gpuload.layout.schemes.layer import AS_STORED, Config
from gpuload.readers.sidecars import Sidecars
from gpuload.readers.source import Origin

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
    """The configuration, if there is one. Its `quant_method` is always text, under its usual name."""
    config = _in_model_config(origin.sidecars) or _in_own_file(origin.sidecars)
    if not config:
        return None
    result = {**config, "quant_method": _method_name(config)}
    if "quantization_config" in origin.metadata:
        result[modelopt.MAY_BE_SWIZZLED] = True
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
    """Older writers keep it in a file of its own, which may not name the method."""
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
