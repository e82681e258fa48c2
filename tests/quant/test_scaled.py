"""What only the torch decoder does: cut a weight into regions. tests/kernels/test_scaled.py checks its values."""

import pytest

from gpuload.quant import scaled as twin
from scaled_weights import F32, SPECS, check, make

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy, on overflow and NaN


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("shape", [(2, 168, 300), (2, 136, 384), (11, 8, 32)])
def test_across_regions(name, shape, device, monkeypatch):
    monkeypatch.setattr(twin, "CPU_CHUNK", 32 * 128)
    monkeypatch.setattr(twin, "DEVICE_CHUNK", 32 * 128)
    check(twin.decode_scaled, make(SPECS[name], shape), F32, device)
