"""GGUF blocks to floats: the kernels that call each type's decoder, and their launchers."""

import torch
import triton
import triton.language as tl

from gpuload_kernels import tables
from gpuload_kernels.block_types import TYPES, device_codebook
from gpuload_kernels.floats import round_to
from gpuload_kernels.launching import launch_guard
from gpuload_kernels.tables import CODEBOOK, SOURCE, find_job, find_tile, store_rounded

# A program decodes a tile. Each of its rows is the widest store that a thread can make.
ROW_BYTES = tl.constexpr(16)
# Four rows a thread. Chosen from the machine code, not from timings: bench/dequant_sweep.py ranks the alternatives.
ROWS = 512
WARPS = 4


@triton.jit
def lanes_of(dtype: tl.constexpr) -> tl.tensor:
    """The numbers of the lanes in a row of that dtype, as [1, lanes]."""
    return tl.arange(0, ROW_BYTES * 8 // dtype.primitive_bitwidth)[None, :]


@triton.jit
def _decode_tile(
    blocks: tl.tensor,
    last_block: tl.tensor,
    codebook: tl.tensor,
    lane: tl.tensor,
    DECODER: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The float32 values from `blocks` on, [ROWS, lanes], their places in the tile, and which rows are wanted."""
    row_start = tl.arange(0, ROWS)[:, None] * lane.shape[1]
    block = row_start // BLOCK
    # Rows past the end decode the last block again, so that no load needs a mask.
    address = blocks + tl.minimum(block, last_block) * BLOCK_BYTES
    values = DECODER(address, row_start % BLOCK, lane, codebook)
    return values, row_start + lane, block <= last_block


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["blocks"])
def dequantize_kernel(
    blocks: tl.tensor,
    out: tl.tensor,
    codebook: tl.tensor,
    count: tl.int64,
    DECODER: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Decode `count` blocks, each of BLOCK values in BLOCK_BYTES bytes, into contiguous `out`."""
    lane = lanes_of(out.dtype.element_ty)
    TILE_BLOCKS: tl.constexpr = ROWS * lane.shape[1] // BLOCK
    # Only the tile's base needs 64 bits.
    blocks_before = tl.program_id(0).to(tl.int64) * TILE_BLOCKS
    last_block = tl.minimum(count - blocks_before, TILE_BLOCKS).to(tl.int32) - 1
    blocks += blocks_before * BLOCK_BYTES

    values, places, is_wanted = _decode_tile(blocks, last_block, codebook, lane, DECODER, BLOCK, BLOCK_BYTES, ROWS)
    tl.store(out + blocks_before * BLOCK + places, round_to(values, out.dtype.element_ty), mask=is_wanted)


@triton.jit(do_not_specialize=["table", "jobs"])
def _table_kernel(
    table: tl.int64,
    jobs: tl.int32,
    wanted: tl.constexpr,
    ALIGNED: tl.constexpr,
    DECODER: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Decode a tile of whichever job in the table this program belongs to, into the dtype `wanted`."""
    lane = lanes_of(wanted)
    job, tile = find_job(table, jobs)
    values_before, count, target, step = find_tile(job, tile, ROWS * lane.shape[1], wanted)
    source = tl.load(job + SOURCE) + (values_before // BLOCK) * BLOCK_BYTES
    blocks = source.to(tl.pointer_type(tl.uint8))
    codebook = tl.multiple_of(tl.load(job + CODEBOOK).to(tl.pointer_type(tl.int8)), 16)

    last_block = count // BLOCK - 1
    values, places, is_wanted = _decode_tile(blocks, last_block, codebook, lane, DECODER, BLOCK, BLOCK_BYTES, ROWS)
    out = target.to(tl.pointer_type(wanted))
    pointers = tl.multiple_of(out, 16) + places if ALIGNED else out + places * step
    store_rounded(job, pointers, values, is_wanted)


def table_kernel(format: str, wanted: torch.dtype, aligned: bool, device: torch.device) -> tables.RunsKernel:
    """Compile the kernel that decodes jobs of one type.

    Args:
        format: A key of `TYPES`. Each job's source must have the type's alignment.
        wanted: The dtype to decode to.
        aligned: A promise that every run is contiguous in its target, and starts on a multiple of 16 bytes.
        device: Where it will be launched.
    """
    kind = TYPES[format]
    constants = (tables.FLOATS[wanted], aligned, kind.decoder, kind.values, kind.nbytes, ROWS)
    launcher = tables.Launcher(_table_kernel, constants, device, num_warps=WARPS, enable_fp_fusion=True)
    codebook = device_codebook(format, device)
    return tables.RunsKernel(
        launcher,
        tile=ROWS * ROW_BYTES.value // wanted.itemsize,
        codebook=0 if codebook is None else codebook.data_ptr(),
    )


def dequantize(format: str, blocks: torch.Tensor, out: torch.Tensor) -> None:
    """Decode GGUF blocks into `out`, on the current stream of their device.

    The result is that of `gguf.quants.dequantize`, rounded once.

    Args:
        format: The name of their type, such as "Q4_K".
        blocks: A flat, contiguous uint8 tensor of whole blocks.
        out: A contiguous float32, float16 or bfloat16 tensor on the same device. It may have any shape that holds
            exactly the blocks' values.

    Raises:
        ValueError: If an argument is wrong. Nothing has been launched.
    """
    _validate(format, blocks, out)
    if blocks.numel():
        launch(format, blocks, out)
        torch.autograd.graph.increment_version(out)


def launch(format: str, blocks: torch.Tensor, out: torch.Tensor, rows: int = ROWS, warps: int = WARPS) -> None:
    """`dequantize` without its checks, for at least one block, in tiles of `rows` rows."""
    kind = TYPES[format]
    if blocks.data_ptr() % kind.alignment:
        blocks = blocks.clone()  # this costs less than compiling a variant that loads single bytes
    count = blocks.numel() // kind.nbytes
    tile_bytes = rows * ROW_BYTES.value
    tiles = (out.nbytes + tile_bytes - 1) // tile_bytes
    with launch_guard((format, out.dtype), out):
        codebook = device_codebook(format, out.device)
        dequantize_kernel[(tiles,)](
            blocks,
            out,
            codebook,
            count,
            kind.decoder,
            kind.values,
            kind.nbytes,
            rows,
            num_warps=warps,
            enable_fp_fusion=True,
        )


def _is_allocated(tensor: torch.Tensor) -> bool:
    """Whether a contiguous tensor still has its memory. FSDP and offloaders free it by resizing the storage."""
    end = tensor.storage_offset() * tensor.itemsize + tensor.nbytes
    return bool(not tensor.numel() or end <= tensor.untyped_storage().nbytes())


def _validate(format: str, blocks: torch.Tensor, out: torch.Tensor) -> None:
    if format not in TYPES:
        raise ValueError(f"cannot decode {format}: the types with a decoder are {', '.join(TYPES)}")
    if not isinstance(blocks, torch.Tensor) or not isinstance(out, torch.Tensor):
        raise ValueError(f"blocks and out must be tensors, not {type(blocks).__name__} and {type(out).__name__}")
    if blocks.dtype != torch.uint8:
        raise ValueError(f"blocks must be uint8, not {blocks.dtype}")
    if blocks.ndim != 1 or not blocks.is_contiguous():
        raise ValueError(f"blocks must be flat and contiguous, not {_geometry(blocks)}")
    if out.dtype not in tables.FLOATS:
        raise ValueError(f"out must be float32, float16 or bfloat16, not {out.dtype}")
    if not out.is_contiguous():
        raise ValueError(f"out must be contiguous, not {_geometry(out)}")
    if blocks.device != out.device:
        raise ValueError(f"blocks are on {blocks.device}, but out is on {out.device}")
    if not _is_allocated(blocks) or not _is_allocated(out):
        raise ValueError("the storage of blocks or of out has been freed")

    kind = TYPES[format]
    count, extra_bytes = divmod(blocks.numel(), kind.nbytes)
    if extra_bytes:
        raise ValueError(f"{blocks.numel()} bytes are not a whole number of {kind.nbytes}-byte {format} blocks")
    values = count * kind.values
    if out.numel() != values:
        raise ValueError(f"{count} {format} blocks hold {values} values, but out has shape {tuple(out.shape)}")


def _geometry(tensor: torch.Tensor) -> str:
    return f"of shape {tuple(tensor.shape)} with strides {tensor.stride()}"
