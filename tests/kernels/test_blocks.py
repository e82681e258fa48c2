"""GGUF blocks decode to the bits that gguf.quants gives, rounded once, whichever way they run."""

import math
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import torch

import gpuload_kernels
from gpuload.benchmarks.synthetic_blocks import random_blocks
from gpuload.formats import DECODABLE
from gpuload_kernels import blocks as kernels
from quant.block_checks import assert_same_bits, by_torch, check, hard_blocks, reference

pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered:RuntimeWarning")

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
every_type = pytest.mark.parametrize("name", DECODABLE)
# For the costly checks: one type of each kind always, and the rest with the slow tests.
every_type_if_slow = pytest.mark.parametrize(
    "name",
    [name if name in ("Q4_0", "Q4_K", "IQ3_S") else pytest.param(name, marks=pytest.mark.slow) for name in DECODABLE],
)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def real_blocks(path):
    """All the blocks of each quantized type in a file."""
    by_type = defaultdict(list)
    for tensor in gguf.GGUFReader(path).tensors:
        if (name := tensor.tensor_type.name) in DECODABLE:
            by_type[name].append(tensor.data.reshape(-1, DECODABLE[name].block_bytes))
    assert by_type
    return {name: np.concatenate(parts) for name, parts in by_type.items()}


@pytest.fixture(params=["IQ1_M", "IQ2_M", "IQ3_XXS", "Q2_K", "Q4_K_M"])
def real(request, shared):
    return real_blocks(shared / "data/models/llama" / f"{request.param}.gguf")


@pytest.fixture
def decode(backend):
    return gpuload_kernels.dequantize if backend == "triton" else by_torch


def test_the_kernels_cover_the_decodable_types():
    sizes = {name: (kind.values, kind.nbytes) for name, kind in kernels.TYPES.items()}
    assert sizes == {name: (format.block, format.block_bytes) for name, format in DECODABLE.items()}
    # A thread's 8 values lie in one block, and the matmul's shortest step is whole blocks.
    assert all(kind.values % 8 == 0 and 256 % kind.values == 0 for kind in kernels.TYPES.values())


@every_type
@every_dtype
def test_exact(decode, device, name, dtype):
    check(decode, name, hard_blocks(name), dtype, device)


@every_type
def test_source_at_an_odd_address(decode, device, name):
    check(decode, name, random_blocks(name, 3), torch.bfloat16, device, source_offset=1)


@every_dtype
@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "IQ3_S"])
def test_unaligned_out(decode, device, name, dtype):
    check(decode, name, random_blocks(name, 3), dtype, device, out_offset=1)


@pytest.mark.parametrize("count", [1, 127, 128, 129, 256])
def test_counts_around_a_tile(decode, device, count):
    check(decode, "Q4_0", random_blocks("Q4_0", count), torch.bfloat16, device)


@pytest.mark.parametrize("name", ["Q4_K", "IQ2_S"])
@pytest.mark.parametrize("shape", [(0,), (0, 256), (4, 0)])
def test_empty(decode, device, name, shape):
    blocks = torch.empty(0, dtype=torch.uint8, device=device)
    assert decode(name, blocks, torch.empty(shape, device=device)) is None


def test_out_may_have_any_shape(decode, device):
    blocks = random_blocks("Q6_K", 3)
    out = torch.zeros(2, 128, 3, device=device)
    decode("Q6_K", torch.from_numpy(blocks).view(-1).to(device), out)
    assert_same_bits(out, reference("Q6_K", blocks, torch.float32).view(out.shape))


def test_many_threads(decode, device, monkeypatch):
    monkeypatch.setattr("gpuload_kernels.block_types.uploaded_codebooks", {})
    monkeypatch.setattr("gpuload_kernels.launching.compiled_variants", set())

    def work(seed):
        name = ("IQ2_XS", "Q4_K")[seed % 2]
        with torch.cuda.stream(torch.cuda.Stream(device) if device.type == "cuda" else None):
            check(decode, name, random_blocks(name, 9, seed), torch.bfloat16, device)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


