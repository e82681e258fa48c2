"""Ways to check a kernel without a GPU. Tests that use `compile_only` are marked `compiled`."""

import contextlib
import mmap
import runpy
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")


@pytest.fixture(scope="session")
def compile_only():
    """Inside `with compile_only(80) as kernels`, a launch compiles for that architecture and runs nothing.

    One of AMD's is named by text, such as "gfx942".
    """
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
            get_current_target=lambda: (
                GPUTarget("hip", arch, 64) if isinstance(arch, str) else GPUTarget("cuda", arch, 32)
            ),
        )
        with (
            mock.patch.object(triton.runtime.driver, "_active", driver),
            mock.patch.object(triton.JITFunction, "run", run),
        ):
            yield kernels

    return divert


@pytest.fixture(scope="session")
def sass_bound():
    """The script that counts a kernel's machine code."""
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "bench/sass_bound.py")))


@pytest.fixture
def sparse():
    """Allocate in sparse files, so that only the pages touched exist."""

    def allocate(size, dtype):
        with tempfile.TemporaryFile() as file:
            file.truncate(size * dtype.itemsize)
            return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=dtype)

    return allocate
