"""Join the codes, scales and zero points of a quantized safetensors layer into one weight."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpuload import lazy
from gpuload.errors import CheckpointError, fault
from gpuload.formats import WIDE_FLOATS, Format
from gpuload.layout.schemes import AS_STORED, METHODS, Layer, Recipe, UnsupportedError
from gpuload.lazy import Axis, LazyTensor, Part, Piece, Span

Tensors = dict[str, LazyTensor]

# Last segments that mark a part of a quantized weight, in any library's scheme.
_PART_NAMES = {
    *("qweight", "qzeros", "g_idx", "scale_weight", "qscale_weight", "absmax", "SCB", "W_q"),
    *(f"weight_{end}" for end in ("packed", "shape", "zero_point", "g_idx")),
    *(f"weight_{end}" for end in ("scale", "scale_inv", "scale_2", "global_scale")),
    *(f"{stem}_proj_{end}" for stem in ("gate_up", "down") for end in ("blocks", "scales", "scale_inv")),
}
_ACTIVATION_PARTS = ("input_scale", "input_zero_point", "input_global_scale", "k_scale", "v_scale", "q_scale")
_CODE_FORMATS = {"uint": ("I32",), "int8": ("I8",), "e4m3": ("F8_E4M3",), "e2m1": ("U8",)}
_SCALE_FORMATS = ("F32", "F16", "BF16", "F8_E4M3", "F8_E8M0", "U8")


def is_activation_part(name: str) -> bool:
    """These quantize a layer's inputs, and play no part in its weight."""
    return name.rpartition(".")[2] in _ACTIVATION_PARTS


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
            format = copy.copy(tensor.format)
            format.castable = False
            result[name] = replace(tensor, format=format)
    return result


def grouped(tensors: Tensors, config: Mapping[str, Any] | None, where: object) -> Tensors:
    """Whether a layer is quantized follows from its tensors; how, from the configuration."""
    if not config:
        _refuse_leftovers(tensors, {}, None)
        return tensors
    method = METHODS.get(str(config.get("quant_method")).lower())
    if method is None:
        name = config.get("quant_method", "of this configuration")
        raise fault(where, f"the quantization method {name} is not supported; {AS_STORED}")
    rest, weights = dict(tensors), {}
    for name, tensor in tensors.items():
        try:
            if name in rest and (recipe := method(config, Layer(name, rest))):
                weights[recipe.weight] = _weight(recipe, tensor)
        except UnsupportedError as error:
            raise lazy.blame(tensor, f"{error}; {AS_STORED}") from None
        except (TypeError, AttributeError, KeyError, IndexError) as error:
            cause = f"its shape or its quantization configuration is malformed ({error!r})"
            raise lazy.blame(tensor, f"{cause}; {AS_STORED}") from None
    _refuse_leftovers(rest, weights, config)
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


def _layouts(recipe: Recipe) -> dict[str, tuple[tuple[Span | None, Span | None], tuple[str, ...]]]:
    """For each role, how it follows the weight's rows and columns, and the formats that it may have."""
    scheme, parts = recipe.scheme, recipe.parts
    by_row = scheme.packing == "rows"
    n, k = (0, 1) if by_row else (1, 0)
    fields, words = (32, 3) if scheme.bits == 3 else (32 // scheme.bits, 1)
    rows, columns = scheme.block
    scale_rows = Span(n, rows) if rows else None
    scale_columns = Span(k, columns) if columns else None
    codes = {
        "uint": (Span(n, fields), Span(k)) if scheme.packing == "awq" else (Span(n), Span(k, fields, words)),
        "e2m1": (Span(0), Span(1, 32 if len(parts["codes"].shape) - recipe.batched == 3 else 2)),
    }.get(scheme.code, (Span(0), Span(1)))
    packed_zeros = "zeros" in parts and (parts["zeros"].format != "I8" or not by_row)
    return {
        "codes": (codes, _CODE_FORMATS[scheme.code]),
        "scales": ((scale_rows, scale_columns), _SCALE_FORMATS if by_row else _SCALE_FORMATS[:3]),
        "zeros": ((Span(n, fields, words), scale_columns), ("I32",))
        if packed_zeros
        else ((scale_rows, scale_columns), ("I8",)),
        "groups": ((None, Span(0)), ("I32",)),
        "global_scale": ((None, None), ("F32",)),
    }


def _shape_fault(
    role: str, part: LazyTensor, shape: tuple[int, ...], spans: Any, recipe: Recipe
) -> CheckpointError | None:
    expected = [1] if role == "groups" else [1, 1]
    for span, size in zip(spans, recipe.shape, strict=True):
        if span:
            expected[span.dim] = -(-size * span.indices // span.values)
    if spans[1] == Span(1, 32) and role == "codes":
        expected.append(16)
    # Writers differ on dimensions of size 1, which matter only where a later cut would index them.
    needed = max((span.dim + 1 for span in spans if span), default=0)
    padded = [*shape, *[1] * (len(expected) - len(shape))]
    if padded == expected and len(shape) >= needed:
        return None
    cause = f"its shape {list(shape)} should be {expected} for a {recipe.name} weight of shape {list(recipe.shape)}"
    return lazy.blame(part, f"{cause} as configured; check that config.json is this checkpoint's; {AS_STORED}")


def _weight(recipe: Recipe, anchor: LazyTensor) -> LazyTensor:
    layouts = _layouts(recipe)
    if 0 in anchor.shape or min(recipe.shape) < 1:
        raise UnsupportedError("a quantized weight cannot be empty")
    batch = anchor.shape[: recipe.batched]
    for role, part in recipe.parts.items():
        follows, formats = layouts[role]
        if part.format not in formats:
            raise lazy.blame(part, f"it is {part.format}, where {recipe.name} has {' or '.join(formats)}; {AS_STORED}")
        if part.shape[: recipe.batched] != batch:
            raise lazy.blame(part, f"its shape {list(part.shape)} does not cover {batch[0]} experts; {AS_STORED}")
        if error := _shape_fault(role, part, part.shape[recipe.batched :], follows, recipe):
            raise error

    names = {role: part.pieces[0].name.rpartition(".")[2] for role, part in recipe.parts.items()}
    format = Format(recipe.name, scheme=recipe.scheme._replace(roles=tuple(names.items())))
    spans = {role: layouts[role][0] for role in names}
    if "groups" in names:  # any column may use any group, so a column shard keeps them all
        spans |= {role: (spans[role][0], None) for role in ("scales", "zeros") if role in names}
    axes, origin = (Axis(recipe.shape[0], 0, 0), Axis(recipe.shape[1], 0, 1)), anchor.pieces[0]

    def matrix(tensors: tuple[LazyTensor, ...]) -> LazyTensor:
        parts = tuple(Part(names[role], tensor, spans[role]) for role, tensor in zip(names, tensors, strict=True))
        piece = Piece(origin.file, origin.offset, origin.name, format, axes, (0, 0), parts=parts)
        return LazyTensor(recipe.shape, format, (piece,))

    if not recipe.batched:
        return matrix(tuple(recipe.parts.values()))
    weight = lazy.stack([matrix(one) for one in zip(*map(lazy.unbind, recipe.parts.values()), strict=True)])
    return lazy.transpose(weight) if recipe.transposed else weight