def test_real_files(decode, backend, device, real):
    if backend == "triton" and device.type == "cpu":
        # The interpreter's time goes by programs, not values.
        def decode(name, blocks, out):
            kernels.launch(name, blocks, out, rows=1 << 15)

    for name, blocks in real.items():
        check(decode, name, blocks, torch.bfloat16, device)


@every_type
def test_random_blocks_are_tame_and_seeded(name):
    blocks = random_blocks(name, 300, seed=1)
    values = reference(name, blocks, torch.float32)
    assert values.abs().max() < 64 and values.count_nonzero() > values.numel() / 2
    assert np.array_equal(blocks, random_blocks(name, 300, seed=1))
    assert not np.array_equal(blocks, random_blocks(name, 300, seed=2))


BLOCKS, OUT = torch.zeros(36, dtype=torch.uint8), torch.zeros(2, 32)


@pytest.mark.parametrize(
    ("name", "blocks", "out", "message"),
    [
        ("Q8_1", BLOCKS, OUT, "cannot decode Q8_1: .* Q4_0"),
        ("Q4_0", BLOCKS.numpy(), OUT, "must be tensors, not ndarray"),
        ("Q4_0", BLOCKS, None, "must be tensors, not Tensor and NoneType"),
        ("Q4_0", BLOCKS.char(), OUT, "must be uint8, not torch.int8"),
        ("Q4_0", BLOCKS.view(2, 18), OUT, r"flat and contiguous, not of shape \(2, 18\)"),
        ("Q4_0", BLOCKS[::2], OUT[0], r"flat and contiguous, .* strides \(2,\)"),
        ("Q4_0", BLOCKS[1:], OUT, "35 bytes are not a whole number of 18-byte Q4_0 blocks"),
        ("Q4_0", BLOCKS, OUT[0], r"hold 64 values, but out has shape \(32,\)"),
        ("Q4_0", BLOCKS[:0], OUT, "hold 0 values"),
        ("Q4_0", BLOCKS, OUT.double(), "not torch.float64"),
        ("Q4_0", BLOCKS, OUT.T, "out must be contiguous"),
        ("Q4_0", BLOCKS, OUT.to("meta"), "blocks are on cpu, but out is on meta"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(name, blocks, out, message, monkeypatch):
    monkeypatch.delattr(kernels, "launch")
    with pytest.raises(ValueError, match=message):
        gpuload_kernels.dequantize(name, blocks, out)


def test_a_freed_out_is_refused_and_a_write_is_counted(triton_device):
    blocks = torch.zeros(18, dtype=torch.uint8, device=triton_device)
    out = torch.empty(32, device=triton_device)
    gpuload_kernels.dequantize("Q4_0", blocks, out)
    assert out._version == 1
    out.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has been freed"):
        gpuload_kernels.dequantize("Q4_0", blocks, out)


# Past 2^32 values, and past 2^31 bytes of source.
FAR_BLOCKS = (1 << 32) // 32


def check_far_end(allocate):
    tail = random_blocks("Q4_0", 5)
    blocks, out = allocate((FAR_BLOCKS + 5) * 18, torch.uint8), allocate((FAR_BLOCKS + 5) * 32, torch.bfloat16)
    blocks[-tail.size :] = torch.from_numpy(tail).view(-1)
    out[-160:] = math.nan
    gpuload_kernels.dequantize("Q4_0", blocks, out)
    assert_same_bits(out[-160:], reference("Q4_0", tail, torch.bfloat16).view(-1))


def test_far_end(triton_device, sparse, monkeypatch):
    if triton_device.type == "cuda":
        if torch.cuda.mem_get_info(triton_device)[0] < 11 << 30:
            pytest.skip("needs 11 GiB of device memory")
        return check_far_end(lambda size, dtype: torch.empty(size, dtype=dtype, device=triton_device))

    from triton.runtime.interpreter import interpreter_builder

    run = kernels.dequantize_kernel.run

    def last_program_only(*args, grid, **kwargs):
        last = (grid[0] - 1, 0, 0)
        monkeypatch.setattr(
            interpreter_builder, "set_grid_idx", lambda *_: vars(interpreter_builder).update(grid_idx=last)
        )
        run(*args, grid=(1,), **kwargs)

    monkeypatch.setattr(kernels.dequantize_kernel, "run", last_program_only)
    check_far_end(sparse)


@pytest.mark.compiled
class TestCompiled:
    @every_type
    def test_every_type_compiles(self, compile_only, name):
        format = DECODABLE[name]
        with compile_only(90) as compiled:
            blocks = torch.zeros(format.block_bytes, dtype=torch.uint8)
            gpuload_kernels.dequantize(name, blocks, torch.empty(format.block, dtype=torch.bfloat16))
        assert ".target sm_90" in compiled[0].asm["ptx"]

    @every_type_if_slow
    @pytest.mark.parametrize("arch", [80, 90])
    def test_every_dtype_compiles(self, compile_only, name, arch):
        format = DECODABLE[name]
        blocks = torch.zeros(format.block_bytes, dtype=torch.uint8)
        with compile_only(arch) as compiled:
            for dtype in DTYPES:
                gpuload_kernels.dequantize(name, blocks, torch.empty(format.block, dtype=dtype))
        assert [f".target sm_{arch}" in kernel.asm["ptx"] for kernel in compiled] == [True] * 3

    def test_one_variant_whatever_the_count_or_source(self, compile_only, sparse):
        blocks, out = sparse((1 << 31) * 18, torch.uint8), sparse((1 << 31) * 32, torch.bfloat16)
        with compile_only(90) as compiled:
            for offset, count in [(0, 1), (0, 16), (18, 77), (1, 3), (0, 1 << 31)]:
                gpuload_kernels.dequantize("Q4_0", blocks[offset : offset + 18 * count], out[: 32 * count])
        assert len(compiled) == 5 and len(set(map(id, compiled))) == 1

    @every_type_if_slow
    @every_dtype
    def test_exact(self, ptx_run, name, dtype):
        with ptx_run.emulated():
            check(gpuload_kernels.dequantize, name, hard_blocks(name, 4096 * 4 + 3 * 256), dtype)

    @every_type
    @pytest.mark.parametrize("offset", [1, 2, 4])
    def test_misaligned_source(self, ptx_run, name, offset):
        with ptx_run.emulated():
            check(gpuload_kernels.dequantize, name, random_blocks(name, 3), torch.bfloat16, source_offset=offset)

    @pytest.mark.parametrize(
        ("name", "dtype"), [("Q4_0", torch.float16), ("Q4_K", torch.bfloat16), ("IQ3_S", torch.float32)]
    )
    def test_unaligned_out(self, ptx_run, name, dtype):
        with ptx_run.emulated():
            check(gpuload_kernels.dequantize, name, hard_blocks(name), dtype, out_offset=1)

    def test_real_files(self, ptx_run, real):
        with ptx_run.emulated():
            for name, blocks in real.items():
                check(gpuload_kernels.dequantize, name, blocks, torch.bfloat16)

    def test_far_end(self, ptx_run, sparse):
        with ptx_run.emulated(last_program_only=True):
            check_far_end(sparse)

    @every_type
    def test_machine_code(self, ptx_run, name):
        format = DECODABLE[name]
        blocks, out = torch.zeros(format.block_bytes, dtype=torch.uint8), torch.empty(format.block).bfloat16()
        with ptx_run.emulated(execute=False) as launches:
            gpuload_kernels.dequantize(name, blocks, out)
        cost = launches[0].cost(elements_per_program=kernels.ROWS * 8)
        print(name, cost)
        assert (cost.spills, cost.shared_bytes, cost.store_bits) == (0, 0, {128})
        assert cost.instructions <= (16 if name in ("Q4_0", "Q4_K") else 22)
