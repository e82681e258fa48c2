"""`stream`, `select`, `shard`, the read path, and failing in the middle of a load."""

import errno
import gc
import os
import resource
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import gpuload
from files import Blocks, assert_same, randn, write_gguf, write_safetensors, write_shards
from gpuload.runtime import devices
from gpuload.storage import local
from gpuload.transfer.plan import batches, schedule

TENSORS = {f"t{n:02}": randn(32, 64, seed=n) for n in range(40)}
EACH = 32 * 64 * 4


@pytest.fixture
def path(tmp_path):
    return write_safetensors(tmp_path / "m.safetensors", TENSORS)


@pytest.fixture
def allocated(monkeypatch):
    """Weak references to every destination and all staging."""
    made, empty = [], devices.empty

    def tracked(*args):
        tensor = empty(*args)
        made.append(weakref.ref(tensor))
        return tensor

    monkeypatch.setattr(devices, "empty", tracked)
    return made


@pytest.fixture(autouse=True)
def no_collector():
    """What a load lets go of must be free at once, and not when Python next looks for cycles."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def bytes_read(monkeypatch):
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(got := preadv(*args)) or got)
    return counts


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(schedule, "READ_AHEAD", 6 * EACH)
    monkeypatch.setattr(batches, "STREAM_BATCH", 2 * EACH)


def assert_released(allocated, path):
    assert allocated and [ref() for ref in allocated if ref() is not None] == []
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("gpuload")]
    assert not [fd for fd in os.scandir("/proc/self/fd") if os.path.realpath(fd).startswith(str(path))]


def test_stream_yields_in_file_order_tensors_to_keep(tmp_path, device, small_budget, tiny_chunks):
    items = list(TENSORS.items())
    write_shards(tmp_path, [dict(items[20:]), dict(items[:20])])
    kept = list(gpuload.stream(tmp_path, device))
    assert [name for name, _ in kept] == [name for name, _ in items[20:] + items[:20]]
    assert_same(dict(kept), TENSORS)


def test_stream_reads_ahead_within_its_budget(path, device, small_budget, allocated):
    ahead = []
    for _, tensor in gpuload.stream(path, device):
        ahead.append(sum(1 for ref in allocated if ref() is not None and ref().shape == tensor.shape) - 1)
    assert 4 <= max(ahead) <= 6


@pytest.mark.parametrize("leave", ["break", "close"])
def test_leaving_a_stream_releases_everything(leave, path, device, small_budget, allocated):
    if leave == "break":
        for _ in gpuload.stream(path, device):
            break
        del _
    else:
        next(tensors := gpuload.stream(path, device))
        tensors.close()
    assert len(allocated) < len(TENSORS)
    assert_released(allocated, path)


def test_select_and_rename(path, bytes_read):
    checkpoint = gpuload.open(path)
    chosen = checkpoint.select("t0[13]", "*39").rename(str.upper)
    assert_same(gpuload.load(chosen), {name.upper(): TENSORS[name] for name in ("t01", "t03", "t39")})
    assert sum(bytes_read) == 3 * EACH == chosen.stats.nbytes
    assert len(checkpoint) == 40
    with pytest.raises(ValueError, match="'t4\\*' matches no tensor"):
        checkpoint.select("t01", "t4*")
    with pytest.raises(gpuload.CheckpointError, match="'t00' and 't01' would both be named 't0'"):
        checkpoint.rename(lambda name: name[:2])


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_only_a_shards_bytes_are_read(dim, tmp_path, device, bytes_read):
    wide = randn(9, 60000)
    checkpoint = gpuload.open(write_safetensors(tmp_path / "m.safetensors", {"w": wide}))
    mine = gpuload.load(checkpoint.shard({"w": dim}, rank=1, world_size=3), device)["w"]
    assert_same(mine, wide.chunk(3, dim)[1])
    assert sum(bytes_read) == mine.nbytes


def test_a_narrow_column_shard_reads_through_its_gaps(tmp_path, device, bytes_read):
    wide = randn(200, 384)
    checkpoint = gpuload.open(write_safetensors(tmp_path / "m.safetensors", {"w": wide}))
    mine = gpuload.load(checkpoint.shard({"w": 1}, rank=1, world_size=3), device)["w"]
    assert_same(mine, wide[:, 128:256])
    assert bytes_read == [wide.nbytes - 2 * 128 * 4]


def test_uneven_shards_follow_torch_chunk(tmp_path, device):
    tensors = {"w": randn(5, 3000), "whole": randn(3)}
    checkpoint = gpuload.open(write_safetensors(tmp_path / "m.safetensors", tensors))
    for rank, rows in enumerate([slice(0, 2), slice(2, 4), slice(4, 5), slice(0, 0)]):
        mine = checkpoint.shard({"w": 0}, rank=rank, world_size=4)
        assert_same(gpuload.load(mine, device), tensors | {"w": tensors["w"][rows]})


@pytest.mark.parametrize("dequantize", [True, False])
@pytest.mark.parametrize("world", [2, 3])
def test_shards_of_packed_permuted_and_fused_weights(dequantize, world, converted, device):
    checkpoint = gpuload.open(converted("mixtral").q8, experts="fused")
    whole = gpuload.load(checkpoint, "cpu")
    columns = {"*.o_proj.weight": 1} if world == 2 else {"*.down_proj": 2}
    dims = {"*.[qk]_proj.weight": 0, "*.gate_up_proj": 1, **columns}
    for rank in range(world):
        mine = gpuload.load(checkpoint.shard(dims, rank=rank, world_size=world), device, dequantize=dequantize)
        expected = dict(whole)
        for glob, dim in dims.items():
            for name in checkpoint.select(glob):
                halves = whole[name].chunk(2, 1) if "gate_up" in name else [whole[name]]
                expected[name] = torch.cat([half.chunk(world, dim)[rank] for half in halves], dim)
                assert isinstance(mine[name], gpuload.QuantTensor) != dequantize
        assert_same(mine, expected)
    experts = gpuload.load(checkpoint.shard({"*.experts.*": 0}, rank=1, world_size=2), device, dequantize=dequantize)
    assert_same(experts, {name: tensor[2:] if ".experts." in name else tensor for name, tensor in whole.items()})


@pytest.mark.parametrize(
    ("stored", "dim", "rows"),
    [
        ({"mlp.gate_up_proj.weight": (8, 3)}, 0, [2, 3, 6, 7]),
        ({"experts.gate_up_proj": (2, 8, 3), "experts.down_proj": (2, 3, 4)}, 1, [2, 3, 6, 7]),
        ({"experts.gate_up_proj": (2, 3, 8), "experts.down_proj": (2, 4, 3)}, 2, [2, 3, 6, 7]),
        (
            {"experts.gate_up_proj": (2, 3, 8), "experts.down_proj": (2, 4, 3), "experts.gate_up_proj_bias": (2, 8)},
            2,
            [4, 5, 6, 7],
        ),
    ],
    ids=["phi3", "transformers", "llama4", "gpt-oss"],
)
def test_gate_and_up_that_were_stored_fused(stored, dim, rows, tmp_path):
    tensors, name = {key: randn(*shape) for key, shape in stored.items()}, next(iter(stored))
    checkpoint = gpuload.open(write_safetensors(tmp_path / "m.safetensors", tensors))
    mine = gpuload.load(checkpoint.shard({name: dim}, rank=1, world_size=2))
    assert_same(mine[name], tensors[name].index_select(dim, torch.tensor(rows)))


@pytest.mark.parametrize(
    ("dims", "rank", "message"),
    [
        ({"w": 1}, 0, "'w'.*inside a Q4_K block of 256"),
        ({"x": 0}, 0, "matches no tensor"),
        ({"w": 2}, 0, "no dimension 2"),
        ({"w": 0}, 4, "rank 4"),
        ({"v": 0, "v*": 1}, 0, "both 0 and 1"),
    ],
)
def test_bad_shards(dims, rank, message, tmp_path):
    checkpoint = gpuload.open(write_gguf(tmp_path / "m.gguf", {"w": Blocks.random("Q4_K", 4, 512), "v": randn(4, 4)}))
    with pytest.raises(ValueError, match=message):
        checkpoint.shard(dims, rank=rank, world_size=4)


def test_neighbours_share_a_read(path, bytes_read):
    gpuload.load(path)
    assert bytes_read == [40 * EACH]


@pytest.mark.parametrize("io", ["buffered", "direct"])
def test_short_reads(io, path, device, monkeypatch):
    preadv = os.preadv
    monkeypatch.setenv("GPULOAD_IO", io)
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, offset: preadv(fd, [buffers[0][:4096]], offset))
    assert_same(gpuload.load(path, device), TENSORS)


def test_direct_reads_fall_back_where_refused(path, device, monkeypatch):
    refusals, real = [], os.open

    def refusing(file, flags, *args):
        if flags & os.O_DIRECT:
            refusals.append(file)
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(file, flags, *args)

    monkeypatch.setattr(os, "open", refusing)
    assert_same(gpuload.load(path, device), TENSORS)
    assert not refusals
    monkeypatch.setattr(local.Folder, "is_cached", lambda *_: False)
    assert_same(gpuload.load(path, device), TENSORS)
    assert refusals


@pytest.mark.parametrize(("code", "cached"), [(None, True), (errno.EAGAIN, False), (errno.EOPNOTSUPP, None)])
def test_a_probe_tells_whether_a_file_is_cached(code, cached, path, monkeypatch):
    def probe(*_):
        if code:
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "preadv", probe)
    folder, name = local.find(path)
    assert folder.is_cached(folder.blob(name)._replace(size=1 << 30)) is cached


def test_a_probe_that_the_disk_answered_in_time_is_a_miss(path, monkeypatch):
    usage = SimpleNamespace(ru_inblock=0)

    def probe(*_):
        usage.ru_inblock += 8

    monkeypatch.setattr(os, "preadv", probe)
    monkeypatch.setattr(resource, "getrusage", lambda _: usage)
    folder, name = local.find(path)
    assert folder.is_cached(folder.blob(name)._replace(size=1 << 30)) is False


def disk_error(path):
    raise OSError(errno.EIO, "Input/output error")


def replace(path):
    time.sleep(0.02)  # file times move in ticks
    os.replace(write_safetensors(path.with_name("new"), {name: -t for name, t in TENSORS.items()}), path)


@pytest.mark.parametrize(
    ("accident", "raised", "message"),
    [
        (disk_error, OSError, "Input/output error.*m.safetensors"),
        (lambda path: os.truncate(path, 20_000), gpuload.CheckpointError, "m.safetensors: tensor 't.*shrank"),
        (replace, gpuload.CheckpointError, "m.safetensors: tensor 't.*changed"),
        (lambda path: os.kill(os.getpid(), signal.SIGINT), KeyboardInterrupt, None),
    ],
)
def test_failing_in_the_middle(accident, raised, message, path, device, allocated, monkeypatch, tiny_chunks):
    turns, preadv = iter(range(10**6)), os.preadv

    def unlucky(*args):
        if next(turns) == 20:
            accident(path)
        return preadv(*args)

    monkeypatch.setattr(os, "preadv", unlucky)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it otherwise
    try:
        with pytest.raises(raised, match=message) as caught:
            gpuload.load(path, device)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_released(allocated, path)
    assert caught.tb is not None  # the traceback is alive, as in a notebook
    assert_same(gpuload.load(write_safetensors(path, TENSORS), device), TENSORS)


def test_threads_load_at_once(tmp_path, device, backend, tiny_chunks):
    stored = [Blocks.random("Q4_0", 8, 512, seed=n) for n in range(4)]
    paths = [write_gguf(tmp_path / f"{n}.gguf", {"w": blocks}) for n, blocks in enumerate(stored)]
    with ThreadPoolExecutor(4) as pool:
        for weights, blocks in zip(
            pool.map(lambda p: gpuload.load(p, device, backend=backend), paths), stored, strict=True
        ):
            assert_same(weights["w"], blocks.values.bfloat16())
