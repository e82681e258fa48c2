"""Ways to check a kernel without a GPU. Tests that use them are marked `compiled`."""

import contextlib
import importlib.util
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

triton = pytest.importorskip("triton")


@pytest.fixture(scope="session")
def ptx_run(shared):
    """The PTX emulator: inside `with ptx_run.emulated() as launches`, kernels run on CPU tensors."""
    spec = importlib.util.spec_from_file_location("ptx_run", shared / "tools" / "ptx_run.py")
    module = sys.modules["ptx_run"] = importlib.util.module_from_spec(spec)  # dataclasses look it up there
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def compile_only():
    """Inside `with compile_only(80) as kernels`, a launch compiles for that architecture and runs nothing."""
    from triton.backends.compiler import GPUTarget

    @contextlib.contextmanager
    def divert(arch):
        kernels = []
        real_run = triton.JITFunction.run

        def run(function, *args, warmup, **kwargs):
            kernels.append(real_run(function, *args, warmup=True, **kwargs))
            return kernels[-1]

        driver = SimpleNamespace(
            get_current_device=lambda: f"sm_{arch}",  # Triton keeps one cache for each device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
        )
        with (
            mock.patch.object(triton.runtime.driver, "_active", driver),
            mock.patch.object(triton.JITFunction, "run", run),
        ):
            yield kernels

    return divert
