"""Each quantization method's configuration and tensor names, read into one description of a layer."""

import re
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gpuload import lazy
from gpuload.errors import fault
from gpuload.formats import Scheme
from gpuload.lazy import LazyTensor
from gpuload.readers.header import QUANTIZATION_SIDECARS, peek, sidecar

Config = Mapping[str, Any]

AS_STORED = "names='stored' gives the raw tensors"


class UnsupportedError(Exception):
    """The caller adds the file, the tensor and the way out."""


class Recipe(NamedTuple):
    weight: str
    name: str
    scheme: Scheme
    shape: tuple[int, int]
    parts: dict[str, LazyTensor]  # by role
    batched: bool = False  # the parts have a leading dimension of experts
    transposed: bool = False


class Layer:
    """A tensor that may be a layer's codes, and its siblings. Taking one removes it from the checkpoint."""

    def __init__(self, name: str, tensors: dict[str, LazyTensor]) -> None:
        self.name, dot, self.last = name.rpartition(".")
        self.prefix, self.tensors, self.codes = self.name + dot, tensors, tensors[name]

    def has(self, last: str) -> bool:
        return self.prefix + last in self.tensors

    def take(self, **roles: str | None) -> dict[str, LazyTensor]:
        names = {role: self.prefix + last for role, last in {"codes": self.last, **roles}.items() if last}
        if missing := [name for name in names.values() if name not in self.tensors]:
            raise UnsupportedError(f"its part '{missing[0]}' is missing, perhaps with the shard that holds it")
        return {role: self.tensors.pop(name) for role, name in names.items()}

    def recipe(self, name: str, scheme: Scheme, shape: tuple[int, ...], parts: dict[str, LazyTensor]) -> Recipe:
        if len(shape) != 2 or len(self.codes.shape) != 2:
            raise UnsupportedError(f"its shape {list(self.codes.shape)} is not a matrix's")
        return Recipe(f"{self.prefix}weight", name, scheme, (shape[0], shape[1]), parts)


def quantization_config(folder: Path, config: Config) -> Config | None:
    text = config.get("text_config")
    found = config.get("quantization_config") or config.get("compression_config")
    found = found or (text.get("quantization_config") if isinstance(text, dict) else None)
    if found and not isinstance(found, dict):
        raise fault(folder / "config.json", f"quantization_config is not an object; {AS_STORED}")
    gptq, awq, modelopt = QUANTIZATION_SIDECARS
    if found:
        if found.get("quant_method") == "gptq":  # the GPTQ libraries write v2 to their own file, and read it first
            return {**found, **(sidecar(folder, gptq) or {})}
        return dict(found)
    if old := sidecar(folder, gptq) or sidecar(folder, awq):
        is_awq = "w_bit" in old or "zero_point" in old
        renamed = {{"w_bit": "bits", "q_group_size": "group_size"}.get(key, key): value for key, value in old.items()}
        return {"quant_method": "awq" if is_awq else "gptq", **renamed}
    if exported := sidecar(folder, modelopt):
        settings = exported.get("quantization")
        return {"quant_method": "modelopt", **(settings if isinstance(settings, dict) else {})}
    return None


