"""How the parts of a scaled weight follow its rows and columns. That one rule checks their shapes, and cuts them."""

import math

from gpuload import lazy
from gpuload.formats import Format, Part, Scheme, Span, scaled_format
from gpuload.layout.schemes.layer import AS_STORED, Recipe, UnsupportedError
from gpuload.lazy import Axis, LazyTensor, Piece

_CODE_FORMATS = {
    "uint": "I32",
    "int8": "I8",
    "int4": "U8",
    "e4m3": "F8_E4M3",
    "e5m2": "F8_E5M2",
    "e2m1": "U8",
    "table": "U8",
}
_TABLE_SIZES = {"codebook": 16, "scale_codebook": 256, "scale_offset": 1}  # parts that all of a matrix shares
_FLOAT_SCALES = ("F32", "F16", "BF16")
_BYTE_SCALES = ("F8_E4M3", "F8_E8M0", "U8")
_IN_BLOCKS = Span(1, 32)  # gpt-oss gives each 32 codes a dimension of their own, of 16 bytes


def _in_words(dim: int, bits: int) -> Span:
    """Bit fields packed into int32 words along `dim`. Three-bit fields line up again only after three words."""
    if bits == 3:
        return Span(dim, values=32, indices=3)
    return Span(dim, values=32 // bits)


def _flat_spans(role: str, scheme: Scheme, columns: int) -> tuple[Span | None, Span | None]:
    """Blocks run on from one row into the next. So rows can be cut where a block ends too, and columns not at all."""
    if role == "codes":
        return Span(0), Span(1, values=columns, indices=columns // 2)
    _, block = scheme.block
    if role == "scale_scales":
        block *= scheme.nested_block
    common = math.gcd(block, columns)
    return Span(0, values=block // common, indices=columns // common), None


def _spans(role: str, recipe: Recipe, format: str, rank: int) -> tuple[Span | None, Span | None]:
    """How a part follows the weight's rows, and its columns."""
    scheme = recipe.scheme
    out_dim, in_dim = (0, 1) if scheme.packing == "rows" else (1, 0)
    if role == "global_scale" or role in _TABLE_SIZES:
        return None, None
    if role in ("groups", "column_scales"):
        return None, Span(0)
    if scheme.code == "table":
        return _flat_spans(role, scheme, recipe.shape[1])
    if role == "codes":
        if scheme.packing == "awq":  # [in, out / 8]
            return _in_words(out_dim, scheme.bits), Span(in_dim)
        if scheme.code == "uint":  # GPTQ [in / fields, out]; compressed-tensors [out, in / fields]
            return Span(out_dim), _in_words(in_dim, scheme.bits)
        if scheme.code == "e2m1":
            return Span(0), _IN_BLOCKS if rank == 3 else Span(1, 2)
        if scheme.code == "int4":
            return Span(0, 2), Span(1)
        return Span(0), Span(1)

    block_rows, block_columns = scheme.block
    columns = Span(in_dim, block_columns) if block_columns else None
    if role == "zeros" and format == "I32":
        return _in_words(out_dim, scheme.bits), columns
    return Span(out_dim, block_rows) if block_rows else None, columns


def _allowed_formats(role: str, scheme: Scheme) -> tuple[str, ...]:
    if role == "codes":
        return (_CODE_FORMATS[scheme.code],)
    if scheme.code == "table":
        return ("U8",) if role == "scales" and scheme.nested_block else ("F32",)
    by_row = scheme.packing == "rows"
    return {
        "scales": _FLOAT_SCALES + _BYTE_SCALES if by_row else _FLOAT_SCALES,
        "zeros": ("I32", "I8") if by_row else ("I32",),
        "groups": ("I32",),
        "global_scale": ("F32",),
        "column_scales": _FLOAT_SCALES,
    }[role]


def _check_shape(part: Part, tensor: LazyTensor, shape: tuple[int, ...], recipe: Recipe) -> None:
    """`shape` is the tensor's, for one matrix."""
    is_vector = part.role in ("groups", "column_scales") or (recipe.scheme.code == "table" and part.role != "codes")
    expected = [_TABLE_SIZES.get(part.role, 1)] if is_vector else [1, 1]
    needed_rank = 0
    for span, size in zip((part.rows, part.columns), recipe.shape, strict=True):
        if span:
            expected[span.dim] = span.entries(size)
            needed_rank = max(needed_rank, span.dim + 1)
    if part.role == "codes" and part.columns == _IN_BLOCKS:
        expected.append(16)
    # Writers differ on dimensions of size 1, which matter only where a later cut would index them.
    padded = [*shape, *[1] * (len(expected) - len(shape))]
    if padded != expected or len(shape) < needed_rank:
        weight = f"a {recipe.name} weight of shape {list(recipe.shape)}"
        cause = f"its shape {list(shape)} should be {expected} for {weight} as configured"
        raise lazy.blame(tensor, f"{cause}; check that config.json is this checkpoint's; {AS_STORED}")


def _declared(role: str, tensor: LazyTensor, batch: tuple[int, ...], recipe: Recipe) -> Part:
    """The part's declaration, once the tensor is seen to fit it."""
    allowed = _allowed_formats(role, recipe.scheme)
    if tensor.format not in allowed:
        raise lazy.blame(tensor, f"it is {tensor.format}, where {recipe.name} has {' or '.join(allowed)}; {AS_STORED}")
    if tensor.shape[: len(batch)] != batch:
        raise lazy.blame(tensor, f"its shape {list(tensor.shape)} does not cover {batch[0]} experts; {AS_STORED}")
    shape = tensor.shape[len(batch) :]
    name = tensor.pieces[0].name.rpartition(".")[2]
    if role == "column_scales" and name == "scales":  # AWQ's `act.scales`, whose last segment is taken
        name = "act_scales"
    part = Part(role, name, tensor.format, *_spans(role, recipe, tensor.format, len(shape)))
    _check_shape(part, tensor, shape, recipe)
    if "groups" in recipe.parts and role in ("scales", "zeros"):
        return part._replace(columns=None)  # any column may use any group, so a column shard keeps them all
    return part


_formats: dict[object, tuple[Format, tuple[Axis, ...]]] = {}  # most layers are like many others


def _checked_format(recipe: Recipe) -> tuple[Format, tuple[Axis, ...]]:
    codes = recipe.parts["codes"]
    if 0 in codes.shape or min(recipe.shape) < 1:
        raise UnsupportedError("a quantized weight cannot be empty")
    batch = codes.shape[:1] if recipe.batched else ()
    parts = [_declared(role, tensor, batch, recipe) for role, tensor in recipe.parts.items()]
    axes = tuple(Axis(size, 0, dim) for dim, size in enumerate((*batch, *recipe.shape)))
    return scaled_format(recipe.name, recipe.scheme, parts), axes


def weight(recipe: Recipe) -> LazyTensor:
    stored = [(role, t.pieces[0].name.rpartition(".")[2], t.format, t.shape) for role, t in recipe.parts.items()]
    key = (recipe.name, recipe.scheme, recipe.shape, recipe.batched, *stored)
    known = _formats.get(key)
    if known is None:
        if len(_formats) > 4096:
            _formats.clear()
        known = _formats[key] = _checked_format(recipe)
    format, axes = known

    shape = tuple([axis.size for axis in axes])
    parts = tuple(recipe.parts.values())
    piece = Piece(parts[0].pieces[0].stored, format, axes, (0,) * len(shape), parts=parts)
    upright = LazyTensor(shape, format, (piece,))
    return lazy.transpose(upright) if recipe.transposed else upright
