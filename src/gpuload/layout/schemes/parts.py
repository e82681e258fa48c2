"""How the parts of a scaled weight follow its rows and columns. That one rule checks their shapes, and cuts them."""

import math
from typing import NamedTuple

from gpuload import lazy
from gpuload.formats import Format, Part, Scheme, Span, scaled_format
from gpuload.layout.schemes.layer import AS_STORED, Recipe, UnsupportedError
from gpuload.lazy import Axis, Lazy, Piece

# The stored dtype of each kind of code.
_CODE_FORMATS = {
    "uint": "I32",
    "int8": "I8",
    "int4": "U8",
    "e4m3": "F8_E4M3",
    "e5m2": "F8_E5M2",
    "e2m1": "U8",
    "e2m1_rows": "U8",
    "table": "U8",
}
_FLOATS = ("F32", "F16", "BF16")
# The dtypes that each other role may have.
_ROLE_FORMATS = {
    "scales": _FLOATS,
    "zeros": ("I32",),
    "groups": ("I32",),
    "global_scale": ("F32",),
    "column_scales": _FLOATS,
}
_ROLE_FORMATS_BY_ROWS = _ROLE_FORMATS | {"scales": (*_FLOATS, "F8_E4M3", "F8_E8M0", "U8"), "zeros": ("I32", "I8")}

_TABLE_SIZES = {"codebook": 16, "scale_codebook": 256, "scale_offset": 1}  # vectors that all of a matrix shares
_PER_COLUMN = ("groups", "column_scales")  # vectors with an entry for each column
# gpt-oss's codes are [rows, blocks, 16]: each block of 32 codes has a dimension of its own.
_GPT_OSS_COLUMNS = Span(1, values=32)
_GPT_OSS_BLOCK_BYTES = 16


class _Spans(NamedTuple):
    """How a part follows the weight's rows, and its columns. None where all of them share it."""

    rows: Span | None = None
    columns: Span | None = None


class _WeightLayout(NamedTuple):
    """The format, shape and axes that all weights share whose recipes differ only in their names."""

    format: Format
    shape: tuple[int, ...]
    axes: tuple[Axis, ...]


_MOST_CACHED = 4096
_cache: dict[object, _WeightLayout] = {}  # most layers are like many others, and are checked once for all


def build_weight(recipe: Recipe) -> Lazy:
    """Make the weight that a recipe describes. Raises if a part has the wrong dtype or shape."""
    headers = [(role, _attribute_of(part), part.format, part.shape) for role, part in recipe.parts.items()]
    key = (recipe.format_name, recipe.scheme, recipe.shape, recipe.batched, *headers)
    layout = _cache.get(key)
    if layout is None:
        layout = _check_recipe(recipe)
        if len(_cache) >= _MOST_CACHED:
            _cache.clear()
        _cache[key] = layout

    codes = recipe.parts["codes"].pieces[0]
    corner = (0,) * len(layout.shape)
    piece = Piece(codes.stored, layout.format, layout.axes, corner, parts=tuple(recipe.parts.values()))
    tensor = Lazy(layout.shape, layout.format, (piece,))
    return lazy.transpose(tensor) if recipe.transposed else tensor


def _attribute_of(tensor: Lazy) -> str:
    return tensor.pieces[0].name.rpartition(".")[2]


def _check_recipe(recipe: Recipe) -> _WeightLayout:
    codes = recipe.parts["codes"]
    if 0 in codes.shape or min(recipe.shape) < 1:
        raise UnsupportedError("a quantized weight cannot be empty")
    batch = codes.shape[:1] if recipe.batched else ()
    parts = [_declare_part(role, tensor, batch, recipe) for role, tensor in recipe.parts.items()]
    shape = (*batch, *recipe.shape)
    axes = tuple(Axis(size=size, pitch=0, dim=dim) for dim, size in enumerate(shape))
    return _WeightLayout(scaled_format(recipe.format_name, recipe.scheme, parts), shape, axes)


def _declare_part(role: str, tensor: Lazy, batch: tuple[int, ...], recipe: Recipe) -> Part:
    """Check one stored tensor against the recipe, and return its `Part`. `batch` is () or the number of experts."""
    allowed = _allowed_formats(role, recipe.scheme)
    if tensor.format not in allowed:
        cause = f"it is {tensor.format}, where {recipe.format_name} has {' or '.join(allowed)}"
        raise lazy.tensor_error(tensor, f"{cause}; {AS_STORED}")
    if tensor.shape[: len(batch)] != batch:
        raise lazy.tensor_error(
            tensor, f"its shape {list(tensor.shape)} does not cover {batch[0]} experts; {AS_STORED}"
        )

    name = _attribute_of(tensor)
    if role == "column_scales" and name == "scales":  # AWQ's `act.scales`, which would collide with the layer's own
        name = "act_scales"
    shape = tensor.shape[len(batch) :]
    spans = _spans(role, recipe, tensor.format, len(shape))
    part = Part(role, name, tensor.format, rows=spans.rows, columns=spans.columns)
    _require_shape(part, tensor, shape, recipe)
    if "groups" in recipe.parts and role in ("scales", "zeros"):
        return part._replace(columns=None)  # any column may use any group, so a column shard keeps them all
    return part


