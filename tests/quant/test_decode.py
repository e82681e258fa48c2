"""Decoding whole parts, by either backend and in any of torch's modes."""

import pytest
import torch

import gpuload
from files import Blocks, assert_same
from gpuload import QuantTensor
from gpuload.benchmarks.synthetic_blocks import random_blocks
from gpuload.benchmarks.synthetic_scaled import SCALED_CASES
from gpuload.formats import SCALED_NVFP4
from gpuload.quant import decode as decoding
from gpuload.quant.tensor import dequantize, wrap
from quant.block_checks import assert_same_bits, reference
from quant.weights import pair


def test_nvfp4_times_a_scale_for_each_matrix(device, backend, monkeypatch):
    monkeypatch.setattr(decoding, "SCRATCH_VALUES", 3 * 128)
    blocks, scales = random_blocks("NVFP4", 2 * 4 * 2).reshape(2, 4, -1), torch.tensor([[0.3], [77.7]])
    expected = (reference("NVFP4", blocks, torch.float32) * scales[..., None]).bfloat16()
    parts = {"blocks": torch.from_numpy(blocks).to(device), "scale": scales.to(device)}
    weight = wrap(SCALED_NVFP4, parts, expected.shape, expected.shape, torch.bfloat16)
    assert_same_bits(dequantize(weight, backend=backend), expected)
    assert_same_bits(dequantize(weight[1, 2:], backend=backend), expected[1, 2:])


@pytest.fixture
def default_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


MODES = {
    "autocast to bfloat16": lambda device: torch.autocast(device.type, torch.bfloat16),
    "autocast to float16": lambda device: torch.autocast(device.type, torch.float16),
    "another default device": lambda device: torch.device("meta"),
    "inference": lambda device: torch.inference_mode(),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("format", ["Q4_0", "Q5_1", "Q3_K", "Q4_K", "IQ2_XS"])
def test_no_mode_changes_a_decode(format, mode, device, backend, default_float64, monkeypatch):
    monkeypatch.setattr("gpuload_kernels.block_types.uploaded_codebooks", {})
    stored = Blocks.random(format, 2, 256)
    blocks = torch.from_numpy(stored.data).to(device)
    with MODES[mode](device):
        packed = QuantTensor.from_blocks(blocks, format, (2, 256))
        decoded = [gpuload.dequantize(packed, torch.float16, backend=backend), packed.half()[:, ::2].contiguous()]
    assert_same(decoded[0], stored.values.half())
    assert_same(decoded[1], stored.values.half()[:, ::2])


def test_flushing_subnormals_does_not_change_a_decode():
    stored = Blocks.random("MXFP4", 2, 32)
    stored.data[:, 0] = 1  # a scale of 2^-127
    expected = stored.values
    packed = QuantTensor.from_blocks(torch.from_numpy(stored.data), "MXFP4", (2, 32))
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush them")
    try:
        decoded = packed.dequantize(torch.float32)
        assert torch.tensor(1e-30) * 1e-10 == 0  # the caller's mode is back
    finally:
        torch.set_flush_denormal(False)
    assert_same(decoded, expected)


def block_and_scaled_weights(device):
    fp8 = SCALED_CASES["FP8"](8, 32, torch.Generator().manual_seed(0))
    parts = {name: part[0].to(device) for name, part in fp8.parts.items()}
    return [pair(device, 8, 32, format="Q8_0")[0], wrap(fp8.format, parts, (8, 32), (8, 32), torch.float32)]


def test_dequantize_under_torch_compile(device):
    torch.compiler.reset()
    compiled = torch.compile(lambda weight: weight.dequantize(torch.float16), backend="aot_eager", fullgraph=True)
    for weight in block_and_scaled_weights(device):
        weight = weight.bfloat16().T  # its own dtype must not round the values first
        assert_same(compiled(weight), weight.dequantize(torch.float32).half())
        assert weight.to("meta").dequantize().stride() == compiled(weight).stride() == (8, 1)


def test_autograd_learns_that_out_was_overwritten(device, backend):
    for weight in block_and_scaled_weights(device):
        out = torch.ones(8, 32, device=device)
        loss = (torch.ones((), device=device, requires_grad=True) * out).sum()
        dequantize(weight, out=out, backend=backend)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_freed_storage_is_refused(device, backend):
    for weight in block_and_scaled_weights(device):
        out = torch.ones(9, 32, device=device)[1:]
        out.untyped_storage().resize_(out.nbytes)
        with pytest.raises(ValueError, match="storage of out has been freed"):
            dequantize(weight, out=out, backend=backend)

        weight = weight.clone()
        name, part = weight.parts.popitem()
        part.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match=f"storage of {name} has been freed"):
            dequantize(weight, backend=backend)


@pytest.mark.cuda
def test_a_codebook_stays_out_of_the_callers_pool(monkeypatch):
    monkeypatch.setattr("gpuload_kernels.block_types.uploaded_codebooks", {})
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        packed, dense = pair("cuda", 1, 256, format="IQ2_XS")
        assert_same(packed.dequantize(), dense)
        del packed, dense
    states = {block["state"] for segment in pool.snapshot() for block in segment["blocks"]}
    assert states == {"inactive"}


@pytest.mark.cuda
def test_no_codebook_is_made_during_a_capture(monkeypatch):
    monkeypatch.setattr("gpuload_kernels.block_types.uploaded_codebooks", codebooks := {})
    monkeypatch.setattr("gpuload.quant.backends.triton_errors", {})
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        packed, dense = pair("cuda", 1, 256, format="IQ2_XS")
        with pytest.raises(RuntimeError, match="before the capture"):
            packed.dequantize()
    assert not codebooks
    assert_same(packed.dequantize(), dense)
    assert codebooks  # so Triton was not given up
