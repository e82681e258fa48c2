"""Known codes must decode exactly through torch, Triton and the compiled PTX."""

import itertools
import math

import pytest
import torch

from gpuload.benchmarks.synthetic_scaled import SCALED_CASES
from gpuload.formats import Scheme
from gpuload.quant import scaled as twin
from gpuload_kernels.scaled import dequantize_scaled
from scaled_weights import BF16, F16, F32, PAIRED_ROWS, SPECS, check, make, make_flat, ragged

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy, on overflow and NaN

DECODERS = {"torch": twin.decode_scaled, "triton": dequantize_scaled}


@pytest.mark.parametrize(("name", "dtype"), list(zip(SPECS, itertools.cycle([F16, BF16, F32]))), ids=str)
def test_ragged_and_unaligned(name, dtype, backend, device):
    check(DECODERS[backend], make(SPECS[name], ragged(SPECS[name])), dtype, device, shift=1)


@pytest.mark.parametrize("name", SPECS)
def test_smallest_weight(name, backend, device):
    spec = SPECS[name]
    rows = 8 if spec.packing == "awq" else 2 if spec.code in PAIRED_ROWS else 1
    check(DECODERS[backend], make(spec, (1, rows, 1)), BF16, device)


@pytest.mark.parametrize(
    ("shape", "block", "nested_block", "dtype"),
    [((2, 19, 266), 32, 32, BF16), ((2, 70, 64), 128, 0, F32), ((1, 1, 2), 32, 32, BF16)],
    ids=str,
)
def test_blocks_that_cross_rows(shape, block, nested_block, dtype, backend, device, monkeypatch):
    monkeypatch.setattr(twin, "CPU_CHUNK", 1024)
    monkeypatch.setattr(twin, "DEVICE_CHUNK", 1024)
    check(DECODERS[backend], make_flat(shape, block, nested_block), dtype, device, shift=1)