def _allowed_formats(role: str, scheme: Scheme) -> tuple[str, ...]:
    if role == "codes":
        return (_CODE_FORMATS[scheme.code],)
    if scheme.code == "table":
        is_quantized_too = role == "scales" and scheme.nested_block
        return ("U8",) if is_quantized_too else ("F32",)
    if scheme.packing == "rows":
        return _ROLE_FORMATS_BY_ROWS[role]
    return _ROLE_FORMATS[role]


def _require_shape(part: Part, tensor: Lazy, shape: tuple[int, ...], recipe: Recipe) -> None:
    """Raise unless `shape`, which the tensor has for one matrix, is the shape that the recipe implies."""
    expected = _expected_shape(part, recipe)
    # Writers leave out trailing dimensions of size 1. That does no harm, unless a cut would have to index one.
    padded = list(shape) + [1] * (len(expected) - len(shape))
    can_be_cut = all(span.dim < len(shape) for span in (part.rows, part.columns) if span)
    if padded != expected or not can_be_cut:
        described = f"a {recipe.format_name} weight of shape {list(recipe.shape)}"
        cause = f"its shape {list(shape)} should be {expected} for {described} as configured"
        raise lazy.tensor_error(tensor, f"{cause}; check that config.json is this checkpoint's; {AS_STORED}")


def _expected_shape(part: Part, recipe: Recipe) -> list[int]:
    if part.role in _TABLE_SIZES:
        return [_TABLE_SIZES[part.role]]
    is_flat = recipe.scheme.code == "table" and part.role != "codes"
    expected = [1] if is_flat or part.role in _PER_COLUMN else [1, 1]
    rows, columns = recipe.shape
    if part.rows:
        expected[part.rows.dim] = part.rows.entries(rows)
    if part.columns:
        expected[part.columns.dim] = part.columns.entries(columns)
    if part.role == "codes" and part.columns == _GPT_OSS_COLUMNS:
        expected.append(_GPT_OSS_BLOCK_BYTES)
    return expected


def _spans(role: str, recipe: Recipe, format: str, rank: int) -> _Spans:
    """Work out how a part follows the weight. `format` and `rank` are the stored tensor's, for one matrix."""
    scheme = recipe.scheme
    if role == "global_scale" or role in _TABLE_SIZES:
        return _Spans()
    if role in _PER_COLUMN:
        return _Spans(columns=Span(0))
    if scheme.code == "table":
        _, columns = recipe.shape
        return _flat_spans(role, scheme, columns)
    if role == "codes":
        return _code_spans(scheme, rank)
    return _scale_spans(scheme, in_words=role == "zeros" and format == "I32")


def _word_span(dim: int, bits: int) -> Span:
    """The span of bit fields in int32 words along `dim`. Fields of 3 or 6 bits line up only every three words."""
    shared = math.gcd(32, bits)
    return Span(dim, values=32 // shared, indices=bits // shared)


def _code_spans(scheme: Scheme, rank: int) -> _Spans:
    if scheme.packing == "awq":  # [K, N in words]
        return _Spans(rows=_word_span(1, scheme.bits), columns=Span(0))
    if scheme.packing == "gptq":  # [K in words, N]
        return _Spans(rows=Span(1), columns=_word_span(0, scheme.bits))
    if scheme.code == "uint":  # [N, K in words]
        return _Spans(rows=Span(0), columns=_word_span(1, scheme.bits))
    if scheme.pairs_rows:  # [N / 2, K]
        return _Spans(rows=Span(0, values=2), columns=Span(1))
    if scheme.code == "e2m1" and rank == 3:  # [N, K / 32, 16]
        return _Spans(rows=Span(0), columns=_GPT_OSS_COLUMNS)
    if scheme.code == "e2m1":  # [N, K / 2]
        return _Spans(rows=Span(0), columns=Span(1, values=2))
    return _Spans(rows=Span(0), columns=Span(1))


def _scale_spans(scheme: Scheme, in_words: bool) -> _Spans:
    """The spans of scales and zero points, which have an entry for each block. Zero points may be packed in words."""
    row_dim = 0 if scheme.packing == "rows" else 1
    column_dim = 1 - row_dim
    block_rows, block_columns = scheme.block
    rows = Span(row_dim, values=block_rows) if block_rows else None
    columns = Span(column_dim, values=block_columns) if block_columns else None
    if in_words:
        rows = _word_span(row_dim, scheme.bits)
    return _Spans(rows, columns)


def _flat_spans(role: str, scheme: Scheme, columns: int) -> _Spans:
    """The spans for blocks that run on into the next row. Rows can be cut only where a block ends, and columns not."""
    if role == "codes":
        return _Spans(rows=Span(0), columns=Span(1, values=columns, indices=columns // 2))
    _, values_per_entry = scheme.block
    if role == "scale_scales":
        values_per_entry *= scheme.nested_block
    in_step = math.lcm(values_per_entry, columns)  # after so many values, a row and a block end together
    return _Spans(rows=Span(0, values=in_step // columns, indices=in_step // values_per_entry))
