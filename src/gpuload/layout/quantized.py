"""Join the codes, scales and zero points of each quantized safetensors layer into one weight.

`configured` finds the checkpoint's method in `schemes/`, and `grouped` asks that method about each tensor.
`leftovers.py` then refuses whatever the method left that could change a weight.
"""

from collections.abc import Mapping
from typing import NamedTuple

from gpuload.errors import CheckpointError, file_error, listing, warn
from gpuload.formats import DENSE
from gpuload.layout import Tensors, leftovers
from gpuload.layout.schemes import DESCRIPTIONS, awq, comfy, method_of, parts, self_described_method, torchao
from gpuload.layout.schemes.companions import is_activation_part, is_part, layer_of
from gpuload.layout.schemes.configuration import quantization_config
from gpuload.layout.schemes.layer import AS_STORED, Config, Layer, Method, UnsupportedError, Variation
from gpuload.layout.schemes.stored import stored_of
from gpuload.lazy import Lazy, Stored
from gpuload.readers.source import Origin

__all__ = [
    "activation_parts",
    "configured",
    "grouped",
    "is_activation_part",
    "is_scaled",
    "uncast",
    "variation",
    "without_descriptions",
]

# In a checkpoint with no configuration, and no list in its metadata, only these show that weights are quantized.
_SIGNS = (comfy.MARKER, torchao.CODES_ENDING, *DESCRIPTIONS)
# A method takes its configuration on trust, so Python's own errors in it mean that the file is malformed.
_METHOD_ERRORS = (UnsupportedError, TypeError, AttributeError, LookupError, ArithmeticError, ValueError, RecursionError)
_MOST_QUOTED = 200  # characters of such an error
_UNCAST = {name: format._replace(castable=False) for name, format in DENSE.items()}


class Quantization(NamedTuple):
    """How a checkpoint says that it is quantized."""

    config: Config | None  # without one, the method finds the weights that describe themselves
    method: Method


def configured(origin: Origin) -> Quantization | None:
    """None if the checkpoint has neither a configuration nor metadata that lists quantized layers."""
    config = quantization_config(origin)
    try:
        if config:
            return Quantization(config, method_of(config))
        if comfy.METADATA_KEY in origin.metadata:
            return Quantization(None, self_described_method(origin.metadata))
    except _METHOD_ERRORS as error:
        raise _as_checkpoint_error(error, origin.blob) from None
    return None


def variation(quantization: Quantization | None) -> Variation | None:
    """The method's `variation`, raising only CheckpointError."""
    if quantization is None or quantization.method.variation is None:
        return None
    unchecked = quantization.method.variation

    def checked(stored: Stored) -> object:
        try:
            return unchecked(stored)
        except _METHOD_ERRORS as error:
            raise _as_checkpoint_error(error, stored.blob, stored.name) from None

    return checked


def grouped(tensors: Tensors, quantization: Quantization | None) -> Tensors:
    """The tensors, with one weight in place of the parts of each quantized layer.

    Whether a layer is quantized follows from its own tensors. How, follows from those and the configuration.
    """
    if quantization is None and any(name.endswith(_SIGNS) for name in tensors):
        quantization = Quantization(None, self_described_method({}))
    if quantization is None:
        leftovers.refuse_undescribed_parts(tensors)
        return tensors

    rest = dict(tensors)
    weights = _take_weights(rest, quantization.method)
    if weights and all(weight.stored_as.kind == "dense" for weight in weights.values()):  # saved uncompressed
        rest = {name: tensor for name, tensor in rest.items() if not is_activation_part(name)}
    if quantization.config:
        leftovers.refuse_unclaimed_parts(rest, weights, quantization.config)
    elif weights:
        rest = {name: tensor for name, tensor in rest.items() if name.rpartition(".")[2] != comfy.MARKER}
    leftovers.refuse_undescribed_parts(rest)
    leftovers.refuse_unknown_siblings(rest, weights)
    return rest | weights


def _take_weights(tensors: Tensors, method: Method) -> Tensors:
    """The weights that the method finds. Their parts are removed from `tensors`."""
    weights = {}
    for name, tensor in list(tensors.items()):
        if name not in tensors:  # an earlier weight took it
            continue
        try:
            found = method.recipe(Layer(name, tensors))
            if isinstance(found, Lazy):
                weights[name] = found
            elif found is not None:
                weights[found.weight_name] = parts.weight(found)
        except _METHOD_ERRORS as error:
            raise _as_checkpoint_error(error, stored_of(tensor).blob, name) from None
    return weights


def _as_checkpoint_error(error: Exception, file: object, tensor: str | None = None) -> CheckpointError:
    """A method's error, with the file, the tensor and the remedy added."""
    if isinstance(error, CheckpointError):
        return error
    cause = str(error)
    if not isinstance(error, UnsupportedError):
        detail = f"{type(error).__name__}: {cause[:_MOST_QUOTED]}"
        cause = f"its shape or its quantization configuration is malformed ({detail})"
    return file_error(file, f"{cause}; {AS_STORED}", tensor)


def is_scaled(tensor: Lazy) -> bool:
    """Whether any of the tensor is decoded from codes and scales."""
    return any(format.kind == "scaled" for format in tensor.stored_as.ingredients)


def activation_parts(tensors: Mapping[str, Lazy]) -> list[str]:
    """The scales of quantized activations and caches, for which a model has no place once its weights are decoded."""
    quantized_layers = {layer_of(name) for name, tensor in tensors.items() if is_scaled(tensor)}
    if not quantized_layers:
        return []
    names = [name for name in tensors if is_activation_part(name)]
    # Only its name says that such a tensor is a cache's scale, and not a parameter of a model's own code.
    doubtful = [name for name in names if layer_of(name) not in quantized_layers]
    if doubtful:
        cause = f"{listing(doubtful)} look like the scales of quantized activations, and are left out"
        remedy = "if the dense model needs them, gpuload.load(...).save('all.safetensors') keeps them"
        warn(f"{stored_of(tensors[doubtful[0]]).blob}: {cause}; {remedy}")
    return names


def without_descriptions(metadata: Mapping[str, str]) -> dict[str, str]:
    """A file's metadata, less what says how its weights are quantized."""
    described = {comfy.METADATA_KEY, "quantization_config", *torchao.metadata_keys(metadata)}
    return {key: value for key, value in metadata.items() if key not in described}


def uncast(tensors: Tensors) -> Tensors:
    """The stored tensors, with the parts of quantized weights marked so that `dtype=` passes them by."""
    quantized_layers = {layer_of(name) for name in tensors if is_part(tensors, name)}
    if not quantized_layers:
        return tensors
    result = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.stored_as.kind == "dense" and _is_raw(name, tensor, quantized_layers):
            format = _UNCAST[tensor.format]
            pieces = tuple([piece._replace(format=format) for piece in tensor.pieces])
            result[name] = Lazy(tensor.shape, format, pieces)
    return result


def _is_raw(name: str, tensor: Lazy, quantized_layers: set[str]) -> bool:
    """Whether a tensor of a quantized checkpoint is codes or scales, and not an ordinary weight."""
    if layer_of(name) in quantized_layers and not name.endswith("bias"):
        return True
    if tensor.format.startswith("F8"):  # its scales may be in a file that was not opened
        return True
    return name.endswith(awq.DIVISOR_ENDINGS) or is_activation_part(name)