@pytest.mark.parametrize("shape", [(0, 8, 32), (1, 0, 32), (1, 8, 0)])
def test_empty_weight(shape, backend, device):
    B, N, K = shape
    codes = torch.empty(B, N, K // 8, dtype=torch.int32, device=device)
    scheme = Scheme("uint", 4, "rows", (1, 32))
    scales = torch.empty(B, N, K // 32, device=device)
    DECODERS[backend](scheme, torch.empty(shape, device=device), codes=codes, scales=scales)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4-times", "nvfp4-over"])
def test_every_scale_byte(name, backend, device):
    check(DECODERS[backend], make(SPECS[name], (1, 32, 256)), F32, device)


@pytest.mark.parametrize("name", SCALED_CASES)
def test_synthetic_cases_decode_to_their_reference(name, backend, device):
    format, stored, weight = SCALED_CASES[name](144, 256, torch.Generator().manual_seed(0))
    assert format.name in name
    assert len(weight.unique()) > 30
    parts = {part.role: stored[part.name] for part in format.parts}
    check(DECODERS[backend], (format.scheme, parts, weight), BF16, device)


def test_kernels_refuse_what_they_would_misread():
    scheme, parts, weight = make(SPECS["int8"], (1, 4, 4))
    with pytest.raises(ValueError, match="contiguous"):
        dequantize_scaled(scheme, weight.mT, **parts)
    with pytest.raises(ValueError, match="limit"):
        dequantize_scaled(scheme, torch.empty(1, 1, 2**31, device="meta"), **parts)


# A variant takes seconds to compile, so these are the fewest that reach every branch of both kernels.
BENCHMARKED = {"awq": 14, "gptq4-v1": 17, "fp8-block": 14}  # the most instructions an element
ALIGNED = [(name, BF16) for name in BENCHMARKED] + [
    ("gptq2-v1", F16),
    ("mxfp4", F32),
    ("nvfp4-over", F32),
    ("int8", BF16),
    ("nvfp4-paired-rows", BF16),
    ("int4-paired-rows", F16),
]
UNALIGNED = [("gptq3-v1", F16), ("int4-act-order", BF16)]


@pytest.mark.compiled
@pytest.mark.parametrize(("name", "dtype"), ALIGNED + UNALIGNED, ids=str)
def test_compiled_code_is_exact_and_lean(name, dtype, ptx_run):
    aligned = (name, dtype) in ALIGNED
    with ptx_run.emulated() as launches:
        shape = (2, 144, 288) if aligned else ragged(SPECS[name])
        check(dequantize_scaled, make(SPECS[name], shape), dtype, shift=0 if aligned else 1)
    [launch] = launches
    cost = launch.cost(16 * 256 if SPECS[name].packing == "rows" else 64 * 128)
    print(name, cost)  # shown by `pytest -s`
    assert cost.spills == 0
    assert cost.instructions <= BENCHMARKED.get(name, math.inf)
    assert cost.store_bits == ({128} if aligned else {16})


@pytest.mark.compiled
def test_compiled_table_codes_are_exact_and_lean(ptx_run):
    with ptx_run.emulated() as launches:
        check(dequantize_scaled, make_flat((2, 48, 288), 64, 256), BF16)
    cost = launches[0].cost(16 * 256)
    print(cost)
    assert (cost.spills, cost.store_bits) == (0, {128})


@pytest.mark.compiled
@pytest.mark.parametrize("name", ["gptq4-v1", "fp8-block", "e5m2"])
def test_compiles_for_sm_80(name, ptx_run):
    scheme, parts, weight = make(SPECS[name], (1, 16, 32))
    with ptx_run.emulated(execute=False, arch=80) as launches:
        dequantize_scaled(scheme, weight.bfloat16(), **parts)
    assert launches[0].cost(1).spills == 0


def blank(spec, shape, device="cpu"):
    """An output and parts of any size, as untouched memory; `shape` is a multiple of (1, 128, 128)."""
    scheme, parts, _ = make(spec._replace(groups=False), (1, 128, 128))
    B, *sides = shape
    down, across = (side // 128 for side in (sides if spec.packing == "rows" else reversed(sides)))
    parts = {r: p.new_empty(B, p.shape[1] * down, p.shape[2] * across, device=device) for r, p in parts.items()}
    if spec.groups:
        parts["groups"] = torch.zeros(B, 1, shape[2], dtype=torch.int32, device=device)
    return scheme, torch.empty(shape, dtype=BF16, device=device), parts


@pytest.mark.compiled
@pytest.mark.parametrize("name", BENCHMARKED)
def test_a_model_needs_one_variant(name, compile_only):
    with compile_only(90) as kernels:
        for shape in [(1, 4096, 4096), (1, 128, 11008), (8, 768, 2048), (1, 2048, 128)]:
            scheme, out, parts = blank(SPECS[name], shape)
            dequantize_scaled(scheme, out, **parts)
    assert len({kernel.hash for kernel in kernels}) == 1


@pytest.mark.compiled
@pytest.mark.parametrize("name", BENCHMARKED)
@pytest.mark.parametrize("shape", [(1, 2**16 + 128, 2**15), (130, 4096, 4096)])
def test_offsets_past_2_to_the_31(name, shape, ptx_run):
    """Only the last program runs, so only a corner of each tensor is ever touched."""
    scheme, out, parts = blank(SPECS[name], shape)
    _, corner, weight = make(SPECS[name]._replace(groups=False), (1, 128, 128))
    for role, part in corner.items():
        parts[role][-1:, -part.shape[1] :, -part.shape[2] :] = part
    if "groups" in parts:
        parts["groups"][-1] = shape[2] // 128 - 1
    with ptx_run.emulated(last_program_only=True):
        dequantize_scaled(scheme, out, **parts)
    torch.testing.assert_close(out[-1, -16:, -128:], weight[0, -16:].bfloat16(), rtol=0, atol=0, equal_nan=True)
