"""The matmul on the CUDA cores agrees with float64, whichever way it runs."""

import math

import pytest
import torch

from files import randn
from gpuload.benchmarks.synthetic_blocks import random_blocks, reference_values
from gpuload.formats import DECODABLE
from gpuload_kernels.matmul import cuda_cores, plans

LEANEST = ("Q4_0", "Q4_K", "Q6_K", "Q8_0")  # the common types, whose machine code has a tighter limit

every_type = pytest.mark.parametrize("name", DECODABLE)


def operands(name, *shape, device="cpu"):
    blocks = random_blocks(name, math.prod(shape) // DECODABLE[name].block)
    values = torch.from_numpy(reference_values(name, blocks))
    return torch.from_numpy(blocks).view(*shape[:-1], -1).to(device), values.view(shape).double()


def multiply(name, x, blocks, bias=None, ends=None):
    return plans.multiply(name, (*blocks.shape[:-1], x.shape[-1]), {"codes": blocks}, x, bias, ends, "cuda cores")


def assert_near(got, exact):
    """Within 1e-5 of the largest value, and then rounded once."""
    rounding = 0 if got.dtype == torch.float32 else torch.finfo(got.dtype).eps / 2
    torch.testing.assert_close(got.cpu().double(), exact, rtol=rounding, atol=1e-5 * float(exact.abs().max()))


def check(name, tokens, rows, columns, dtype=torch.float32, device="cpu"):
    blocks, weight = operands(name, rows, columns, device=device)
    x = randn(tokens, columns, dtype=dtype)
    bias = (randn(rows, seed=1) * weight.std()).to(dtype)
    got = multiply(name, x.to(device), blocks, bias.to(device))
    assert got.dtype == dtype
    assert_near(got, x.double() @ weight.T + bias.double())


def odd_columns(name):
    """More than one iteration, and a ragged last one where the block allows it."""
    block = DECODABLE[name].block
    return 256 + block


@every_type
def test_every_type(name, triton_device):
    check(name, 1, 3, odd_columns(name), device=triton_device)


@pytest.mark.slow
@every_type
def test_every_type_with_padded_tokens_rows_and_columns(name, triton_device):
    check(name, 3, 7, 2048 - DECODABLE[name].block, device=triton_device)


SIZES = [(2, 5, 32), (3, 1, 1024 + 992), (8, 4, 512 + 480)]


@pytest.mark.parametrize(
    ("size", "dtype"), list(zip(SIZES, [torch.float16, torch.float32, torch.bfloat16], strict=True))
)
def test_sizes_and_dtypes(size, dtype, triton_device):
    check("Q4_0", *size, dtype, triton_device)


def test_operands_at_any_address_and_stride(triton_device):
    blocks, weight = operands("Q4_1", 3, 64, device=triton_device)
    shifted = torch.cat([blocks.new_zeros(1), blocks.view(-1)])[1:].view_as(blocks)
    values = randn(200).to(triton_device)
    for x in values[:64], values[1:65], values[:128:2]:  # later calls launch the compiled kernel directly
        bias = values[1:7:2]
        assert_near(multiply("Q4_1", x, shifted, bias), weight @ x.cpu().double() + bias.cpu())


def test_padded_columns_do_not_turn_infinity_into_nan(triton_device):
    blocks = torch.tensor([[0x00, 0x7C] + [1] * 32], dtype=torch.uint8, device=triton_device)
    assert multiply("Q8_0", torch.ones(32, device=triton_device), blocks).tolist() == [float("inf")]


def test_a_stack_of_matrices(triton_device):
    blocks, weight = operands("Q5_0", 2, 5, 96, device=triton_device)
    x = randn(2, 2, 96)
    assert_near(multiply("Q5_0", x.to(triton_device), blocks), x.double() @ weight.mT)


def check_experts(device="cpu"):
    blocks, weight = operands("Q8_0", 5, 3, 64, device=device)
    blocks[[0, 2]] = 0xFF  # NaN, in the experts that have no tokens
    x = randn(5, 64)
    ends = torch.tensor([0, 2, 2, 3, 4], dtype=torch.int32, device=device)
    exact = torch.einsum("tk,tnk->tn", x.double(), weight[[1, 1, 3, 4, 4]])
    exact[4] = 0  # no expert has it
    assert_near(multiply("Q8_0", x.to(device), blocks, ends=ends), exact)


def test_tokens_sorted_by_expert(triton_device):
    check_experts(triton_device)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_an_expert_more_than_two_gibibytes_in(triton_device, sparse):
    last, weight = operands("Q8_0", 4, 1024)
    experts = (1 << 31) // last.numel() + 2
    blocks = sparse(experts * last.numel(), torch.uint8).view(experts, *last.shape)
    blocks[-1] = last
    ends = torch.zeros(experts, dtype=torch.int32)
    ends[-1] = 1
    x = randn(1, 1024)
    assert_near(multiply("Q8_0", x, blocks, ends=ends), x.double() @ weight.T)


@pytest.mark.cuda
def test_on_a_device_that_is_not_the_current_one(second_gpu):
    for _ in range(2):
        check("IQ4_NL", 1, 3, 64, device=second_gpu)


@pytest.mark.compiled
class TestCompiled:
    @pytest.mark.parametrize("arch", [75, 80])
    def test_compiles_for_older_gpus(self, compile_only, arch):
        with compile_only(arch) as compiled:
            multiply("IQ3_S", randn(2, 256, dtype=torch.float16), operands("IQ3_S", 1, 256)[0])
        assert f".target sm_{arch}" in compiled[0].asm["ptx"]

    def test_experts(self, ptx_run):
        with ptx_run.emulated():
            check_experts()

    @pytest.mark.parametrize(
        "name", [name if name in LEANEST else pytest.param(name, marks=pytest.mark.slow) for name in DECODABLE]
    )
    def test_values_and_machine_code(self, ptx_run, sass_bound, name):
        with ptx_run.emulated() as launches:
            check(name, 1, 5, 4096 - DECODABLE[name].block, torch.bfloat16)
        cost = launches[0].cost(elements_per_program=cuda_cores.ROWS * 1024)
        in_loop = sum(sass_bound.count(launches[0].kernel, cuda_cores.ROWS * 8).opcodes.values())
        assert cost.spills == 0
        assert in_loop <= (13 if name in LEANEST else 22)

    @pytest.mark.parametrize("name", ["Q4_K", "Q6_K"])
    def test_eight_tokens_do_not_spill(self, ptx_run, name):
        with ptx_run.emulated() as launches:
            check(name, 7, 5, 1024, torch.bfloat16)
        assert launches[0].cost(elements_per_program=1).spills == 0
