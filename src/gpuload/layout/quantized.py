"""Join the codes, scales and zero points of each quantized safetensors layer into one weight.

`find_quantization` picks the checkpoint's method from `schemes/`, and `join_parts` asks that method about each tensor.
A tensor that the method leaves, and that could change a weight, is refused.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuload import lazy
from gpuload.errors import CheckpointError, file_error, listing, warn
from gpuload.formats import DENSE, WIDE_FLOATS
from gpuload.layout import Tensors
from gpuload.layout.schemes import DESCRIPTIONS, awq, comfy, method_of, parts, self_described_method, torchao
from gpuload.layout.schemes.configuration import quantization_config
from gpuload.layout.schemes.layer import AS_STORED, Config, Method, StoredLayer, UnsupportedError, ancestors, stored_of
from gpuload.layout.schemes.part_names import PART_NAMES, Formats, foreign_format, formats_of, is_part, layer_of
from gpuload.lazy import Lazy, Piece, Stored
from gpuload.readers.source import Origin

# In a checkpoint with no configuration, and no list in its metadata, only these show that weights are quantized.
_SIGNS = (comfy.MARKER, torchao.CODES_ENDING, *DESCRIPTIONS)
# A method takes its configuration on trust, so Python's own errors in it mean that the file is malformed.
_METHOD_ERRORS = (UnsupportedError, TypeError, AttributeError, LookupError, ArithmeticError, ValueError, RecursionError)
_MOST_QUOTED = 200  # characters of such an error
_UNCAST = {name: format._replace(castable=False) for name, format in DENSE.items()}
# Under any other method, a tensor named `scales` may be an ordinary parameter.
_METHODS_WITH_SCALES = ("awq", "gptq", "auto-round")
_ACTIVATION_PART = re.compile(
    r"""(^|\.)(
        # A layer's inputs
        input_(scale|zero_point|global_scale|scale_ub) | scale_input | (activation|act)_scale | qscale_act
        | _\w+_act_quant_(scale|zero_point)
        | \w+_proj_(input|activation)_scale
        # Its outputs
        | \w+_proj\.output_(scale|zero_point)
        # Attention and its cache
        | (q|k|v|kv|prob)_scale | [qkv]_zero_point | k_proj\.k_bias | v_proj\.v_bias
        # The ranges from which ModelOpt made its scales
        | (input|output|weight|[qkv]_bmm)_quantizer\._amax
    )$""",
    re.VERBOSE,
)


class Quantization(NamedTuple):
    """How a checkpoint says that it is quantized."""

    config: Config | None  # without one, the method finds the weights that describe themselves
    method: Method


def find_quantization(origin: Origin) -> Quantization | None:
    """Return None unless the checkpoint has a quantization configuration, or metadata that lists quantized layers."""
    config = quantization_config(origin)
    try:
        if config:
            return Quantization(config, method_of(config))
        if comfy.METADATA_KEY in origin.metadata:
            return Quantization(None, self_described_method(origin.metadata))
    except _METHOD_ERRORS as error:
        raise _as_checkpoint_error(error, origin.blob) from None
    return None


def share_a_recipe(experts: Sequence[Stored], quantization: Quantization | None) -> bool:
    """Whether the same tensor of several experts, all of one format and shape, is decoded in the same way for all."""
    if experts[0].name.endswith(DESCRIPTIONS):  # their JSON may differ in ways that no header shows
        return False
    fingerprint = quantization.method.fingerprint if quantization else None
    if fingerprint is None:
        return True
    try:
        first = fingerprint(experts[0])
        return all(fingerprint(stored) == first for stored in experts[1:])
    except _METHOD_ERRORS:  # the method meets the same error again, and names the expert
        return False


def join_parts(tensors: Tensors, quantization: Quantization | None) -> Tensors:
    """Put one weight in place of the parts of each quantized layer.

    A layer's own tensors decide whether it is quantized. The configuration only helps to decide how.
    """
    if quantization is None and any(name.endswith(_SIGNS) for name in tensors):
        quantization = Quantization(None, self_described_method({}))
    if quantization is None:
        _refuse_undescribed_parts(tensors)
        return tensors

    rest = dict(tensors)
    weights = _take_weights(rest, quantization.method)
    if weights and all(weight.stored_as.kind == "dense" for weight in weights.values()):  # saved uncompressed
        rest = {name: tensor for name, tensor in rest.items() if not is_activation_part(name)}
    if quantization.config:
        _refuse_unclaimed_parts(rest, weights, quantization.config)
    elif weights:
        rest = {name: tensor for name, tensor in rest.items() if name.rpartition(".")[2] != comfy.MARKER}
    _refuse_undescribed_parts(rest)
    _refuse_unknown_siblings(rest, weights)
    return rest | weights


def _take_weights(tensors: Tensors, method: Method) -> Tensors:
    """Return the weights that the method finds, and remove their parts from `tensors`."""
    weights = {}
    for name, tensor in list(tensors.items()):
        if name not in tensors:  # an earlier weight took it
            continue
        try:
            found = method.recipe(StoredLayer(name, tensors))
            if isinstance(found, Lazy):
                weights[name] = found
            elif found is not None:
                weights[found.weight_name] = parts.build_weight(found)
        except _METHOD_ERRORS as error:
            raise _as_checkpoint_error(error, stored_of(tensor).blob, name) from None
    return weights


def _as_checkpoint_error(error: Exception, file: object, tensor: str | None = None) -> CheckpointError:
    """Add the file, the tensor and the remedy to an error that a method raised."""
    if isinstance(error, CheckpointError):
        return error
    cause = str(error)
    if not isinstance(error, UnsupportedError):
        detail = f"{type(error).__name__}: {cause[:_MOST_QUOTED]}"
        cause = f"its shape or its quantization configuration is malformed ({detail})"
    return file_error(file, f"{cause}; {AS_STORED}", tensor)


def is_activation_part(name: str) -> bool:
    """Whether the tensor serves to quantize a layer's inputs, outputs or cache, and plays no part in its weight."""
    return _ACTIVATION_PART.search(name) is not None


