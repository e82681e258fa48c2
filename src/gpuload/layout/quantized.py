"""Join the codes, scales and zero points of a quantized safetensors layer into one weight.

A tensor beside a quantized weight is used, known to be harmless, or refused by name.
"""

from collections.abc import Callable
from typing import NamedTuple

from gpuload import lazy
from gpuload.errors import CheckpointError, fault
from gpuload.formats import DENSE
from gpuload.layout.schemes import METHODS, PACKING_METHODS, bitsandbytes, comfy, modelopt, parts, quantization_config
from gpuload.layout.schemes.companions import (
    PART_NAMES,
    foreign_format,
    is_activation_part,
    is_narrow,
    is_part,
    layer_of,
)
from gpuload.layout.schemes.layer import AS_STORED, Config, Layer, Method, UnsupportedError, ancestors
from gpuload.lazy import LazyTensor, Stored
from gpuload.readers.source import Origin

__all__ = ["configured", "grouped", "is_activation_part", "is_scaled", "uncast", "variation"]

Tensors = dict[str, LazyTensor]

# In a checkpoint with no configuration, only these can begin a quantized weight, unless its metadata lists some.
_DESCRIPTIONS = (comfy.MARKER, comfy.DESCRIPTION, *bitsandbytes.STATES.values())
_ACTIVATION_DIVISORS = (".act.scales", ".gelu_impl.scales")
_UNCAST = {name: format._replace(castable=False) for name, format in DENSE.items()}


def is_scaled(tensor: LazyTensor) -> bool:
    return any(format.kind == "scaled" for format in tensor.stored_as.ingredients)


def uncast(tensors: Tensors) -> Tensors:
    """The stored tensors, with the parts of quantized weights marked so that `dtype=` passes them by."""
    layers = {layer_of(name) for name in tensors if is_part(tensors, name)}
    if not layers:
        return tensors
    result = dict(tensors)
    for name, tensor in tensors.items():
        is_of_a_layer = layer_of(name) in layers and not name.endswith("bias")
        if tensor.stored_as.kind == "dense" and (is_of_a_layer or _is_raw_apart(name, tensor)):
            format = _UNCAST[tensor.format]
            pieces = tuple([piece._replace(format=format) for piece in tensor.pieces])
            result[name] = LazyTensor(tensor.shape, format, pieces)
    return result


def _is_raw_apart(name: str, tensor: LazyTensor) -> bool:
    """A part whose layer does not give it away. FP8 codes may have their scales in a file that was not opened."""
    return tensor.format.startswith("F8") or name.endswith(_ACTIVATION_DIVISORS) or is_activation_part(name)


class Quantization(NamedTuple):
    config: Config | None  # without one, the method finds the weights that describe themselves
    method: Method


# A method takes its configuration on trust, so Python's own errors in it mean that the file is malformed.
_METHOD_ERRORS = (UnsupportedError, TypeError, AttributeError, LookupError, ArithmeticError, ValueError, RecursionError)


def _in_words(error: Exception, file: object, tensor: str | None = None) -> CheckpointError:
    if isinstance(error, CheckpointError):
        return error
    cause = str(error)
    if not isinstance(error, UnsupportedError):
        cause = f"its shape or its quantization configuration is malformed ({type(error).__name__}: {cause[:200]})"
    return fault(file, f"{cause}; {AS_STORED}", tensor)


def configured(origin: Origin) -> Quantization | None:
    """None if the checkpoint has neither a configuration nor metadata that lists quantized layers."""
    config = quantization_config(origin.sidecars)
    if config and "quantization_config" in origin.metadata:
        config = {**config, modelopt.REWORKED: True}
    try:
        if config:
            return Quantization(config, _method(config))
        if comfy.METADATA_KEY in origin.metadata:
            return Quantization(None, _undeclared(comfy.method(origin.metadata)))
    except _METHOD_ERRORS as error:
        raise _in_words(error, origin.blob) from None
    return None


