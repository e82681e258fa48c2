"""Which matmuls are fused, and that each gives what float64 does."""

import contextlib
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import gpuload
from files import Blocks, assert_same, randn
from gpuload import QuantTensor
from gpuload.benchmarks.synthetic_scaled import SCALED_CASES
from gpuload.formats import BLOCKS, SCALED_NVFP4
from gpuload.quant import backends, matmul, views
from gpuload.quant.tensor import wrap
from quant.weights import pair

pytestmark = pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")


@pytest.fixture
def fusing(triton_device, monkeypatch):
    """A device that fuses matmuls. The CPU stands in for CUDA if the kernels are interpreted."""
    if triton_device.type == "cpu":

        def can_fuse(weight):
            return weight.layout.dtype in backends.KERNEL_DTYPES

        monkeypatch.setattr(matmul, "can_fuse", can_fuse)
        monkeypatch.setattr(views, "can_fuse", can_fuse)
        monkeypatch.setattr(backends, "choose_backend", lambda backend, device: "triton")
        monkeypatch.setattr(backends, "triton_errors", {triton_device: None})  # so that a failure raises
    return triton_device


def experts(device, transposed=False, format="Q8_0"):
    """Three matrices of 12 by 64, packed and dense. If `transposed`, the blocks run down the columns of the weight."""
    stored = Blocks.random(format, 3, 12, 64)
    blocks = torch.from_numpy(stored.data).to(device)
    dense = stored.values.mT.contiguous() if transposed else stored.values
    packed = wrap(BLOCKS[format], {"blocks": blocks}, (3, 12, 64), dense.shape, torch.float32, transposed)
    return packed, dense.to(device)


