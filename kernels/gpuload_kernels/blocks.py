"""GGUF blocks to floats: the table of types, the kernels that frame their decoders, and their launchers."""

import math

import gguf
import numpy as np
import torch
import triton
import triton.language as tl

from gpuload_kernels import linear, lookup, tables
from gpuload_kernels.launching import launching
from gpuload_kernels.rounding import rounded
from gpuload_kernels.tables import CODEBOOK, SOURCE, find_job, find_tile, store_rounded

# Four rows a thread. Chosen from the machine code, not from timings: bench/dequant_sweep.py ranks the alternatives.
ROWS, WARPS = 512, 4
OUTPUTS = (torch.float32, torch.float16, torch.bfloat16)

DECODERS = {
    "Q1_0": linear.q1_0,
    "Q2_0": linear.q2_0,
    "Q4_0": linear.q4_0,
    "Q4_1": linear.q4_1,
    "Q5_0": linear.q5_0,
    "Q5_1": linear.q5_1,
    "Q8_0": linear.q8_0,
    "Q2_K": linear.q2_k,
    "Q3_K": linear.q3_k,
    "Q4_K": linear.q4_k,
    "Q5_K": linear.q5_k,
    "Q6_K": linear.q6_k,
    "TQ1_0": linear.tq1_0,
    "TQ2_0": linear.tq2_0,
    "IQ1_S": lookup.iq1_s,
    "IQ1_M": lookup.iq1_m,
    "IQ2_XXS": lookup.iq2_xxs,
    "IQ2_XS": lookup.iq2_xs,
    "IQ2_S": lookup.iq2_s,
    "IQ3_XXS": lookup.iq3_xxs,
    "IQ3_S": lookup.iq3_s,
    "IQ4_NL": lookup.iq4_nl,
    "IQ4_XS": lookup.iq4_xs,
    "MXFP4": lookup.mxfp4,
    "NVFP4": lookup.nvfp4,
}
_KNOWN_SIZES = {kind.name: sizes for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
_KNOWN_SIZES |= {"Q1_0": (128, 18), "Q2_0": (64, 18)}  # newer than gguf 0.19
SIZES = {name: _KNOWN_SIZES[name] for name in DECODERS}

_codebooks: dict[tuple[str, torch.device], torch.Tensor | None] = {}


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
    """Decode `count` blocks. A row of the tile is 16 bytes of output, which one thread stores at once."""
    LANES: tl.constexpr = 128 // out.dtype.element_ty.primitive_bitwidth
    TILE_BLOCKS: tl.constexpr = ROWS * LANES // BLOCK
    # Only the tile's base needs 64 bits.
    first = tl.program_id(0).to(tl.int64) * TILE_BLOCKS
    last = tl.minimum(count - first, TILE_BLOCKS).to(tl.int32) - 1
    start = tl.arange(0, ROWS)[:, None] * LANES
    lane = tl.arange(0, LANES)[None, :]
    # Rows past the end decode the last block again, so that no load needs a mask.
    block = blocks + first * BLOCK_BYTES + tl.minimum(start // BLOCK, last) * BLOCK_BYTES
    values = DECODER(block, start % BLOCK, lane, codebook)
    tl.store(out + first * BLOCK + (start + lane), rounded(values, out.dtype.element_ty), mask=start // BLOCK <= last)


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
    """The same tile, wherever a table says. ALIGNED promises runs that are contiguous and start on 16 bytes."""
    LANES: tl.constexpr = 128 // wanted.primitive_bitwidth
    row, tile = find_job(table, jobs)
    before, count, target, step = find_tile(row, tile, ROWS * LANES, wanted)
    blocks = (tl.load(row + SOURCE) + before // BLOCK * BLOCK_BYTES).to(tl.pointer_type(tl.uint8))
    codebook = tl.multiple_of(tl.load(row + CODEBOOK).to(tl.pointer_type(tl.int8)), 16)

    last = count // BLOCK - 1
    start = tl.arange(0, ROWS)[:, None] * LANES
    lane = tl.arange(0, LANES)[None, :]
    values = DECODER(blocks + tl.minimum(start // BLOCK, last) * BLOCK_BYTES, start % BLOCK, lane, codebook)
    out = target.to(tl.pointer_type(wanted))
    pointers = tl.multiple_of(out, 16) + (start + lane) if ALIGNED else out + (start + lane) * step
    store_rounded(row, pointers, values, start // BLOCK <= last)


def table_kernel(format: str, wanted: torch.dtype, aligned: bool, device: torch.device) -> tables.RunsKernel:
    """Its jobs' sources must be aligned to the words that the type's decoder loads; 4 bytes suit all."""
    constants = (tables.FLOATS[wanted], aligned, DECODERS[format], *SIZES[format], ROWS)
    launcher = tables.Launcher(_table_kernel, constants, device, num_warps=WARPS, enable_fp_fusion=True)
    codebook = device_codebook(format, device)
    return tables.RunsKernel(launcher, ROWS * 16 // wanted.itemsize, 0 if codebook is None else codebook.data_ptr())


def dequantize(format: str, blocks: torch.Tensor, out: torch.Tensor) -> None:
    """Decode GGUF blocks into `out`, on the current stream of their device.

    `format` is a type's name, such as "Q4_K". `blocks` is flat uint8. `out` is contiguous float32, float16 or
    bfloat16, of any shape. The result is that of `gguf.quants.dequantize`, rounded once.
    """
    _validate(format, blocks, out)
    if blocks.numel():
        launch(format, blocks, out)


def launch(format: str, blocks: torch.Tensor, out: torch.Tensor, rows: int = ROWS, warps: int = WARPS) -> None:
    """`dequantize` without its checks, for at least one block."""
    block, block_bytes = SIZES[format]
    if blocks.data_ptr() % math.gcd(block_bytes, 4):
        blocks = blocks.clone()  # decoders load whole words, and a copy costs less than compiling a bytewise variant
    count = blocks.numel() // block_bytes
    grid = (-(-out.nbytes // (16 * rows)),)
    with launching((format, out.dtype), out):
        dequantize_kernel[grid](
            *(blocks, out, device_codebook(format, out.device), count, DECODERS[format], block, block_bytes, rows),
            num_warps=warps,
            enable_fp_fusion=True,
        )


def device_codebook(format: str, device: torch.device) -> torch.Tensor | None:
    """It is never freed, since kernels hold its address."""
    if (format, device) not in _codebooks:
        _codebooks.setdefault((format, device), _uploaded_codebook(format, device))
    return _codebooks[format, device]


def _uploaded_codebook(format: str, device: torch.device) -> torch.Tensor | None:
    if format in ("Q1_0", "Q2_0"):
        return None
    reference = getattr(gguf.quants, "IQ4_NL" if format == "IQ4_XS" else format)
    reference.init_grid()
    entries = getattr(reference, "kvalues", reference.grid)
    # A blocking copy: it is complete before another stream can see the tensor.
    return None if entries is None else torch.from_numpy(np.array(entries, np.int8).ravel()).to(device)


def _validate(format: str, blocks: torch.Tensor, out: torch.Tensor) -> None:
    if format not in DECODERS:
        raise ValueError(f"cannot decode {format}: the types with a decoder are {', '.join(DECODERS)}")
    if not isinstance(blocks, torch.Tensor) or not isinstance(out, torch.Tensor):
        raise ValueError(f"blocks and out must be tensors, not {type(blocks).__name__} and {type(out).__name__}")
    if blocks.dtype != torch.uint8:
        raise ValueError(f"blocks must be uint8, not {blocks.dtype}")
    if blocks.ndim != 1 or not blocks.is_contiguous():
        raise ValueError(f"blocks must be flat and contiguous, not {_geometry(blocks)}")
    if out.dtype not in OUTPUTS:
        raise ValueError(f"out must be float32, float16 or bfloat16, not {out.dtype}")
    if not out.is_contiguous():
        raise ValueError(f"out must be contiguous, not {_geometry(out)}")
    if blocks.device != out.device:
        raise ValueError(f"blocks are on {blocks.device}, but out is on {out.device}")
    block, block_bytes = SIZES[format]
    count, extra = divmod(blocks.numel(), block_bytes)
    if extra:
        raise ValueError(f"{blocks.numel()} bytes are not a whole number of {block_bytes}-byte {format} blocks")
    if out.numel() != count * block:
        raise ValueError(f"{count} {format} blocks hold {count * block} values, but out has shape {tuple(out.shape)}")


def _geometry(tensor: torch.Tensor) -> str:
    return f"of shape {tuple(tensor.shape)} with strides {tensor.stride()}"
