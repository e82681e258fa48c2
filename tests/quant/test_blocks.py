"""What only the torch decoders do. tests/kernels/test_blocks.py holds both backends to gguf.quants, type by type."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gpuload.benchmarks.synthetic_blocks import random_blocks
from gpuload.quant import blocks
from quant.block_checks import by_torch, check, hard_blocks

pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered:RuntimeWarning")


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["Q5_0", "Q4_K", "MXFP4", "IQ3_S"])
def test_in_several_chunks(device, name, mode, threads, monkeypatch):
    monkeypatch.setattr(blocks, "CPU_CHUNK", 768)
    monkeypatch.setattr(blocks, "DEVICE_CHUNK", 768)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    with mode():
        check(by_torch, name, hard_blocks(name), torch.bfloat16, device)


def test_it_leaves_the_thread_count_alone():
    before = torch.get_num_threads()
    check(by_torch, "Q4_K", random_blocks("Q4_K", 5000), torch.float32)
    with ThreadPoolExecutor(1) as fresh:
        assert torch.get_num_threads() == fresh.submit(torch.get_num_threads).result() == before


def test_it_does_not_import_triton():
    code = "import sys; sys.modules['triton'] = None; import gpuload.quant.blocks"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_too_few_blocks_raise_rather_than_leave_values_unset(monkeypatch):
    monkeypatch.setattr(blocks, "CPU_CHUNK", 64)
    with pytest.raises(RuntimeError):
        by_torch("Q4_0", torch.zeros(2 * 18, dtype=torch.uint8), torch.empty(4, 32))