def _method(config: Config) -> Method:
    name = config["quant_method"]
    if name in METHODS:
        return METHODS[name](config)
    unsupported = UnsupportedError(f"the quantization method {name[:100]} is not supported")
    if name not in PACKING_METHODS:
        raise unsupported

    def refuse_codes(layer: Layer) -> None:
        is_buffer = layer.codes.format in ("I64", "BOOL")
        if is_narrow(layer.codes) and not is_buffer:
            raise UnsupportedError(foreign_format(layer.tensors, f"{layer.prefix}scales") or unsupported)

    return Method(refuse_codes)


def _undeclared(comfy_method: Method) -> Method:
    return comfy_method._replace(recipe=lambda layer: bitsandbytes.recipe(layer) or comfy_method.recipe(layer))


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
    """Whether a layer is quantized follows from its tensors; how, from those and the configuration."""
    if quantization is None and any(name.endswith(_DESCRIPTIONS) for name in tensors):
        quantization = Quantization(None, _undeclared(comfy.method({})))
    if quantization is None:
        _refuse_undescribed(tensors)
        return tensors

    rest = dict(tensors)
    weights = {}
    for name, tensor in tensors.items():
        if name not in rest:
            continue
        try:
            found = quantization.method.recipe(Layer(name, rest))
            if isinstance(found, LazyTensor):
                weights[name] = found
            elif found:
                weights[found.weight] = parts.weight(found)
        except _METHOD_ERRORS as error:
            raise _in_words(error, tensor.pieces[0].stored[0].blob, name) from None

    if quantization.config:
        _refuse_orphans(rest, weights, quantization.config)
    elif weights:
        rest = {name: tensor for name, tensor in rest.items() if name.rpartition(".")[2] != comfy.MARKER}
    _refuse_undescribed(rest)
    _refuse_strangers(rest, weights)
    return rest | weights


def _refuse_undescribed(tensors: Tensors) -> None:
    """Codes without their scales would load as plausible garbage."""
    for name, tensor in tensors.items():
        if name.endswith(".weight") or not is_part(tensors, name):  # the first is nearly all of most checkpoints
            continue
        if cause := foreign_format(tensors, name):
            raise lazy.blame(tensor, f"{cause}; {AS_STORED}")
        cause = "it is part of a quantized weight that no quantization_config beside the file describes"
        raise lazy.blame(tensor, f"{cause}; restore config.json, or note that {AS_STORED}")


def _refuse_orphans(rest: Tensors, weights: Tensors, config: Config) -> None:
    """The parts that the configured method left behind."""
    for name, tensor in rest.items():
        if cause := foreign_format(rest, name):
            raise lazy.blame(tensor, f"{cause}; {AS_STORED}")

    method = config["quant_method"]
    plain_fp8 = method == "fp8" and not config.get("weight_block_size") and not weights
    for name, tensor in rest.items():
        last = name.rpartition(".")[2]
        is_codes = tensor.format.startswith("F8") or (last == "weight" and is_narrow(tensor))
        is_orphan = last in PART_NAMES or (last == "scales" and method in ("awq", "gptq", "auto-round"))
        if is_orphan or (is_codes and len(tensor.shape) > 1 and not plain_fp8):
            cause = f"the other parts of its quantized weight are missing, or are not those of the method {method}"
            raise lazy.blame(tensor, f"{cause}; {AS_STORED}")


def _refuse_strangers(rest: Tensors, weights: Tensors) -> None:
    """Whatever else a quantized layer holds may change its result, as a low-rank correction does."""
    # A layer holds all that lies below its name. Stacked experts share theirs, so each has what begins as it does.
    layers = {name.removesuffix(".weight"): name for name in weights}
    for name, tensor in rest.items() if weights else ():
        if name in weights:
            raise lazy.blame(tensor, f"it is stored both dense and quantized; {AS_STORED}")
        stem, is_of_experts, _ = name.rpartition("_proj_")
        owners = [f"{stem}_proj", *ancestors(name)] if is_of_experts else ancestors(name)
        owner = next((layers[layer] for layer in owners if layer in layers), None)
        if owner and not name.endswith("bias") and not is_activation_part(name):
            cause = f"gpuload does not know how it changes the quantized weight '{owner}'"
            raise lazy.blame(tensor, f"{cause}; {AS_STORED}")