def _setting(config: Config, key: str, *allowed: Any, default: Any = None) -> Any:
    value = default if config.get(key) is None else config[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in allowed:
        raise UnsupportedError(f"{key}={value!r} is not supported, only {' or '.join(map(repr, allowed))}")
    return allowed[allowed.index(value)]


def _size(value: Any, what: str) -> int:
    """A group's or a block's size, where 0 stands for the whole dimension."""
    if type(value) is not int or value == 0 or not -1 <= value < 1 << 31:
        raise UnsupportedError(f"{what}={value!r} is neither a positive whole number nor -1")
    return max(value, 0)


def _block(config: Config, key: str) -> tuple[int, int]:
    value = config.get(key)
    if type(value) is not list or len(value) != 2:
        raise UnsupportedError(f"{key}={value!r} is not a pair of sizes")
    return _size(value[0], key), _size(value[1], key)


def _matches(pattern: str, name: str) -> bool:
    try:
        return bool(re.match(pattern, name))
    except re.error as error:
        raise UnsupportedError(f"the configured pattern {pattern!r} is not valid: {error}") from None


def _awq(config: Config, layer: Layer) -> Recipe | None:
    if layer.last != "qweight":
        return None
    _setting(config, "version", "gemm", default=config.get("format") or "gemm")
    _setting(config, "checkpoint_format", "gemm", default="gemm")
    if str(config.get("backend")).lower() in ("llm-awq", "llm_awq"):
        raise UnsupportedError("the llm-awq layout is not supported")
    _setting(config, "bits", 4, default=4)
    _setting(config, "zero_point", True, default=True)
    scheme = Scheme("uint", 4, "awq", (1, _size(config.get("group_size", 128), "group_size")), ())
    shape = (8 * layer.codes.shape[1], layer.codes.shape[0])
    if shape[1] % (scheme.block[1] or 1):
        raise UnsupportedError(f"its {shape[1]} inputs are not whole groups of the configured {scheme.block[1]}")
    return layer.recipe("AWQ4", scheme, shape, layer.take(scales="scales", zeros="qzeros"))


def _gptq(config: Config, layer: Layer) -> Recipe | None:
    if layer.last != "qweight":
        return None
    for pattern, overrides in (config.get("dynamic") or {}).items():
        if _matches(pattern.removeprefix("+:").removeprefix("-:"), layer.name):
            config = {**config, **overrides}
            break
    version = _setting(config, "checkpoint_format", "gptq", "gptq_v2", default=config.get("format") or "gptq")
    _setting(config, "format", version, default=version)
    _setting(config, "is_marlin_format", False, default=False)
    _setting(config, "pack_dtype", "int32", default="int32")
    _setting(config, "rotation", None)
    bits, group = _setting(config, "bits", 2, 3, 4, 8), _size(config.get("group_size", -1), "group_size")
    needs_index = layer.has("g_idx") or (config.get("desc_act") and group)
    parts = layer.take(scales="scales", zeros="qzeros", groups="g_idx" if needs_index else None)
    columns = parts["groups"].shape[0] if needs_index else layer.codes.shape[0] * 32 // bits
    keeps_zero = version == "gptq_v2" or "gptqmodel" in str(config.get("meta"))
    check = "mislabelled" if config.get("sym", True) else "" if keeps_zero else "wrapped"
    scheme = Scheme("uint", bits, "gptq", (1, group), (), zeros_minus_one=version == "gptq", zeros_check=check)
    return layer.recipe(f"GPTQ{bits}", scheme, (layer.codes.shape[1], columns), parts)


def _fp4(layer: Layer, name: str, group: int, global_scale: str | None = None, divides: bool = False) -> Recipe:
    scheme = Scheme("e2m1", 4, "rows", (1, group), (), global_divides=divides)
    parts = layer.take(scales="weight_scale", global_scale=global_scale)
    _setting(
        {"scale dtype": str(parts["scales"].format)},
        "scale dtype",
        *(("f8_e4m3",) if global_scale else ("u8", "f8_e8m0")),
    )
    return layer.recipe(name, scheme, (layer.codes.shape[0], 2 * layer.codes.shape[1]), parts)


def _config_group(config: Config, layer: Layer) -> Config:
    """An exact name beats a pattern, and a pattern a class name, which the tensors cannot confirm."""
    ranked = []
    for group in config["config_groups"].values():
        for target in group["targets"] if group.get("weights") else ():
            if target == layer.name or (target.startswith("re:") and _matches(target[3:], layer.name)):
                ranked.append((target != layer.name, group))
            elif target.isidentifier() and target[0].isupper():
                ranked.append((2 + (("Embedding" in target) != ("embed" in layer.name)), group))
    if not ranked:
        raise UnsupportedError("no group of config_groups targets its layer")
    best: Config = min(ranked, key=lambda entry: entry[0])[1]
    return best


def _scale_block(weights: Config) -> tuple[int, int]:
    group = weights.get("group_size")
    implied = "tensor" if group is None else "channel" if group == -1 else "group"
    strategy = _setting(weights, "strategy", "tensor", "channel", "group", "block", default=implied)
    if strategy == "block":
        return _block(weights, "block_structure")
    return int(strategy != "tensor"), _size(group, "group_size") if strategy == "group" else 0


def _compressed_tensors(config: Config, layer: Layer) -> Recipe | None:
    if config.get("transform_config"):
        raise UnsupportedError("rotations (transform_config) are not supported")
    _setting(config.get("sparsity_config") or {}, "format", "dense", default="dense")
    if layer.last != "weight_packed" and not (layer.last == "weight" and layer.has("weight_scale")):
        return None
    group = _config_group(config, layer)
    weights = group["weights"]
    packed = ("pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized")
    formats = packed if layer.last == "weight_packed" else ("int-quantized", "float-quantized", "naive-quantized")
    format = _setting(group, "format", *formats, default=config.get("format"))
    if format == "mxfp4-pack-quantized":
        return _fp4(layer, "MXFP4", _setting(weights, "group_size", 32))
    if format == "nvfp4-pack-quantized":
        return _fp4(layer, "NVFP4", _setting(weights, "group_size", 16), "weight_global_scale", divides=True)

    block = _scale_block(weights)
    is_packed = format == "pack-quantized"
    is_int = _setting(weights, "type", *(("int",) if is_packed else ("int", "float")), default="int") == "int"
    bits = _setting(weights, "num_bits", *((4, 8) if is_int else (8,)), default=8)
    symmetric = _setting(weights, "symmetric", *((True, False) if is_int else (True,)), default=True)
    has_zeros = not symmetric or (is_int and layer.has("weight_zero_point"))
    indexed = layer.has("weight_g_idx") or weights.get("actorder") in ("group", True)
    parts = layer.take(
        scales="weight_scale",
        zeros="weight_zero_point" if has_zeros else None,
        groups="weight_g_idx" if indexed else None,
        shape="weight_shape" if is_packed else None,
    )
    if indexed and peek(lazy.narrow(parts["groups"], 0, 0, 1)) == struct.pack("<i", -1):  # never filled in
        del parts["groups"]
    shape = _stored_shape(parts.pop("shape")) if is_packed else layer.codes.shape
    code = "uint" if is_packed else "int8" if is_int else "e4m3"
    scheme = Scheme(code, bits if is_packed else 8, "rows", block, ())
    return layer.recipe(f"INT{scheme.bits}" if is_int else "FP8", scheme, shape, parts)


def _stored_shape(tensor: LazyTensor) -> tuple[int, ...]:
    if tensor.shape != (2,) or tensor.format not in ("I64", "I32"):
        raise UnsupportedError("its weight_shape is not two integers")
    return struct.unpack("<2q" if tensor.format == "I64" else "<2i", peek(tensor))


def _fp8(config: Config, layer: Layer) -> Recipe | None:
    names = (f"{layer.last}_scale_inv", f"{layer.last}_scale", *(("scale", "qscale_weight") * (layer.last == "weight")))
    scales = next(filter(layer.has, names), None)
    if scales is None or layer.codes.format in ("F32", "F16", "BF16"):
        return None
    shape, parts = layer.codes.shape, layer.take(scales=scales)
    batched = len(shape) == 3
    per_row = parts["scales"].shape[batched:][:1] not in ((), (1,))
    block = _block(config, "weight_block_size") if config.get("weight_block_size") else (int(per_row), 0)
    if len(shape) not in (2, 3):
        raise UnsupportedError(f"its shape {list(shape)} is not a matrix's")
    scheme = Scheme("e4m3", 8, "rows", block, ())
    return Recipe(layer.prefix + layer.last, "FP8", scheme, (shape[-2], shape[-1]), parts, batched)


def _mxfp4(config: Config, layer: Layer) -> Recipe | None:
    if not layer.last.endswith("_blocks"):
        return None
    stem, shape = layer.last.removesuffix("_blocks"), layer.codes.shape
    scheme, parts = Scheme("e2m1", 4, "rows", (1, 32), ()), layer.take(scales=f"{stem}_scales")
    if len(shape) != 4:
        raise UnsupportedError(f"its shape {list(shape)} is not [experts, rows, blocks, 16]")
    return Recipe(layer.prefix + stem, "MXFP4", scheme, (shape[1], 32 * shape[2]), parts, batched=True, transposed=True)


def _modelopt(config: Config, layer: Layer) -> Recipe | None:
    if _setting(config, "quant_algo", "nvfp4", "fp8") == "fp8":
        return _fp8({}, layer)
    if layer.last != "weight" or not layer.has("weight_scale"):
        return None
    return _fp4(layer, "NVFP4", _setting(config, "group_size", 16, default=16), "weight_scale_2")


METHODS: dict[str, Callable[[Config, Layer], Recipe | None]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
}
