"""One job at a time through torch: the CPU's way, and a GPU's for what no table kernel does."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from gpuload.lazy import Fixup
from gpuload.quant import decode
from gpuload.quant.backends import KERNEL_DTYPES
from gpuload.quant.scaled import decode_scaled
from gpuload.runtime.devices import DTYPES
from gpuload.transfer.plan.batches import SCALES
from gpuload.transfer.plan.forms import NO_LOOP, STACKED_COPY, Decoding
from gpuload.transfer.plan.matrices import tile_of
from gpuload.transfer.plan.windows import STAGED, Job

_SCRATCH_VALUES = 1 << 21  # decoded at once, where the result cannot be written in place


def place(decoding: Decoding, job: Job, tensors: Mapping[int, Tensor], backend: str) -> bool:
    """Decode a job into its destination. Returns whether a finite value overflowed float16."""
    form = job.transfer.form
    staged = tensors[STAGED][job.staged_offset : job.staged_offset + job.iterations * form.nbytes]
    destination = tensors[job.transfer.destination]
    if form.matrix:
        return _place_scaled(decoding, job, staged, destination, tensors[SCALES])
    offset = job.destination_offset + job.start * form.outer.stride
    if decoding is STACKED_COPY:  # Triton turned out not to work after the plan was made
        _view(destination, offset, torch.uint8, staged.shape, [1]).copy_(staged)
        return False

    format = decoding.format
    over_blocks = [form.outer._replace(size=job.iterations), *form.inner]
    in_block = form.in_block or [NO_LOOP]
    loops = [*over_blocks, *in_block]
    sizes = [loop.size for loop in loops]
    strides = [loop.stride // decoding.dtype.itemsize for loop in loops]
    all_out = _view(destination, offset, decoding.dtype, sizes, strides)
    all_blocks = staged.view(*sizes[: len(over_blocks)], format.block_bytes)

    needs_only_decoding = format.kind == "blocks" and len(in_block) == 1 and not decoding.fixup
    overflowed = False
    for blocks, out in _slices(all_blocks, all_out):
        if needs_only_decoding and out.dtype in KERNEL_DTYPES and out.is_contiguous():
            decode.decode(format, {"blocks": blocks}, out, backend)
        else:
            assign(out, _decode_exactly(decoding, blocks, backend).view(out.shape))
        if _may_have_overflowed(out):
            overflowed |= has_overflowed(out, _decode_exactly(decoding, blocks, backend).view(out.shape))
    return overflowed


def _view(tensor: Tensor, byte: int, dtype: torch.dtype, sizes: Sequence[int], strides: Sequence[int]) -> Tensor:
    """Any dtype's view of a tensor's memory, from one of its bytes."""
    byte_in_storage = int(tensor.storage_offset()) * tensor.itemsize + byte
    view = torch.empty(0, dtype=dtype, device=tensor.device)
    return view.set_(tensor.untyped_storage(), byte_in_storage // dtype.itemsize, sizes, strides)


def _slices(blocks: Tensor, out: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Cut the blocks and their output alike, so that no slice needs much scratch memory."""
    if out.numel() <= _SCRATCH_VALUES:
        yield blocks, out
    elif len(out) == 1:
        yield from _slices(blocks[0], out[0])
    else:
        count = max(_SCRATCH_VALUES // out[0].numel(), 1)
        for some_blocks, some_out in zip(blocks.split(count), out.split(count), strict=True):
            yield from _slices(some_blocks, some_out)


def _decode_exactly(decoding: Decoding, blocks: Tensor, backend: str) -> Tensor:
    """The values before they are rounded."""
    format = decoding.format
    if format.kind == "dense":
        values = blocks.view(getattr(torch, format.dtype))
    else:
        values = blocks.new_empty((*blocks.shape[:-1], format.block), dtype=torch.float32)
        decode.decode(format, {"blocks": blocks}, values, backend)
    if decoding.fixup:
        return _apply_fixup(values.float(), decoding.fixup)
    return values


def _apply_fixup(values: Tensor, fixup: Fixup) -> Tensor:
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
        values = _round_to_odd(values)  # torch would round to the nearest float32 first, and then again
    out.copy_(values)


def _round_to_odd(values: Tensor) -> Tensor:
    """float64 as float32, cut toward zero and with its last bit set if that lost anything.

    Rounding the result to a narrower dtype gives what rounding `values` would.
    """
    nearest = values.float()
    rounded_away_from_zero = nearest.abs() > values.abs()
    truncated_bits = nearest.view(torch.int32) - rounded_away_from_zero.int()
    is_inexact = nearest != values
    return (truncated_bits | is_inexact).view(torch.float32)


def _place_scaled(decoding: Decoding, job: Job, codes: Tensor, destination: Tensor, slot: Tensor) -> bool:
    """`codes` and `slot`, which holds the batch's scales, are flat bytes."""
    format = decoding.format
    matrix = job.transfer.form.matrix
    assert matrix and format.scheme
    tile = tile_of(matrix, job.start, job.iterations)
    raw = [codes]
    for scale_offset, part, tile_bytes in zip(job.transfer.scale_offsets, matrix.scales, tile.scales, strict=True):
        start = scale_offset + job.box * part.matrix_bytes
        raw.append(slot[start + tile_bytes.start : start + tile_bytes.stop])
    parts = {part.name: data.view(DTYPES[part.format]) for part, data in zip(format.parts, raw, strict=True)}

    sizes = [1, tile.rows, tile.columns]
    offset = job.destination_offset + tile.corner * decoding.dtype.itemsize
    out = _view(destination, offset, decoding.dtype, sizes, [0, matrix.row_stride, matrix.column_stride])
    roles = decode.parts_by_role(format, parts, out.shape)
    decode_scaled(format.scheme, out, **roles)
    if not _may_have_overflowed(out):
        return False
    exact = out.new_empty(sizes, dtype=torch.float32)
    decode_scaled(format.scheme, exact, **roles)
    return has_overflowed(out, exact)


def _may_have_overflowed(out: Tensor) -> bool:
    """A cheap first look, which needs no tensor of the size of `out`."""
    if out.dtype != torch.float16 or not out.numel():
        return False
    extremes = torch.stack(torch.aminmax(out))
    return not extremes.isfinite().all()


def has_overflowed(out: Tensor, exact: Tensor) -> bool:
    """Whether rounding `exact` into `out` made a value infinite. `exact` may hold infinities of its own."""
    if not _may_have_overflowed(out):
        return False
    if exact.itemsize == 1:  # torch cannot test FP8 values
        exact = exact.float()
    return bool((exact.isfinite() & out.isinf().to(exact.device)).any())
