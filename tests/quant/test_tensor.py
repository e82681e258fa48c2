import copy

import pytest
import torch
import torch.nn.functional as F

import gpuload
from files import Blocks, assert_same, randn, raw_gguf
from gpuload import QuantTensor
from quant.weights import pair, saved_and_loaded


def test_what_it_says_of_itself(device):
    packed, dense = pair(device, 3, 512)
    assert (packed.format, packed.shape, packed.dtype, packed.device) == ("Q4_K", (3, 512), torch.float32, device)
    assert packed.parts["blocks"].shape == (3, 288) and packed.nbytes == 3 * 288
    assert "Q4_K" in repr(packed) and packed.tolist() == dense.tolist()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_dequantize(dtype, device, backend):
    packed, dense = pair(device, 3, 512)
    assert_same(gpuload.dequantize(packed, dtype, backend=backend), dense.to(dtype))
    for out in torch.empty_like(dense, dtype=dtype), torch.empty(512, 3, dtype=dtype, device=device).T:
        assert gpuload.dequantize(packed, out=out, backend=backend) is out
        assert_same(out, dense.to(dtype))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: QuantTensor.from_blocks(w.parts["blocks"], "Q4_K", [3, 256]), "takes 432 bytes, not 288"),
        (lambda w: QuantTensor.from_blocks(w.parts["blocks"], "Q4_K", [4, 128]), "not whole Q4_K blocks"),
        (lambda w: QuantTensor.from_blocks(w.parts["blocks"], "Q9", [2, 256]), "not a GGUF block type"),
        (lambda w: QuantTensor.from_blocks(randn(72), "Q4_K", [2, 256]), "uint8"),
        (lambda w: gpuload.dequantize(w, out=randn(256, 2)), r"out must be .* \[2, 256\]"),
        (lambda w: gpuload.dequantize(w, torch.float16, out=randn(2, 256)), "out must be .*float16"),
        (lambda w: QuantTensor.from_blocks(w.parts["blocks"].numpy(), "Q4_K", [2, 256]), r"not numpy\.ndarray"),
        (lambda w: gpuload.dequantize(w, out=randn(2, 256).numpy()), "out must be a dense tensor, not ndarray"),
        (lambda w: gpuload.dequantize(w, out=w), "out must be a dense"),
        (lambda w: gpuload.dequantize(w, torch.int32), "floating"),
    ],
)
def test_wrong_arguments(call, message, decodes):
    with pytest.raises(ValueError, match=message):
        call(pair("cpu", 2, 256)[0])
    assert not decodes


@pytest.mark.parametrize(("format", "values", "nbytes"), [("Q8_1", 32, 36), ("Q8_K", 256, 292)])
def test_types_without_a_reference_load_packed_only(format, values, nbytes, tmp_path):
    kind = {"Q8_1": 9, "Q8_K": 15}[format]
    data = bytes(n % 251 for n in range(2 * nbytes))
    (tmp_path / "m.gguf").write_bytes(raw_gguf([("w", [values, 2], kind, 0)], data=data))
    weight = gpuload.load(tmp_path / "m.gguf", "cpu", dequantize=False)["w"]
    assert weight.format == format and weight.parts["blocks"].numpy().tobytes() == data
    for call in weight.dequantize, lambda: weight + 1, lambda: gpuload.load(tmp_path / "m.gguf"):
        with pytest.raises(gpuload.CheckpointError, match=f"{format} cannot be decoded"):
            call()


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.add_(1),
        lambda w: w.__setitem__(0, 1.0),
        lambda w: w.data.copy_(w + 1),
        lambda w: setattr(w, "data", randn(2, 256)),
        lambda w: torch.add(w, 1, out=w),
        lambda w: torch._foreach_mul_([w], 2),
        lambda w: w.t_(),
        torch.nn.init.normal_,
    ],
)
def test_writing_raises(write):
    packed, dense = pair("cpu", 2, 256)
    with pytest.raises(RuntimeError, match="read-only"):
        write(packed)
    assert_same(packed, dense)


def network(table, matrix):
    layers = torch.nn.Sequential(torch.nn.Embedding(8, 256), torch.nn.Linear(256, 5, bias=False))
    layers[0].weight, layers[1].weight = (torch.nn.Parameter(t, requires_grad=False) for t in (table, matrix))
    return layers


@pytest.fixture
def networks(device):
    packed, dense = zip(pair(device, 8, 256), pair(device, 5, 256, format="Q8_0"), strict=True)
    return network(*packed), network(*dense), torch.tensor([[1, 7, 3] * 3], device=device)  # too many to fuse


def test_as_a_parameter(networks):
    packed, dense, ids = networks
    assigned = network(randn(8, 256), randn(5, 256)).requires_grad_(False)
    assigned.load_state_dict(saved_and_loaded(packed.state_dict()), assign=True)
    for model in packed, copy.deepcopy(packed), saved_and_loaded(packed, weights_only=False), assigned:
        assert all(isinstance(p, QuantTensor) and isinstance(p, torch.nn.Parameter) for p in model.parameters())
        assert_same(model(ids), dense(ids))
        with torch.inference_mode():
            assert_same(model(ids), dense(ids))
    assert copy.deepcopy(packed)[0].weight.parts["blocks"].data_ptr() != packed[0].weight.parts["blocks"].data_ptr()
    for model in packed, dense:
        model.to("cpu", torch.bfloat16)
    assert (type(packed[1].weight), packed[1].weight.dtype) == (QuantTensor, torch.bfloat16)
    assert_same(packed(ids.cpu()), dense(ids.cpu()))
    assert packed.to("meta")[1].weight.parts["blocks"].is_meta


def test_autograd_passes_through_and_saves_no_dense_weight(device):
    packed, dense = pair(device, 5, 256)
    x, saved = randn(2, 256).to(device).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        total = F.linear(x, packed).sum()
    assert [type(tensor) for tensor in saved] == [QuantTensor]
    assert_same(*(torch.autograd.grad(y, x)[0] for y in (total, F.linear(x, dense).sum())))


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_torch_compile(networks, compiler):
    packed, dense, ids = networks
    torch.compiler.reset()
    compiled = torch.compile(packed, backend=compiler, fullgraph=True)
    for batch in ids, ids.repeat(2, 2), ids.repeat(3, 3):  # a second shape recompiles with symbolic sizes
        torch.testing.assert_close(compiled(batch), dense(batch))


@pytest.mark.cuda
@pytest.mark.parametrize("record", [QuantTensor.record_stream, torch.ops.aten.record_stream], ids=["method", "op"])
def test_record_stream_keeps_the_blocks_from_being_reused(record):
    blocks = Blocks.random("Q8_0", 64, 64)
    packed = QuantTensor.from_blocks(torch.from_numpy(blocks.data).cuda(), "Q8_0", [64, 64])
    packed.dequantize()  # compile first
    torch.cuda.synchronize()
    with torch.cuda.stream(other := torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        values = packed.dequantize()
    record(packed, torch.Stream(other.stream_id, other.device_index, other.device_type))
    del packed
    torch.zeros(blocks.data.size, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    assert_same(values, blocks.values.bfloat16())
