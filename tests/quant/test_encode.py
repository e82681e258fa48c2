import gguf
import pytest
import torch

import gpuload
from files import Blocks, assert_same, randn
from gpuload.quant import encode

NORMAL = randn(64, 1024)
# The relative errors of ggml 0.12's `quantize_row_q4_K_ref` on these values.
Q4_K_CASES = {
    "normal": (NORMAL, 0.07154),
    "heavy tails": (NORMAL**3, 0.09020),
    "positive": (NORMAL.abs() + 1, 0.03077),
    "negative": (-NORMAL.abs() - 1, 0.02160),
    "small": (NORMAL * 1e-3, 0.07177),
    "subnormal scales": (NORMAL * 1e-5, 0.09572),
    "sparse": (NORMAL * (NORMAL.abs() > 2), 0.03728),
    "large": (NORMAL * 1e5, 0.07155),
    "constant": (torch.full((4, 256), 0.3), 0.00036),
}


def awkward_values():
    """Halves and ties to round, equal extremes of either sign, zeros, and scales that float16 cannot hold."""
    halves = torch.arange(-127, 129).clamp(max=127) - 0.5 * (torch.arange(256) % 32 > 0)
    halves[::32] = 127
    ties = torch.tensor([1.0, -1.0, 0.5, -0.0625]).repeat(64)
    special = torch.stack(
        [halves, ties, -ties, torch.zeros(256), torch.full((256,), 0.49999997).index_fill(0, torch.tensor(0), 127)]
    )
    scaled = randn(8, 256) * torch.tensor([1e-36, 1e-20, 1e-7, 1e-4, 1e-2, 1, 100, 1e4])[:, None]
    return torch.cat([special, scaled, randn(200, 256, seed=1)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("format", ["Q8_0", "Q4_0"])
def test_blocks_are_the_gguf_packages(format, dtype, device, monkeypatch):
    monkeypatch.setitem(encode.CHUNK_VALUES, device.type, 1 << 15)
    values = awkward_values().to(dtype)
    expected = gguf.quants.quantize(values.float().numpy(), gguf.GGMLQuantizationType[format])
    with torch.autocast(device.type):
        packed = gpuload.quantize(values.to(device).T.contiguous().T, format)
    assert (packed.format, packed.shape, packed.dtype, packed.device) == (format, values.shape, dtype, device)
    assert_same(packed.parts["blocks"], torch.from_numpy(expected))


@pytest.mark.parametrize("case", Q4_K_CASES)
def test_q4_k_is_as_close_as_ggmls(case, device):
    values, ggmls_error = Q4_K_CASES[case]
    blocks = gpuload.quantize(values.to(device), "Q4_K").parts["blocks"]
    decoded = Blocks("Q4_K", blocks.cpu().numpy()).values
    assert (decoded - values).norm() / values.norm() <= 1.02 * ggmls_error


@pytest.mark.parametrize("format", encode.ENCODERS)
def test_zeros_stay_zeros_and_stacks_keep_their_shape(format):
    assert not gpuload.quantize(torch.zeros(2, 3, 256), format).dequantize().any()
    assert gpuload.quantize(torch.zeros(0, 256), format).shape == (0, 256)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf"), 1e7])
@pytest.mark.parametrize("format", encode.ENCODERS)
def test_a_value_out_of_range_raises(format, value):
    values = randn(2, 256)
    values[1, 77] = value
    with pytest.raises(ValueError, match=f"which {format} cannot represent"):
        gpuload.quantize(values, format)


def test_bad_arguments():
    with pytest.raises(ValueError, match="'Q4_K', not 'Q5_K'"):
        gpuload.quantize(randn(2, 256), "Q5_K")
    with pytest.raises(ValueError, match="not whole Q4_K blocks"):
        gpuload.quantize(randn(2, 576), "Q4_K")
    with pytest.raises(TypeError, match=r"not torch\.int64"):
        gpuload.quantize(torch.arange(32), "Q8_0")
