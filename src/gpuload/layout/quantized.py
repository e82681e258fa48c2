"""Join the codes, scales and zero points of a quantized safetensors layer into one weight."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gpuload import lazy
from gpuload.errors import CheckpointError, fault
from gpuload.formats import WIDE_FLOATS
from gpuload.layout.schemes import METHODS, parts, quantization_config
from gpuload.layout.schemes.layer import AS_STORED, Config, Layer, Method, UnsupportedError
from gpuload.lazy import LazyTensor, Stored
from gpuload.readers.source import Origin

Tensors = dict[str, LazyTensor]

# Last segments that mark a part of a quantized weight, in any library's scheme.
_PART_NAMES = {
    *("qweight", "qzeros", "g_idx", "scale_weight", "qscale_weight", "absmax", "SCB", "W_q"),
    *(f"weight_{end}" for end in ("packed", "shape", "zero_point", "g_idx")),
    *(f"weight_{end}" for end in ("scale", "scale_inv", "scale_2", "global_scale")),
    *(f"{stem}_proj_{end}" for stem in ("gate_up", "down") for end in ("blocks", "scales", "scale_inv")),
}
_ACTIVATION_PARTS = ("input_scale", "input_zero_point", "input_global_scale", "k_scale", "v_scale", "q_scale")


def is_activation_part(name: str) -> bool:
    """These quantize a layer's inputs, and play no part in its weight."""
    return name.rpartition(".")[2] in _ACTIVATION_PARTS


def is_scaled(tensor: LazyTensor) -> bool:
    return any(format.kind == "scaled" for format in tensor.stored_as.ingredients)


def _is_narrow(tensor: LazyTensor | None) -> bool:
    return tensor is not None and tensor.format not in WIDE_FLOATS


def _is_part(tensors: Tensors, name: str) -> bool:
    layer, dot, last = name.rpartition(".")
    if last not in _PART_NAMES and last not in ("scale", "scales"):
        return False
    weight = tensors.get(layer if last == "absmax" else f"{layer}{dot}weight")
    return _is_narrow(weight) or (weight is None and last in _PART_NAMES)


def uncast(tensors: Tensors) -> Tensors:
    """The stored tensors, with the parts of quantized weights marked so that `dtype=` passes them by."""
    layers = {name.rpartition(".")[0] for name in tensors if _is_part(tensors, name)}
    result = dict(tensors)
    for name, tensor in tensors.items() if layers else ():
        if name.rpartition(".")[0] in layers and not name.endswith("bias"):
            stored = tensor.pieces[0].stored[0]
            result[name] = lazy.whole(stored._replace(format=stored.format._replace(castable=False)))
    return result


class Quantization(NamedTuple):
    config: Config
    method: Method


# A method takes its configuration on trust, so Python's own errors in it mean that the file is malformed.
_METHOD_ERRORS = (UnsupportedError, TypeError, AttributeError, KeyError, IndexError)


def _in_words(error: Exception, file: object, tensor: str | None = None) -> CheckpointError:
    cause = str(error)
    if not isinstance(error, UnsupportedError):
        cause = f"its shape or its quantization configuration is malformed ({error!r})"
    return fault(file, f"{cause}; {AS_STORED}", tensor)


def configured(origin: Origin) -> Quantization | None:
    config = quantization_config(origin.sidecars)
    if not config:
        return None
    method = METHODS.get(str(config.get("quant_method")).lower())
    if method is None:
        name = config.get("quant_method", "of this configuration")
        raise fault(origin.blob, f"the quantization method {name} is not supported; {AS_STORED}")
    try:
        return Quantization(config, method(config))
    except _METHOD_ERRORS as error:
        raise _in_words(error, origin.blob) from None


def variation(quantization: Quantization | None) -> Callable[[Stored], object] | None:
    """The method's own, with its errors put in words."""
    own = quantization.method.variation if quantization else None
    if own is None:
        return None

    def blamed(stored: Stored) -> object:
        try:
            return own(stored)
        except _METHOD_ERRORS as error:
            raise _in_words(error, stored.blob, stored.name) from None

    return blamed


def grouped(tensors: Tensors, quantization: Quantization | None) -> Tensors:
    """Whether a layer is quantized follows from its tensors; how, from the configuration."""
    if quantization is None:
        _refuse_leftovers(tensors, {}, None)
        return tensors
    rest = dict(tensors)
    weights = {}
    for name, tensor in tensors.items():
        if name not in rest:
            continue
        try:
            if recipe := quantization.method.recipe(Layer(name, rest)):
                weights[recipe.weight] = parts.weight(recipe)
        except _METHOD_ERRORS as error:
            raise _in_words(error, tensor.pieces[0].stored[0].blob, name) from None
    _refuse_leftovers(rest, weights, quantization.config)
    return rest | weights


def _refuse_leftovers(rest: Tensors, weights: Tensors, config: Mapping[str, Any] | None) -> None:
    """Codes without their scales would load as plausible garbage."""
    plain_fp8 = config and config["quant_method"] == "fp8" and not config.get("weight_block_size") and not weights
    for name, tensor in rest.items():
        if not config and name.endswith(".weight"):  # nearly all of an ordinary checkpoint
            continue
        if name in weights:
            raise lazy.blame(tensor, f"it is stored both dense and quantized; {AS_STORED}")
        last = name.rpartition(".")[2]
        is_codes = tensor.format.startswith("F8") or (last == "weight" and _is_narrow(tensor))
        is_orphan = last in _PART_NAMES or (last == "scales" and str((config or {}).get("quant_method")) == "gptq")
        if config and (is_orphan or (is_codes and len(tensor.shape) > 1 and not plain_fp8)):
            raise lazy.blame(tensor, f"the other parts of its quantized weight are missing or unknown; {AS_STORED}")
        if _is_part(rest, name):
            cause = "it is part of a quantized weight that no quantization_config beside the file describes"
            raise lazy.blame(tensor, f"{cause}; restore config.json, or note that {AS_STORED}")
