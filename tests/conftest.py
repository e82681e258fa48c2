import functools
import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch

# Triton reads this on import. `make test` runs once more with 0, for the tests marked `compiled`.
INTERPRETED = os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1") == "1"

UNMET = {
    "cuda": (not torch.cuda.is_available(), "no CUDA device"),
    "compiled": (INTERPRETED, "runs in the second pass, with TRITON_INTERPRET=0"),
    "hub": (not os.environ.get("GPULOAD_HUB"), "GPULOAD_HUB is not set"),
}


def pytest_runtest_setup(item):
    for marker, (unmet, reason) in UNMET.items():
        if unmet and item.get_closest_marker(marker):
            pytest.skip(reason)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def second_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    return torch.device("cuda", 1)


@pytest.fixture
def triton_device(device):
    """A device on which Triton launches run: CUDA, or the CPU under the interpreter."""
    if (device.type == "cpu") != INTERPRETED:
        pytest.skip("Triton runs on the CPU when interpreted, and on CUDA when not")
    return device


@pytest.fixture(params=["torch", "triton"])
def backend(request, device):
    if request.param == "triton":
        request.getfixturevalue("triton_device")
    return request.param


@pytest.fixture(scope="session")
def shared():
    """The folder of conformance files and tools that other programs made."""
    if not os.environ.get("GPULOAD_SHARED"):
        pytest.skip("GPULOAD_SHARED is not set")
    return Path(os.environ["GPULOAD_SHARED"]).resolve(strict=True)


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """A tiny model of `llama_cpp.CASES` by name, built once."""
    import llama_cpp

    return functools.cache(lambda case: llama_cpp.Converted(case, tmp_path_factory.mktemp(case)))


@pytest.fixture
def tiny_chunks(monkeypatch):
    monkeypatch.setenv("GPULOAD_STAGING_BYTES", "1000")


@pytest.fixture(scope="session")
def ptx_run(shared):
    """The PTX emulator: inside `with ptx_run.emulated() as launches`, kernels run on CPU tensors."""
    spec = importlib.util.spec_from_file_location("ptx_run", shared / "tools" / "ptx_run.py")
    module = sys.modules["ptx_run"] = importlib.util.module_from_spec(spec)  # dataclasses look it up there
    spec.loader.exec_module(module)
    return module