def is_scaled(tensor: Lazy) -> bool:
    """Whether any of the tensor is decoded from codes and scales."""
    return any(format.kind == "scaled" for format in tensor.stored_as.ingredients)


def activation_parts(tensors: Mapping[str, Lazy]) -> list[str]:
    """Return the names of the scales of quantized activations and caches, which a decoded model has no place for."""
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


def strip_descriptions(metadata: Mapping[str, str]) -> dict[str, str]:
    """Return a file's metadata without the keys that say how its weights are quantized."""
    described = {comfy.METADATA_KEY, "quantization_config", *torchao.metadata_keys(metadata)}
    return {key: value for key, value in metadata.items() if key not in described}


def mark_raw_parts(whole: Mapping[str, Stored], sliced: Mapping[str, Lazy]) -> Tensors:
    """Return the tensors as they are stored, with codes and scales marked so that `dtype=` leaves them alone.

    Args:
        whole: The tensors that one file holds whole.
        sliced: The tensors of which several ranks each saved a slice.
    """
    formats = {name: stored.format.name for name, stored in whole.items()}
    raw = _find_raw_parts({**formats, **formats_of(sliced)})
    tensors = {}
    templates: dict[object, Piece] = {}  # a giant checkpoint has 100,000 parts, in only a few shapes
    for name, stored in whole.items():
        if name not in raw or stored.format.kind != "dense":
            tensors[name] = lazy.from_stored(stored)
            continue
        format = _UNCAST[stored.format.name]
        key = (format.name, stored.shape)
        template = templates.get(key) or templates.setdefault(key, lazy.from_stored(stored).pieces[0])
        tensors[name] = Lazy(stored.shape, format, (Piece((stored,), format, template.axes, template.corner),))
    for name, tensor in sliced.items():
        if name in raw and tensor.stored_as.kind == "dense":
            format = _UNCAST[tensor.format]
            tensor = Lazy(tensor.shape, format, tuple(piece._replace(format=format) for piece in tensor.pieces))
        tensors[name] = tensor
    return tensors