@contextlib.contextmanager
def no_waiting():
    """Reading the device from the host raises, and so does a blocking upload. A CUDA graph could hold neither."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_near(got, exact):
    assert type(got) is torch.Tensor
    torch.testing.assert_close(got.double(), exact.double(), rtol=0, atol=1e-5 * float(exact.abs().max()))


def ends(w):
    return torch.tensor([1, 1, 4], dtype=torch.int32, device=w.device)


def grouped_mm(x, w):
    """Torch has none for float64, which the exact results need."""
    if x.dtype == torch.float64:
        return torch.einsum("tk,tkn->tn", x, w[[0, 2, 2, 2]]).contiguous()
    return F.grouped_mm(x, w, offs=ends(w))


# Each takes the experts, and `x(*shape)` for dense operands of their dtype.
FUSED = {
    "linear": lambda w, x: F.linear(x(1, 2, 64), w[1]),
    "linear with a bias": lambda w, x: F.linear(x(2, 64), w[1], bias=x(12)),
    "linear of a vector": lambda w, x: F.linear(x(64), w[0]),
    "linear of the last positions": lambda w, x: F.linear(x(2, 3, 64)[:, -1:], w[0]),
    "some rows": lambda w, x: F.linear(x(2, 64), w[1, 3:10]),
    "all experts as one matrix": lambda w, x: F.linear(x(2, 64), w.view(36, 64)),
    "mm": lambda w, x: x(2, 64) @ w[2].T,
    "mm with the weight first": lambda w, x: w[2] @ x(64, 2),
    "addmm": lambda w, x: torch.addmm(x(12), x(2, 64), w[2].T),
    "mv": lambda w, x: w[2] @ x(64),
    "matmul that cannot fold": lambda w, x: x(2, 3, 64)[:, -1:] @ w[0].T,
    "bmm": lambda w, x: x(3, 2, 64) @ w.mT,
    "eight tokens": lambda w, x: F.linear(x(8, 64), w[0]),
    "grouped_mm": lambda w, x: grouped_mm(x(4, 64), w.mT),
    "bmm of picked experts": lambda w, x: torch.bmm(w[torch.tensor([2, 0, -1, 2]).to(w.device)], x(4, 64, 1)),
}
DECODED = {
    "nine tokens": lambda w, x: F.linear(x(9, 64), w[0]),
    "no tokens": lambda w, x: torch.cat([F.linear(x(0, 64), w[0]), x(1, 12)]),
    "down the columns": lambda w, x: x(2, 12) @ w[0],
    "some columns": lambda w, x: F.linear(x(2, 32), w[0, :, 32:]),
    "every other row": lambda w, x: F.linear(x(2, 64), w[0, ::2]),
    "rows that split blocks": lambda w, x: F.linear(x(2, 48), w[0].view(16, 48)),
    "alpha": lambda w, x: torch.addmm(x(12), x(2, 64), w[2].T, alpha=2),
    "a bias for each token": lambda w, x: torch.addmm(x(2, 12), x(2, 64), w[2].T),
    "two packed": lambda w, x: w[0, :2] @ w[1].T,
    "a packed bias": lambda w, x: F.linear(x(2, 64), w[1], w[0, 0, :12]),
    "float64": lambda w, x: F.linear(x(2, 64).double(), w[1].double()),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", FUSED | DECODED)
def test_matmuls(name, mode, decodes, fusing):
    packed, dense = experts(fusing)
    call = (FUSED | DECODED)[name]
    with mode():
        got = call(packed, lambda *shape: randn(*shape).to(fusing))
    exact = call(dense.double(), lambda *shape: randn(*shape).to(fusing).double())
    assert_near(got, exact)
    assert got.stride() == exact.stride()
    assert bool(decodes) == (name in DECODED)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.cuda
def test_grouped_experts_need_nothing_from_the_host(transposed, decodes, monkeypatch):
    monkeypatch.setattr("gpuload_kernels.block_types.uploaded_codebooks", {})
    packed, dense = experts("cuda", transposed, "IQ4_NL")
    if not transposed:
        packed, dense = packed.mT, dense.mT
    x = randn(4, 64).cuda()
    offs = ends(x)
    with no_waiting():
        got = F.grouped_mm(x, packed, offs=offs)
    assert_near(got, torch.einsum("tk,tkn->tn", x.double(), dense[[0, 2, 2, 2]].double()))
    assert not decodes
    with no_waiting(), pytest.raises(RuntimeError, match="synchronizing"):
        offs.tolist()


def test_a_grouped_matmul_decodes_only_the_experts_with_tokens(device, decodes):
    packed, dense = (weights.bfloat16() for weights in pair(device, 5, 8, 256))
    tokens, ends = randn(4, 256, dtype=torch.bfloat16).to(device), torch.tensor([0, 3, 3, 4, 4]).to(device, torch.int32)
    tokens, ends = tokens.repeat(100, 1), ends * 100  # too many to fuse
    assert_same(*(F.grouped_mm(tokens, weights.mT, offs=ends) for weights in (packed, dense)))
    assert decodes == [2 * 8 * 256]


@pytest.mark.parametrize("tokens", [3, 200])
def test_a_scaled_gate_and_up_are_one_matrix(tokens, decodes, fusing):
    format, parts, values = SCALED_CASES["INT4"](8, 128, torch.Generator().manual_seed(0))
    parts = {
        name: torch.cat([part, part * 2 if name == "weight_scale" else part]).to(fusing) for name, part in parts.items()
    }
    packed = wrap(format, parts, (2, 8, 128), (16, 128), torch.float16)
    dense = torch.cat([values[0], 2 * values[0]]).to(fusing, torch.float16)
    x, bias = randn(tokens, 128).to(fusing, torch.float16), randn(16).to(fusing, torch.float16)
    torch.compiler.reset()
    for linear in F.linear, torch.compile(F.linear, backend="aot_eager", fullgraph=True):
        torch.testing.assert_close(linear(x, packed, bias), F.linear(x, dense, bias), rtol=2e-3, atol=2e-3)
    assert bool(decodes) == (tokens == 200)
    torch.testing.assert_close(x[:, :64] @ packed.view(32, 64).T, x[:, :64] @ dense.view(32, 64).T)


def test_nvfp4_blocks_with_a_scale_for_each_matrix(decodes, fusing):
    stored = Blocks.random("NVFP4", 2, 8, 64)
    scales = torch.tensor([[0.3], [77.7]])
    parts = {"blocks": torch.from_numpy(stored.data).to(fusing), "scale": scales.to(fusing)}
    packed = wrap(SCALED_NVFP4, parts, (2, 8, 64), (2, 8, 64), torch.bfloat16)
    dense = stored.values * scales[..., None]
    x = randn(2, 1, 64, dtype=torch.bfloat16)
    torch.testing.assert_close((x.to(fusing) @ packed.mT).cpu(), (x.double() @ dense.double().mT).bfloat16())
    assert not decodes
    assert_same(F.embedding(torch.tensor([5]).to(fusing), packed[1]), dense[1, [5]].bfloat16())
    assert decodes == [64]


@pytest.mark.parametrize("damage", ["freed", "short"])
def test_blocks_that_are_not_all_there_raise(damage, fusing):
    blocks = torch.ones(8 if damage == "freed" else 7, 68, dtype=torch.uint8, device=fusing)
    packed = wrap(BLOCKS["Q8_0"], {"blocks": blocks}, (8, 64), (8, 64), torch.float32)
    if damage == "freed":
        blocks.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has been freed" if damage == "freed" else "14 Q8_0 blocks hold"):
        F.linear(randn(1, 64).to(fusing), packed)


def test_blocks_that_run_down_the_columns(decodes, fusing):
    packed, dense = experts(fusing, transposed=True)
    x = randn(2, 64).to(fusing)
    assert_near(x @ packed[1], x.double() @ dense[1].double())
    assert not decodes
    assert_near(x[:, :12] @ packed[1].T, x[:, :12].double() @ dense[1].double().T)
    assert_near(x @ packed[1].view(12, 64).T, x.double() @ dense[1].view(12, 64).double().T)


def test_a_reshaped_transpose_is_not_taken_for_the_stored_matrix(fusing):
    """The view has the strides that stored rows would have, and its rows are as long as a block."""
    stored = Blocks.random("Q8_0", 32, 64)
    blocks = torch.from_numpy(stored.data).to(fusing)
    packed = wrap(BLOCKS["Q8_0"], {"blocks": blocks}, (32, 64), (64, 32), torch.float32, transposed=True)
    dense = stored.values.T.contiguous().to(fusing)
    x = randn(2, 32).to(fusing)
    assert_near(x @ packed.view(32, 64), x.double() @ dense.view(32, 64).double())


@pytest.mark.parametrize(
    "call",
    [
        lambda w, x: F.linear(x[:, :32], w[0]),
        lambda w, x: F.linear(x.half(), w[0]),
        lambda w, x: F.linear(x.cpu(), w[0]),
        lambda w, x: F.linear(x, w[0], x[0, :5]),
        lambda w, x: F.linear(x, w),
        lambda w, x: torch.bmm(x[None], w.mT),
        lambda w, x: F.grouped_mm(x, w.mT, offs=ends(x)[:2]),
    ],
)
@pytest.mark.cuda
def test_operands_that_do_not_fit_raise_as_for_a_dense_weight(call):
    for weight in experts("cuda"):
        with pytest.raises(RuntimeError):
            call(weight, randn(2, 64).cuda())


def test_gradients_reach_the_input_and_the_bias(decodes, fusing):
    gradients = []
    for weight in experts(fusing):
        x = randn(4, 64).to(fusing).requires_grad_()
        bias = randn(12).to(fusing).requires_grad_()
        y = F.linear(x[:2], weight[0], bias).square().sum() + F.grouped_mm(x, weight.mT, offs=ends(x)).square().sum()
        assert not decodes or type(weight) is torch.Tensor
        gradients.append(torch.autograd.grad(y, [x, bias]))
    for got, exact in zip(*gradients, strict=True):
        assert_near(got, exact)


@pytest.mark.cuda
def test_autocast_is_fused_and_shares_the_blocks(decodes):
    packed, dense = (weight[0] for weight in experts("cuda"))
    x = randn(2, 64).cuda().requires_grad_()
    saved = []
    with torch.autocast("cuda", torch.bfloat16):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = F.linear(x, packed)
        assert_same(F.linear(x.detach(), packed), y)
    torch.testing.assert_close(y, (x.bfloat16().double() @ dense.bfloat16().double().T).bfloat16())
    assert [tensor.parts["blocks"].data_ptr() for tensor in saved] == [packed.parts["blocks"].data_ptr()]
    assert not decodes


def test_transforms_and_modes_still_see_linear(fusing):
    packed, dense = (weight[0] for weight in experts(fusing))
    x = randn(2, 64).to(fusing)
    exact = x.double() @ dense.double().T
    assert_near(torch.vmap(lambda row: F.linear(row, packed))(x), exact)
    with forward_ad.dual_level():
        assert_near(forward_ad.unpack_dual(F.linear(forward_ad.make_dual(x * 0, x), packed)).tangent, exact)
    with FlopCounterMode(display=False) as counter:
        F.linear(x, packed)
    assert counter.get_total_flops() == 2 * 2 * 64 * 12


def test_torch_compile_fuses_a_few_tokens(decodes, fusing):
    packed, dense = experts(fusing)

    def layers(x, weight):
        chosen = weight[torch.arange(2, device=x.device)]
        picked = torch.bmm(chosen, x[:2, :, None]).sum(0).T
        return F.linear(x, weight[1], x[0, :12]) + F.linear(x[:, None], weight[0])[:, 0] + picked

    torch.compiler.reset()
    compiled = torch.compile(layers, backend="aot_eager", fullgraph=True)
    for tokens in 2, 4, 20:  # the second recompiles with a symbolic size, which serves the third
        x = randn(tokens, 64).to(fusing)
        assert_near(compiled(x, packed), layers(x.double(), dense.double()))
        assert bool(decodes) == (tokens > 8)


@pytest.mark.skipif("softcuda" in sys.modules, reason="the software driver has no graphs")
@pytest.mark.cuda
def test_the_first_use_may_be_in_a_cuda_graph(monkeypatch):
    monkeypatch.setattr("gpuload_kernels.block_types.uploaded_codebooks", {})
    packed, dense = experts("cuda", format="MXFP4")
    x = torch.zeros(4, 64, device="cuda")
    offs = ends(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = F.linear(x, packed[0]) + F.grouped_mm(x, packed.mT, offs=offs)
    x.copy_(randn(4, 64))
    graph.replay()
    assert_near(y, torch.einsum("tk,tnk->tn", x.double(), (dense[0] + dense[[0, 2, 2, 2]]).double()))


@pytest.mark.cuda
def test_without_triton_it_decodes_first(monkeypatch, decodes):
    packed, dense = experts("cuda")
    monkeypatch.setattr(backends, "triton_errors", {packed.device: "no compiler"})
    x = randn(2, 64).cuda()
    assert_same(F.linear(x, packed[0]), F.linear(x, dense[0]))
    assert decodes == [12 * 64]


@pytest.mark.cuda
@pytest.mark.parametrize(("case", "way"), [("llama", None), ("mixtral", "grouped_mm"), ("mixtral", "batched_mm")])
def test_a_packed_model_generates_what_its_dense_twin_does(case, way, converted, decodes):
    model = gpuload.from_pretrained(converted(case).q8, device="cuda", dtype=torch.float32, dequantize=False)
    if way:
        model.set_experts_implementation(way)
    assert isinstance(model.lm_head.weight, QuantTensor)
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    prompt = torch.tensor([[5]], device="cuda")
    got = model.generate(prompt, **options)
    assert decodes == [model.config.hidden_size] * 3  # each token's embedding, and nothing else

    twin = gpuload.from_pretrained(converted(case).q8, device="cpu", dtype=torch.float32)
    expected = twin.generate(prompt.cpu(), **options)
    assert got.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(torch.cat(got.logits).cpu(), torch.cat(expected.logits), rtol=1e-4, atol=1e-4)
