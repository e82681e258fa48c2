"""Quantization methods. Each reads its configuration and a layer's tensor names into a `Recipe`."""

from collections.abc import Callable

from gpuload.errors import fault
from gpuload.layout.schemes import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from gpuload.layout.schemes.layer import AS_STORED, Config, Method
from gpuload.readers.sidecars import QUANTIZATION_SIDECARS, Sidecars

METHODS: dict[str, Callable[[Config], Method]] = {
    "awq": awq.method,
    "gptq": gptq.method,
    "compressed-tensors": compressed_tensors.method,
    "fp8": fp8.method,
    "mxfp4": mxfp4.method,
    "modelopt": modelopt.method,
}
_OLD_AWQ_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


def quantization_config(sidecars: Sidecars) -> Config | None:
    gptq_file, awq_file, modelopt_file = QUANTIZATION_SIDECARS
    if found := sidecars.settings().get("quantization_config"):
        if not isinstance(found, dict):
            raise fault(sidecars.store.location("config.json"), f"quantization_config is not an object; {AS_STORED}")
        if found.get("quant_method") == "gptq":  # the GPTQ libraries write v2 to their own file, and read it first
            return {**found, **(sidecars.get(gptq_file) or {})}
        return found
    if old := sidecars.get(gptq_file) or sidecars.get(awq_file):
        is_awq = "w_bit" in old or "zero_point" in old
        renamed = {_OLD_AWQ_KEYS.get(key, key): value for key, value in old.items()}
        return {"quant_method": "awq" if is_awq else "gptq", **renamed}
    if exported := sidecars.get(modelopt_file):
        settings = exported.get("quantization")
        return {"quant_method": "modelopt", **(settings if isinstance(settings, dict) else {})}
    return None
