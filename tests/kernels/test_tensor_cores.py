"""The matmul on the tensor cores agrees with float64, and compiles to the machine code that it was written for."""

import math
import re
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import scaled_weights
from files import randn
from gpuload.benchmarks.synthetic_blocks import random_blocks, reference_values
from gpuload.formats import DECODABLE
from gpuload_kernels.blocks import dequantize
from gpuload_kernels.matmul import gguf_spans, heuristics, plans
from gpuload_kernels.matmul.spec import MatmulSpec
from gpuload_kernels.matmul.tensor_cores import Tile
from scaled_weights import BF16, F16, SPECS, Spec

SCHEMES = {
    **{name: SPECS[name] for name in ("awq", "awq-g32", "awq-ungrouped", "gptq4-v1", "gptq8-v1", "gptq4-no-zeros")},
    **{name: SPECS[name] for name in ("int4", "int4-zeros", "int4-act-order", "uint8-zeros", "int8", "e5m2")},
    **{name: SPECS[name] for name in ("fp8-block", "fp8-tensor", "mxfp4", "nvfp4-times", "nvfp4-over")},
    "gptq4-in-order": SPECS["gptq4-v1"],
    "int4-plain-zeros": Spec("uint", 4, "rows", (1, 48), F16, "int8"),
}
COMMON = ["Q4_0", "Q4_K", "Q6_K", "Q8_0", "IQ4_XS", "awq", "gptq4-v1", "int4-zeros", "fp8-block", "nvfp4-over"]
SMALL = Tile(8, 16, 2)


def common_and_slow(names):
    return [name if name in COMMON else pytest.param(name, marks=pytest.mark.slow) for name in names]


class PackedWeight(NamedTuple):
    format: object
    parts: dict
    values: torch.Tensor

    def multiply(self, x, bias=None, ends=None, tile=SMALL):
        parts = {role: part.to(x.device) for role, part in self.parts.items()}
        return plans.multiply(self.format, tuple(self.values.shape), parts, x, bias, ends, tile).cpu()


def ordinary_scales(shape, dtype, rng):
    is_e8m0 = dtype in (torch.uint8, scaled_weights.E8M0)
    stored = torch.from_numpy(rng.uniform(0.02, 0.2, shape)).to(scaled_weights.E8M0 if is_e8m0 else dtype)
    return stored.view(dtype), stored.float().numpy()


