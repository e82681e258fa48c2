"""No mode of torch, and no fork, changes what a load gives."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode

import gpuload
from files import Blocks, assert_equal_values, assert_same, write_gguf

DATA = Path(__file__).parents[1] / "data"


class DefaultDtype:
    def __enter__(self):
        torch.set_default_dtype(torch.float64)

    def __exit__(self, *_):
        torch.set_default_dtype(torch.float32)


class Deterministic:
    """In this mode `torch.empty` fills its memory."""

    def __enter__(self):
        torch.use_deterministic_algorithms(True)

    def __exit__(self, *_):
        torch.use_deterministic_algorithms(False)


class FlushDenormals:
    """A thread inherits this from the one that starts it."""

    def __enter__(self):
        torch.set_flush_denormal(True)

    def __exit__(self, *_):
        torch.set_flush_denormal(False)


class Passing(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


MODES = {
    "autocast": lambda device: torch.autocast(device.type, torch.bfloat16),
    "inference": lambda _: torch.inference_mode(),
    "meta": lambda _: torch.device("meta"),
    "default dtype": lambda _: DefaultDtype(),
    "deterministic": lambda _: Deterministic(),
    "flush denormals": lambda _: FlushDenormals(),
    "function mode": lambda _: Passing(),
    "fake tensors": lambda _: FakeTensorMode(),
}


@pytest.mark.parametrize("mode", MODES)
def test_the_callers_modes_change_nothing(mode, tmp_path, device):
    blocks = Blocks.random("Q4_K", 2, 256)
    tiny = torch.tensor([1e-40, 3e-39, 1.0])
    path = write_gguf(tmp_path / "m.gguf", {"w": blocks, "tiny": tiny})
    expected = {"w": blocks.values.bfloat16(), "tiny": tiny.bfloat16()}
    with MODES[mode](device):
        results = [gpuload.load(path, device, torch.bfloat16, dequantize=dequantize) for dequantize in (True, False)]
        results.append(dict(gpuload.stream(path, device, torch.bfloat16)))
        rows = gpuload.open(path)["w"][1:, 3:9].load(device)
        scaled = gpuload.load(DATA / "awq_g128/checkpoint", device)
    for weights in results:
        assert_same(weights, expected)
    assert_same(rows, expected["w"][1:, 3:9])
    assert_equal_values(scaled, load_file(DATA / "awq_g128/expected.safetensors"))


FORKING = """
import os, signal, sys, threading, torch, gpuload
from gpuload.runtime import host_buffers
from gpuload.transfer.plan import batches

def in_a_child(function):
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            print(function(), flush=True)
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def loads_the_same():
    again = gpuload.load(sys.argv[1], "cpu")
    return all(bytes(again[name].untyped_storage()) == bytes(t.untyped_storage()) for name, t in first.items())

torch.set_num_threads(2)
batches.STREAM_BATCH = 1
first = gpuload.load(sys.argv[1], "cpu")
holder = threading.Thread(target=host_buffers._lock.acquire)
holder.start()
holder.join()
in_a_child(loads_the_same)
host_buffers._forget_all()
tensors = gpuload.stream(sys.argv[1], "cpu")
next(tensors)
in_a_child(lambda: next(tensors))
in_a_child(tensors.close)
print(1 + len(list(tensors)) == len(first))
"""


def test_a_forked_child_loads_anew_but_cannot_go_on_with_a_stream():
    command = [sys.executable, "-c", FORKING, DATA / "fp8_block128_ragged/checkpoint"]
    loaded, went_on, closed, parent = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    assert (loaded, closed, parent) == ("True", "None", "True")
    assert "cannot go on in a forked child" in went_on
