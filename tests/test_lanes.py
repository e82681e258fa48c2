"""The CUDA path's ordering, run against streams that execute nothing until something waits for them."""

import threading
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gpuload
from files import Blocks, assert_same, bits, randn, write_gguf
from gpuload.quant import decode, memory
from gpuload.transfer import lane, place


class Stream:
    def __init__(self, device=None):
        self.queue, self.done, self.lock = [], 0, threading.RLock()

    def run_until(self, count):
        with self.lock, torch.inference_mode():
            while self.done < count:
                self.queue[self.done]()
                self.done += 1

    def synchronize(self):
        self.run_until(len(self.queue))

    def record_event(self):
        return self, len(self.queue)

    def wait_event(self, event):
        self.queue.append(lambda: event[0].run_until(event[1]))


class Deferring(TorchDispatchMode):
    """Queues every operation that touches data, and poisons what it returns."""

    def __init__(self, stream):
        super().__init__()
        self.stream = stream

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if func.is_view or "empty" in func.__name__ or func is torch.ops.aten._unsafe_view.default:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            self.stream.queue.append(lambda: func(*args, **kwargs))
            return kwargs.get("out", args[0])
        result = func(*args, **kwargs).fill_(77)
        self.stream.queue.append(lambda: result.copy_(func(*args, **kwargs)))
        return result


class Device:
    """What the lanes use of `torch.cuda`."""

    def __init__(self):
        self.caller, self.side_streams = Stream(), []

    def Stream(self, device):
        self.side_streams.append(Stream())
        return self.side_streams[-1]

    def current_stream(self, device):
        return self.caller

    def set_device(self, device):
        pass

    @contextmanager
    def stream(self, stream):
        with Deferring(stream):
            yield

    def synchronize(self):
        for stream in *self.side_streams, self.caller:
            stream.synchronize()


@pytest.fixture
def deferred(monkeypatch):
    device, allocate = Device(), memory.empty

    def recycled(*args):
        # torch hands out memory that work still queued on the caller's stream will write to.
        tensor = allocate(*args)
        if threading.current_thread() is threading.main_thread():
            device.caller.queue.append(lambda: bits(tensor).fill_(0xEE))
        return tensor

    monkeypatch.setattr(lane, "streams", lambda _: device)
    monkeypatch.setattr(memory, "empty", recycled)
    monkeypatch.setattr(lane, "SMALL_BYTES", 2048)
    monkeypatch.setenv("GPULOAD_STAGING_BYTES", "6000")
    monkeypatch.setenv("GPULOAD_THREADS", "3")
    return device


@pytest.fixture
def model(tmp_path):
    stored = {f"small{n}": randn(7 + n, seed=n) for n in range(9)}
    stored |= {"dma": randn(40, 20), "cast": randn(50, 64, dtype=torch.float16), "large": randn(90, 64)}
    stored |= {"q": Blocks.random("Q4_K", 64, 512), "q8": Blocks.random("Q8_0", 40, 128)}
    expected = {name: (t if torch.is_tensor(t) else t.values).float() for name, t in stored.items()}
    return write_gguf(tmp_path / "m.gguf", stored), expected


@pytest.mark.parametrize("io", ["buffered", "direct"])
def test_lanes_order_their_work(deferred, model, io, monkeypatch):
    monkeypatch.setenv("GPULOAD_IO", io)
    weights = gpuload.load(model[0], "cpu", torch.float32)
    assert_same(weights, model[1])
    assert sum(len(stream.queue) for stream in deferred.side_streams) > 30
    deferred.synchronize()
    assert_same(weights, model[1])


def test_a_streamed_tensor_is_complete_when_yielded(deferred, model):
    assert_same({name: t.clone() for name, t in gpuload.stream(model[0], "cpu", torch.float32)}, model[1])


@pytest.mark.parametrize("removed", ["synchronize", "wait_event"])
def test_the_check_fails_without_either_synchronization(deferred, model, removed, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Stream, removed, lambda *_: None)
        weights = gpuload.load(model[0], "cpu", torch.float32)
    deferred.synchronize()
    with pytest.raises(AssertionError):
        assert_same(weights, model[1])


def test_a_failing_lane_still_drains_its_stream(deferred, model, monkeypatch):
    def fail(*_):
        raise RuntimeError("launch failed")

    monkeypatch.setattr(decode, "decode", fail)
    with pytest.raises(RuntimeError, match="launch failed"):
        gpuload.load(model[0], "cpu")
    assert deferred.side_streams
    assert all(stream.done == len(stream.queue) for stream in deferred.side_streams)


def test_quantized_bytes_cross_packed_and_large_dense_ones_skip_staging(deferred, model, monkeypatch):
    staged = []

    def spy(items, *args):
        staged.extend(items)
        place.place(items, *args)

    monkeypatch.setattr(lane, "place", spy)
    gpuload.load(model[0], "cpu")
    assert sum(item.nbytes for item in staged if item.piece.name == "q") == 64 * 2 * 144
    assert not {"dma", "large"} & {item.piece.name for item in staged}


@pytest.mark.cuda
def test_a_busy_caller_stream_cannot_overwrite_the_weights(model):
    with torch.cuda.stream(torch.cuda.Stream()):
        gpuload.load(model[0], "cuda", torch.float32)  # compile first
        recycled = [torch.empty_like(tensor, device="cuda") for tensor in model[1].values()]
        torch.cuda._sleep(500_000_000)
        while recycled:
            recycled.pop().fill_(7)
        weights = gpuload.load(model[0], "cuda", torch.float32)
    torch.cuda.synchronize()
    assert_same(weights, model[1])
