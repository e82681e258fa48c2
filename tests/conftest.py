import functools
import gc
import importlib.util
import os
from pathlib import Path

import pytest

# OpenMP reads this as torch is imported. Its idle threads would otherwise spin, on the cores of pytest's other workers.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import torch

# Triton reads this on import. `make test` runs once more with 0, for the tests marked `compiled`.
INTERPRETED = os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1") == "1"

# For each marker, and each fixture: whether this process has what it stands for, and what that is.
MARKERS = {
    "cuda": (torch.cuda.is_available(), "a CUDA device"),
    "compiled": (not INTERPRETED, "TRITON_INTERPRET=0"),
    "hub": (os.environ.get("GPULOAD_HUB"), "GPULOAD_HUB"),
    "vllm": (importlib.util.find_spec("vllm"), "vLLM"),
}
FIXTURES = {
    "second_gpu": (torch.cuda.device_count() != 1, "a second CUDA device"),
    "shared": (os.environ.get("GPULOAD_SHARED"), "GPULOAD_SHARED"),
}
UNMET = {name: what for name, (is_met, what) in (MARKERS | FIXTURES).items() if not is_met}


def can_run(item):
    """Whether this process has all that a test needs. The others are deselected, since skips would bury the result."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    launches_triton = "triton_device" in item.fixturenames or parameters.get("backend") == "triton"
    if launches_triton and "device" in parameters and (parameters["device"] == "cpu") != INTERPRETED:
        return False  # Triton runs on the CPU when interpreted, and on CUDA when not
    needs = {marker.name for marker in item.iter_markers()} | (FIXTURES.keys() & item.fixturenames)
    return not needs & UNMET.keys()


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not can_run(item)])
    items[:] = filter(can_run, items)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that torch and transformers made on import


def pytest_terminal_summary(terminalreporter):
    if UNMET:
        terminalreporter.write_line(
            f"Left out: tests that need {', '.join(UNMET.values())}. See docs/contributing/README.md."
        )


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def second_gpu():
    return torch.device("cuda", 1)


@pytest.fixture
def triton_device(device):
    """A device on which Triton launches run: CUDA, or the CPU under the interpreter."""
    return device


@pytest.fixture(params=["torch", "triton"])
def backend(request, device):
    return request.param


@pytest.fixture(scope="session")
def shared():
    """The folder of conformance files that other programs made."""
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
def ptx_run():
    """The PTX emulator: inside `with ptx_run.emulated() as launches`, kernels run on CPU tensors."""
    import ptx_run

    return ptx_run
