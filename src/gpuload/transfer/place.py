"""One job at a time through torch: the CPU's way, and a GPU's for what no table kernel does."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from gpuload.lazy import Fixup
from gpuload.quant import decode
from gpuload.quant.backends import KERNEL_DTYPES
from gpuload.quant.scaled import decode_scaled
from gpuload.runtime.devices import DTYPES
from gpuload.transfer.forms import GATHER, Decoding, Loop, tile_of
from gpuload.transfer.plan import SIDES
from gpuload.transfer.windows import STAGED, Job

_SCRATCH_VALUES = 1 << 21  # decoded at once, where the result cannot be written in place


def place(decoding: Decoding, job: Job, tensors: Mapping[int, Tensor], backend: str) -> bool:
    """Decode a job into its destination. Returns whether a finite value overflowed float16."""
    form = job.task.form
    raw = tensors[STAGED][job.staged : job.staged + job.iterations * form.nbytes]
    destination = tensors[job.task.destination]
    if form.matrix:
        return _place_scaled(decoding, job, raw, destination, tensors[SIDES])
    target = job.target + job.start * form.outer.stride
    if decoding is GATHER:
        _view(destination, target, torch.uint8, raw.shape, [1]).copy_(raw)
        return False

    format = decoding.format
    sizes = [job.iterations, *(loop.size for loop in form.inner)]
    in_block = form.in_block or (Loop(1, 0, 0),)
    strides = [loop.stride // decoding.dtype.itemsize for loop in (form.outer, *form.inner, *in_block)]
    whole = _view(destination, target, decoding.dtype, [*sizes, *(loop.size for loop in in_block)], strides)
    is_plain = format.kind == "blocks" and len(in_block) == 1 and not decoding.fixup
    overflowed = False
    for blocks, out in _slices(raw.view(*sizes, format.block_bytes), whole):
        if is_plain and out.dtype in KERNEL_DTYPES and out.is_contiguous():
            decode.decode(format, {"blocks": blocks}, out, backend)
        else:
            assign(out, _exact(decoding, blocks, backend).view(out.shape))
        if _may_have_overflowed(out):
            overflowed |= _overflows(_exact(decoding, blocks, backend).view(out.shape), out)
    return overflowed


def _view(tensor: Tensor, byte: int, dtype: torch.dtype, sizes: Sequence[int], strides: Sequence[int]) -> Tensor:
    """Any dtype's view of a tensor's memory, from one of its bytes."""
    first = (int(tensor.storage_offset()) * tensor.itemsize + byte) // dtype.itemsize
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage(), first, sizes, strides)


def _slices(blocks: Tensor, out: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Cut both alike, so that no slice needs much scratch memory."""
    if out.numel() <= _SCRATCH_VALUES:
        yield blocks, out
    elif len(out) == 1:
        yield from _slices(blocks[0], out[0])
    else:
        count = max(_SCRATCH_VALUES // out[0].numel(), 1)
        for some_blocks, some_out in zip(blocks.split(count), out.split(count), strict=True):
            yield from _slices(some_blocks, some_out)


def _exact(decoding: Decoding, blocks: Tensor, backend: str) -> Tensor:
    """The values before they are rounded."""
    format = decoding.format
    if format.kind == "dense":
        values = blocks.view(getattr(torch, format.dtype))
    else:
        values = blocks.new_empty((*blocks.shape[:-1], format.block), dtype=torch.float32)
        decode.decode(format, {"blocks": blocks}, values, backend)
    return _fixed_up(values.float(), decoding.fixup) if decoding.fixup else values


def _fixed_up(values: Tensor, fixup: Fixup) -> Tensor:
    match fixup.kind:
        case "minus one":
            return values - 1
        case "log of minus":  # in float64, so that every device rounds to the same float32
            return values.double().neg().log().float()
        case "scale":
            return values * fixup.factor


def assign(out: Tensor, values: Tensor) -> None:
    """`out.copy_(values)`, rounding once."""
    if values.dtype == torch.float64 and out.itemsize < 4:
        # torch would round to float32 first. Rounding that step to odd makes it harmless.
        near = values.float()
        toward_zero = near.view(torch.int32) - (near.abs() > values.abs()).int()
        values = (toward_zero | (near != values)).view(torch.float32)
    out.copy_(values)


def _place_scaled(decoding: Decoding, job: Job, codes: Tensor, destination: Tensor, sides: Tensor) -> bool:
    format = decoding.format
    matrix = job.task.form.matrix
    assert matrix and format.scheme
    tile = tile_of(matrix, job.start, job.iterations)
    raw = [codes]
    for first_matrix, side, own in zip(job.task.sides, matrix.sides, tile.sides, strict=True):
        start = first_matrix + job.box * side.matrix_bytes
        raw.append(sides[start + own.start : start + own.stop])
    parts = {part.name: data.view(DTYPES[part.format]) for part, data in zip(format.parts, raw, strict=True)}
    sizes = [1, tile.rows, tile.columns]
    target = job.target + tile.target * decoding.dtype.itemsize
    out = _view(destination, target, decoding.dtype, sizes, [0, matrix.row_stride, matrix.column_stride])
    roles = decode.by_role(format, parts, out.shape)
    decode_scaled(format.scheme, out, **roles)
    if not _may_have_overflowed(out):
        return False
    exact = out.new_empty(sizes, dtype=torch.float32)
    decode_scaled(format.scheme, exact, **roles)
    return _overflows(exact, out)


def _may_have_overflowed(out: Tensor) -> bool:
    return out.dtype == torch.float16 and not torch.stack(torch.aminmax(out)).isfinite().all()


def _overflows(exact: Tensor, out: Tensor) -> bool:
    """The file may hold infinities of its own."""
    if exact.itemsize == 1:  # torch cannot test FP8 values
        exact = exact.float()
    return bool((exact.isfinite() & out.isinf()).any())
