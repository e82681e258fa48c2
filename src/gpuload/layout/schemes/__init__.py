"""Quantization methods. Each reads its configuration and a layer's tensor names into a `Recipe`."""

from collections.abc import Callable

from gpuload.errors import fault
from gpuload.layout.schemes import auto_round, awq, bitsandbytes, compressed_tensors, fp8, gptq, modelopt, mxfp4
from gpuload.layout.schemes.layer import AS_STORED, Config, Method
from gpuload.readers.sidecars import QUANTIZATION_SIDECARS, Sidecars

METHODS: dict[str, Callable[[Config], Method]] = {
    "awq": awq.method,
    "gptq": gptq.method,
    "auto-round": auto_round.method,
    "compressed-tensors": compressed_tensors.method,
    "fp8": fp8.method,
    "fbgemm_fp8": fp8.fbgemm_method,
    "mxfp8": fp8.mxfp8_method,
    "mxfp4": mxfp4.method,
    "modelopt": modelopt.method,
    "bitsandbytes": bitsandbytes.method,
}
# These are not read. But each packs its weights, so where all are plain floats its configuration is merely stale.
PACKING_METHODS = ("aqlm", "eetq", "exl2", "exl3", "hqq", "marlin", "mlx", "quanto", "spqr", "torchao", "vptq")

_OTHER_NAMES = {
    "auto_round": "auto-round",
    "intel/auto-round": "auto-round",
    "modelopt_fp4": "modelopt",
    "modelopt_fp8": "modelopt",
    "modelopt_mixed": "modelopt",
}
# For a configuration with no `quant_method`: a key that only one method has.
_TELLTALE_KEYS = {"quant_algo": "modelopt", "load_in_4bit": "bitsandbytes", "load_in_8bit": "bitsandbytes"}
_OLD_AWQ_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


def quantization_config(sidecars: Sidecars) -> Config | None:
    """Its `quant_method` is always text, under its usual name."""
    config = _as_written(sidecars)
    if not config:
        return None
    name = str(config.get("quant_method") or "").lower()
    if not name:
        name = next((method for key, method in _TELLTALE_KEYS.items() if key in config), "of this configuration")
    return {**config, "quant_method": _OTHER_NAMES.get(name, name)}


def _as_written(sidecars: Sidecars) -> Config | None:
    gptq_file, awq_file, modelopt_file = QUANTIZATION_SIDECARS
    settings = sidecars.settings()
    if found := settings.get("quantization_config"):
        if not isinstance(found, dict):
            raise fault(sidecars.store.location("config.json"), f"quantization_config is not an object; {AS_STORED}")
        if found.get("quant_method") == "gptq":  # the GPTQ libraries write v2 to their own file, and read it first
            return {**found, **(sidecars.get(gptq_file) or {})}
        if found.get("quant_method"):
            return found
        if settings.get("quantization") == found:  # MLX writes it under both keys
            return {"quant_method": "mlx"}
        return {**_of_modelopt(sidecars.get(modelopt_file)), **_of_modelopt(found), **found}
    if old := sidecars.get(gptq_file) or sidecars.get(awq_file):
        is_awq = "w_bit" in old or "zero_point" in old
        renamed = {_OLD_AWQ_KEYS.get(key, key): value for key, value in old.items()}
        return {"quant_method": "awq" if is_awq else "gptq", **renamed}
    if exported := sidecars.get(modelopt_file):
        return {"quant_method": "modelopt", **exported, **_of_modelopt(exported)}
    return None


def _of_modelopt(exported: Config | None) -> Config:
    """ModelOpt's own form has its settings one level down."""
    settings = (exported or {}).get("quantization")
    return settings if isinstance(settings, dict) else {}