def make(name, *shape):
    """A GGUF type or one of SCHEMES, with finite values."""
    if name in DECODABLE:
        blocks = random_blocks(name, math.prod(shape) // DECODABLE[name].block)
        values = torch.from_numpy(reference_values(name, blocks)).view(shape)
        return PackedWeight(name, {"codes": torch.from_numpy(blocks).clone()}, values)

    spec = SCHEMES[name]._replace(groups=False) if name == "gptq4-in-order" else SCHEMES[name]
    with mock.patch.object(scaled_weights, "random_scales", ordinary_scales):
        scheme, parts, values = scaled_weights.make(spec, (math.prod(shape[:-2]), *shape[-2:]))
    if name == "gptq4-in-order":
        parts["groups"] = (torch.arange(shape[-1], dtype=torch.int32) // 128).repeat(len(values), 1, 1)
    if spec.code in ("e4m3", "e5m2"):
        parts["codes"].view(torch.uint8)[~values.isfinite()] = 0
    return PackedWeight(scheme, parts, values.nan_to_num(0, 0, 0).view(shape))


def tokens(*shape, dtype=BF16, device="cpu"):
    return (randn(*shape) / 64).to(device, dtype)  # small, so that no sum overflows float16


def assert_near(got, x, values, bias=0):
    """No further from float64 than 1.5 times the dense matmul is. `values` has each token's matrix, or one for all."""

    def matmul(weight):
        return (weight.double() @ x.cpu().double()[..., None])[..., 0] + bias

    exact = matmul(values)
    dense = matmul(values.to(x.dtype)).to(x.dtype)
    row_sizes = values.norm(dim=-1).clamp(min=1e-30)  # so that the largest row does not hide the others
    assert got.dtype == x.dtype
    assert ((got - exact) / row_sizes).norm() <= 1.5 * ((dense - exact) / row_sizes).norm()


def check(name, dtype=BF16, device="cpu", tile=SMALL, count=7):
    """Two iterations, with padded rows, columns and tokens, and a warp that has nothing to do."""
    block = DECODABLE[name].block if name in DECODABLE else 64
    rows, columns = 40, 256 * tile.warps + max(block, 64)
    weight = make(name, rows, columns)
    x = tokens(count, columns, dtype=dtype, device=device)
    bias = (randn(rows, seed=1) * weight.values.norm(dim=1) / 200).to(dtype)
    assert_near(weight.multiply(x, bias.to(device), tile=tile), x, weight.values, bias.double())


@pytest.mark.parametrize("name", ["Q4_K", "Q3_K", "mxfp4"])
def test_values(name, triton_device):
    check(name, device=triton_device)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("name", [*DECODABLE, *SCHEMES])
def test_every_format(name, dtype, triton_device):
    check(name, dtype, triton_device)


@pytest.mark.cuda
@pytest.mark.parametrize("count", [1, 64])
def test_the_table_s_choices(count):
    weight = make("Q4_0", 40, 1088)
    x = tokens(count, 1088, dtype=F16, device="cuda")
    first = weight.multiply(x, tile="auto")
    assert_near(first, x, weight.values)
    assert torch.equal(weight.multiply(x, tile="auto"), first)  # the second launch is direct


def check_stack(name, device="cpu"):
    weight = make(name, 3, 16, 256)
    x = tokens(3, 9, 256, device=device)
    assert_near(weight.multiply(x), x, weight.values[:, None])


def check_experts(name, device="cpu"):
    weight = make(name, 5, 16, 256)
    x = tokens(22, 256, device=device)
    ends = torch.tensor([0, 11, 11, 12, 20], dtype=torch.int32, device=device)
    got = weight.multiply(x, ends=ends)
    assert_near(got[:20], x[:20], weight.values[[1] * 11 + [3] + [4] * 8])
    assert not got[20:].any()  # no expert has these


@pytest.mark.cuda
def test_stacks_and_experts_on_a_device():
    check_stack("Q8_0", "cuda")
    check_experts("nvfp4-over", "cuda")


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_an_expert_more_than_two_gibibytes_in(triton_device, sparse):
    last = make("Q8_0", 16, 256)
    experts = (1 << 31) // (1 << 20) + 2
    rows = 16 * 241  # just over a mebibyte for each expert
    blocks = sparse(experts * rows * 272, torch.uint8).view(experts, rows, 272)
    blocks[-1, :16] = last.parts["codes"].view(16, -1)
    ends = torch.zeros(experts, dtype=torch.int32)
    ends[-1] = 1
    x = tokens(1, 256)
    got = plans.multiply("Q8_0", (experts, rows, 256), {"codes": blocks}, x, None, ends, Tile(8, 4096, 1))
    assert_near(got[:, :16], x, last.values)


H100 = heuristics.GpuTraits(has_tensor_cores=True, multiprocessors=132)


def spec_of(name, tokens, **fields):
    if name in DECODABLE:
        format, roles = name, {"codes"}
    else:
        format, roles, _ = scaled_weights.make(SPECS[name], (1, 8, 64))
    return MatmulSpec(format, frozenset(roles), BF16, tokens, 1, 4096, 4096, has_ends=False)._replace(**fields)


def choice_for(name, tokens, gpu=H100, **fields):
    result = heuristics.choose(spec_of(name, tokens, **fields), gpu)
    return "tensor cores" if isinstance(result, Tile) else result


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_the_table():
    for name in "Q4_K", "IQ2_XS", "awq", "fp8-block":
        assert [choice_for(name, count) for count in (3, 64, 65)] == ["tensor cores", "tensor cores", None]
    assert [choice_for("Q4_K", 1), choice_for("IQ2_XS", 1)] == ["tensor cores", "cuda cores"]
    for without in {"dtype": torch.float32}, {"gpu": H100._replace(has_tensor_cores=False)}:
        assert [choice_for("Q4_K", count, **without) for count in (1, 8, 9)] == ["cuda cores", "cuda cores", None]
        assert choice_for("awq", 1, **without) is None
        assert choice_for("NVFP4", 1, roles={"codes", "global_scale"}, **without) is None
    assert choice_for("NVFP4", 1, roles={"codes", "global_scale"}) == "tensor cores"
    assert [choice_for("IQ2_XS", count, matrices=128, has_ends=True) for count in (8, 128)] == [
        "cuda cores",
        "tensor cores",
    ]
    for name in SPECS.keys() - SCHEMES.keys():
        assert choice_for(name, 1) is None, name
    assert choice_for("int4", 1, columns=288) is None


@pytest.mark.parametrize(
    ("rows", "columns", "warps"), [(4096, 256, 1), (4096, 768, 4), (4096, 4096, 8), (14336, 4096, 4)]
)
def test_warps_follow_the_shape(rows, columns, warps):
    assert heuristics.choose(spec_of("Q4_K", 8, rows=rows, columns=columns), H100).warps == warps


@pytest.mark.parametrize(("major", "hip", "expected"), [(7, None, False), (8, None, True), (9, "7.0", False)])
def test_which_gpus_have_tensor_cores(major, hip, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: mock.Mock(major=major))
    monkeypatch.setattr(torch.version, "hip", hip)
    assert heuristics.describe_gpu(torch.device("cuda", 0)).has_tensor_cores == expected


@pytest.mark.compiled
class TestCompiled:
    """The emulator faults on any load that is misaligned, or outside its tensor by even a byte."""

    @pytest.mark.parametrize("name", common_and_slow([*DECODABLE, *SCHEMES]))
    def test_values_and_machine_code(self, name, ptx_run, sass_bound):
        weight = make(name, 40, 2048)
        x = tokens(7, 2048)
        tile = heuristics.TABLE["awq" if "awq" in name else "wide loads"][8]
        with ptx_run.emulated() as launches:
            assert_near(weight.multiply(x, tile=tile), x, weight.values)
        kernel = launches[0].kernel
        counts = sass_bound.count(kernel, weights=tile.rows * 8)
        most = {"Q4_0": 4.5, "Q4_K": 4.5, "Q6_K": 5.5, "Q8_0": 5.5}.get(name, 10)
        assert sum(counts.opcodes.values()) <= most
        assert counts.spills == 0

        # Triton merely happens to give each warp a batch, and each thread runs of 8 columns. Only then are the spans'
        # registers the operand's, so that shared memory holds nothing but x.
        assert f"warpsPerCTA = [{tile.warps}, 1, 1], instrShape = [1, 16, 8]" in kernel.asm["ttgir"]
        assert set(re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"])) == {"8"}
        assert kernel.metadata.shared == tile.warps * 256 * tile.tokens * x.itemsize
        if name in ("Q4_0", "Q4_K", "Q5_K", "Q8_0"):  # every load is wide, and the one that forces the layout is gone
            assert set(re.findall(r"LDG\.E\S*", sass_bound.disassemble(kernel))) == {"LDG.E.128"}
        if name == "awq":  # ptxas merges the loads of a thread's four rows
            assert sum(counts.matching("LDG").values()) < 0.35

    @pytest.mark.parametrize("name", common_and_slow(["Q4_0", "int8"]))
    def test_direct_tokens_skip_shared_memory(self, name, ptx_run, sass_bound):
        with ptx_run.emulated() as launches:
            check(name, tile=Tile(8, 16, 2, direct=True), count=2)
        assert not sass_bound.count(launches[0].kernel, weights=1).matching("BAR|LDS|STS")

    def test_stages(self, ptx_run):
        with ptx_run.emulated() as launches:
            check("Q4_K", tile=Tile(8, 16, 2, stages=2))
        assert "cp.async" in launches[0].kernel.asm["ptx"]

    @pytest.mark.parametrize("name", common_and_slow(["Q4_K", "Q5_K", "Q6_K", "awq-g32", "nvfp4-times", "int8"]))
    def test_float16_with_padded_columns(self, name, ptx_run):
        with ptx_run.emulated():
            check(name, F16)

    @pytest.mark.parametrize("name", ["Q4_0", *(pytest.param(name, marks=pytest.mark.slow) for name in SCHEMES)])
    def test_stacks_and_experts(self, name, ptx_run):
        with ptx_run.emulated():
            check_stack(name)
            check_experts(name)

    def test_damaged_ends_reach_outside_nothing(self, ptx_run):
        weight = make("Q4_0", 5, 16, 256)
        ends = torch.tensor([-9, 4, 2, 1000, 2**31 - 1], dtype=torch.int32)
        with ptx_run.emulated():
            got = weight.multiply(x := tokens(22, 256), ends=ends)
        assert_near(got[:2], x[:2], weight.values[1])

    @pytest.mark.parametrize(("name", "shift", "shape"), [("Q6_K", 0, (41, 256)), ("Q4_0", 2, (40, 64))])
    def test_blocks_that_wide_loads_would_overrun(self, name, shift, shape, ptx_run):
        weight = make(name, *shape)
        weight.parts["codes"] = scaled_weights.placed(weight.parts["codes"], "cpu", shift)
        x = tokens(7, shape[1])
        with ptx_run.emulated():
            assert_near(weight.multiply(x), x, weight.values)

    @pytest.mark.parametrize("dtype", [BF16, F16])
    def test_small_weights_beside_a_large_one(self, dtype, ptx_run):
        """Most codes stand for nearly zero, far from the middle code. The scales are subnormal in float16."""
        weight = make("Q4_K", 40, 768)
        blocks = weight.parts["codes"]
        d = torch.linspace(1e-6, 2e-6, len(blocks))
        blocks[:, :4] = torch.stack([d, d * 1.03], 1).half().view(torch.uint8)
        blocks[:, 4:16] = torch.tensor([11] * 8 + [0, 0, 0, 0], dtype=torch.uint8)
        blocks[:, 16:] = 0x11
        blocks[:, 16::32] = 0xFF
        values = torch.from_numpy(reference_values("Q4_K", blocks.numpy())).view(40, 768)
        x = (randn(7, 768) * 100).to(dtype)
        with ptx_run.emulated():
            assert_near(weight.multiply(x), x, values)

    def test_fp8_without_its_instruction(self, ptx_run):
        with ptx_run.emulated(arch=80) as launches:
            check("fp8-block")
        assert "e4m3x2" not in launches[0].kernel.asm["ptx"]

    @pytest.mark.slow
    @pytest.mark.parametrize("name", [*gguf_spans.TUNED, "IQ3_S", "awq", "gptq4-v1", "fp8-block"])
    @pytest.mark.parametrize("count", [2, 8, 16, 64])
    def test_each_tile_fits_the_least_shared_memory(self, name, count, ptx_run):
        weight = make(name, 40, 4096)
        x = tokens(count, 4096)
        with ptx_run.emulated(arch=86) as launches:
            assert_near(weight.multiply(x, tile="auto"), x, weight.values)
        assert launches[0].kernel.metadata.shared <= 99 << 10

    @pytest.mark.slow
    @pytest.mark.parametrize("arch", [80, 89, 100, 120])
    def test_compiles_for_other_gpus(self, arch, compile_only):
        with compile_only(arch) as compiled:
            for name in "Q4_K", "fp8-block":
                make(name, 16, 1024).multiply(tokens(8, 1024), tile="auto")
        assert ["mma.sync" in kernel.asm["ptx"] for kernel in compiled] == [True, True]

    @pytest.mark.slow
    def test_the_cache_tells_decoders_apart(self, ptx_run):
        """These two types have blocks of one size, so their constants differ only in the decoder."""
        with ptx_run.emulated():
            for name in "Q3_K", "IQ3_S":
                weight = make(name, 16, 256)
                assert_near(weight.multiply(x := tokens(7, 256)), x, weight.values)

    def test_decoders_compile_without_ptx(self, compile_only):
        with compile_only("gfx942") as compiled:
            dequantize("IQ4_XS", make("IQ4_XS", 1, 256).parts["codes"].view(-1), torch.empty(256))
        assert "prmt" not in compiled[0].asm["ttir"]