def _find_raw_parts(formats: Formats) -> set[str]:
    """Return the names of the codes and scales among stored tensors. There are none unless a layer is quantized."""
    raw = {name for name in formats if not name.endswith(".weight") and is_part(formats, name)}
    if not raw:
        return raw
    quantized_layers = set(map(layer_of, raw))
    for name, format in formats.items():
        if name in raw or format.startswith("F8"):  # FP8's scales may be in a file that was not opened
            raw.add(name)
            continue
        is_in_quantized_layer = layer_of(name) in quantized_layers and not name.endswith("bias")
        if is_in_quantized_layer or name.endswith(awq.DIVISOR_ENDINGS) or is_activation_part(name):
            raw.add(name)
    return raw


# The tensors that no weight took. Each is known to be harmless, or is refused by name.


def _unsupported_error(tensor: Lazy, cause: str) -> CheckpointError:
    return lazy.tensor_error(tensor, f"{cause}; {AS_STORED}")


def _refuse_undescribed_parts(tensors: Tensors) -> None:
    """Refuse parts that no configuration explains. Codes without their scales would load as plausible garbage."""
    formats = formats_of(tensors)
    for name, tensor in tensors.items():
        if name.endswith(".weight") or not is_part(formats, name):  # the first test is only a shortcut
            continue
        if cause := foreign_format(formats, name):
            raise _unsupported_error(tensor, cause)
        cause = "it is part of a quantized weight that no quantization_config beside the file describes"
        raise lazy.tensor_error(tensor, f"{cause}; restore config.json, or note that {AS_STORED}")


def _refuse_unclaimed_parts(rest: Tensors, weights: Tensors, config: Config) -> None:
    """Refuse the codes and scales that the configured method left in `rest` when it made `weights`."""
    formats = formats_of(rest)
    for name, tensor in rest.items():  # first, since the name of a format says the most
        if cause := foreign_format(formats, name):
            raise _unsupported_error(tensor, cause)

    method = config["quant_method"]
    is_unscaled_fp8 = method == "fp8" and not config.get("weight_block_size") and not weights
    for name, tensor in rest.items():
        attribute = name.rpartition(".")[2]
        has_a_parts_name = attribute in PART_NAMES or (attribute == "scales" and method in _METHODS_WITH_SCALES)
        if has_a_parts_name or (_is_codes(attribute, tensor) and not is_unscaled_fp8):
            cause = f"the other parts of its quantized weight are missing, or are not those of the method {method}"
            raise _unsupported_error(tensor, cause)


def _is_codes(attribute: str, tensor: Lazy) -> bool:
    if len(tensor.shape) < 2:
        return False
    return tensor.format.startswith("F8") or (attribute == "weight" and tensor.format not in WIDE_FLOATS)


def _refuse_unknown_siblings(rest: Tensors, weights: Tensors) -> None:
    """Refuse any other tensor of a quantized layer. It may change the result, as a low-rank correction does."""
    if not weights:
        return
    # A linear layer holds all that lies below its name. A bare parameter, such as `experts.down_proj`, shares its
    # module with others, and holds the tensors that add a suffix to its name.
    by_layer = {name.removesuffix(".weight"): name for name in weights}
    bare = {name for name in weights if not name.endswith(".weight")}
    for name, tensor in rest.items():
        if name in weights:
            raise _unsupported_error(tensor, "it is stored both dense and quantized")
        owners = [by_layer[layer] for layer in ancestors(name) if layer in by_layer]
        if bare:
            owners += [stem for stem in ancestors(name, separator="_") if stem in bare]
        if owners and not name.endswith("bias") and not is_activation_part(name):
            raise _unsupported_error(tensor, f"gpuload does not know how it changes the quantized weight '{owners[0]}'")
