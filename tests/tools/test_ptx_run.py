"""The emulator against torch, on the instructions that gpuload's own kernels may not reach, and on planted faults."""

import pytest
import torch
import triton
import triton.language as tl

pytestmark = pytest.mark.compiled


@triton.jit
def multiply(left, right, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, steps):
    rows, columns, inner = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    total = tl.zeros((M, N), tl.float32)
    for step in range(steps):
        a = tl.load(left + rows * K * steps + step * K + inner[None, :])
        b = tl.load(right + (step * K + inner[:, None]) * N + columns)
        total = tl.dot(a, b, total)
    tl.store(out + rows * N + columns, total)


@triton.jit
def copy(source, target, shift, N: tl.constexpr):
    """Promises the compiler an alignment that an odd `shift` breaks."""
    index = tl.multiple_of(shift + tl.arange(0, N), 16)
    tl.store(target + tl.arange(0, N), tl.load(source + index))


@triton.jit
def sine(values):
    tl.store(
        values, tl.inline_asm_elementwise("sin.approx.f32 $0, $1;", "=f,f", [tl.load(values)], tl.float32, True, 1)
    )


@pytest.mark.parametrize(
    ("arch", "dtype", "instruction"), [(80, torch.float16, "mma.sync"), (90, torch.bfloat16, "wgmma.mma_async")]
)
def test_tensor_cores_multiply(ptx_run, arch, dtype, instruction):
    left, right = (torch.randint(-8, 8, shape).to(dtype) for shape in [(64, 96), (96, 32)])
    out = torch.empty(64, 32)
    with ptx_run.emulated(arch=arch) as launches:
        multiply[(1,)](left, right, out, 64, 32, 32, 3)
    assert instruction in launches[0].kernel.asm["ptx"]
    assert torch.equal(out, left.float() @ right.float())


@pytest.mark.parametrize(("shift", "message"), [(3, "misaligned address"), (32, "outside every tensor")])
def test_a_stray_access_is_a_fault(ptx_run, shift, message):
    source, target = torch.arange(1040.0), torch.empty(1024)
    with ptx_run.emulated():
        copy[(1,)](source, target, 16, 1024)
        assert torch.equal(target, source[16:])
        with pytest.raises(ptx_run.Fault, match=message):
            copy[(1,)](source, target, shift, 1024)


def test_an_unknown_instruction_is_named(ptx_run):
    with ptx_run.emulated(), pytest.raises(ptx_run.Unsupported, match=r"sin\.approx"):
        sine[(1,)](torch.ones(1))
