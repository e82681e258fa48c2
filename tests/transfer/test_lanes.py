"""What the lanes do with a window: their calls, and their order against the caller's streams."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import gpuload
from files import Blocks, assert_equal_values, assert_same, randn, write_gguf, write_safetensors
from gpuload.checkpoint import tensors_of
from gpuload.quant import decode
from gpuload.runtime import native
from gpuload.runtime.devices import DTYPES
from gpuload.transfer.plan import batches, schedule
from gpuload.transfer.plan.targets import make_target
from gpuload.transfer.plan.windows import STAGED
from gpuload.transfer.run import lane, place, tables

DATA = Path(__file__).parents[1] / "data"
SCALED = sorted(path.parent for path in DATA.glob("*/ORIGIN.txt"))


@pytest.fixture
def model(tmp_path):
    stored = {f"small{n}": randn(7 + n, seed=n) for n in range(9)}
    stored |= {"dma": randn(40, 20), "cast": randn(50, 64, dtype=torch.float16), "large": randn(90, 64)}
    stored |= {"q": Blocks.random("Q4_K", 64, 512), "q8": Blocks.random("Q8_0", 40, 128)}
    expected = {name: (t if torch.is_tensor(t) else t.values).float() for name, t in stored.items()}
    return write_gguf(tmp_path / "m.gguf", stored), expected


def planned_windows(path, device, dtype=None, into=None, backend="torch"):
    checkpoint = tensors_of(gpuload.open(path))
    targets = [make_target(name, t, device, dtype or own_dtype(t), into=into) for name, t in checkpoint.items()]
    plan = schedule.plan(targets, backend, streaming=False)
    return [window for phase in schedule.phases(plan) for window in schedule.windows_to_fetch(plan, phase)]


def own_dtype(tensor):
    return DTYPES.get(tensor.format, torch.bfloat16)


class LazyCopier(native.HostCopier):
    """As on a GPU, no copy is sure to have happened until something waits for it."""

    def __init__(self):
        self.queued = []

    def send(self, *copy):
        self.queued.append(copy)

    def synchronize(self):
        while self.queued:
            super().send(*self.queued.pop(0))


@pytest.fixture
def lazy_copiers(monkeypatch):
    made = []
    monkeypatch.setattr(native, "copier", lambda *_: made.append(LazyCopier()) or made[-1])
    monkeypatch.setenv("GPULOAD_IO", "direct")  # so that the CPU, too, copies from the lane's buffer
    monkeypatch.setenv("GPULOAD_STAGING_BYTES", "6000")
    return made


def test_a_tensor_is_complete_when_it_is_yielded(lazy_copiers, model):
    path, expected = model
    assert_same({name: t.clone() for name, t in gpuload.stream(path, "cpu", torch.float32)}, expected)
    assert lazy_copiers


def test_a_failing_lane_leaves_no_copy_in_flight(lazy_copiers, model, monkeypatch):
    def fail(*_):
        raise RuntimeError("launch failed")

    monkeypatch.setattr(decode, "decode", fail)
    with pytest.raises(RuntimeError, match="launch failed"):
        gpuload.load(model[0], "cpu")
    assert lazy_copiers and not any(copier.queued for copier in lazy_copiers)


def test_quantized_bytes_cross_packed_and_dense_ones_skip_staging(model, device):
    copies = [copy for window in planned_windows(model[0], device) for read in window.reads for copy in read.copies]
    assert sum(copy.nbytes for copy in copies if copy.destination == STAGED) == 64 * 2 * 144 + 40 * 4 * 34


@pytest.mark.parametrize(
    ("columns", "aligned"),
    [(slice(0, 64), True), (slice(4, 68), True), (slice(1, 65), False), (slice(0, 128, 2), False)],
)
@pytest.mark.parametrize("width", [128, 129])
def test_wide_stores_are_only_for_aligned_rows(width, columns, aligned, tmp_path, device):
    """On a GPU, a wide store to any other address is a fault."""
    blocks = Blocks.random("Q8_0", 4, 64)
    module = torch.nn.ParameterDict({"w": torch.zeros(4, width, device=device)[:, columns]})
    path = write_gguf(tmp_path / "m.gguf", {"w": blocks})
    gpuload.load_into(module, path)
    assert_same(module["w"].detach(), blocks.values)
    (window,) = planned_windows(path, device, torch.float32, into=module["w"].detach())
    assert [decoding.aligned for decoding in window.jobs] == [aligned and width == 128]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_small_pieces_share_one_launch(dtype, tmp_path, triton_device, monkeypatch):
    monkeypatch.setattr(schedule, "_FEW_COPIES", 39)
    tensors = {f"experts.{n}.w": randn(5, 7, seed=n) for n in range(40)}
    path = write_safetensors(tmp_path / "m.safetensors", tensors)
    weights = gpuload.load(path, triton_device, dtype, backend="triton")
    assert_same(weights["experts.w"], torch.stack(list(tensors.values())).to(dtype))
    (window,) = planned_windows(path, triton_device, dtype, backend="triton")
    assert [len(jobs) for jobs in window.jobs.values()] == [40]


@pytest.mark.parametrize("layout", ["stacked", "fused"])
def test_an_expert_is_decoded_straight_into_its_slot(layout, tmp_path, device, monkeypatch):
    stored = {f"blk.0.ffn_{half}_exps.weight": Blocks.random("Q4_0", 1, 4, 64) for half in ("gate", "up")}
    written, real = [], decode.decode
    monkeypatch.setattr(decode, "decode", lambda f, p, out, b: written.append(out) or real(f, p, out, b))
    path = write_gguf(tmp_path / "m.gguf", stored, "qwen3moe")
    owned = {
        t.untyped_storage().data_ptr() for t in gpuload.load(path, device, experts=layout, backend="torch").values()
    }
    assert sum(out.numel() for out in written if out.untyped_storage().data_ptr() in owned) == 2 * 4 * 64


@pytest.mark.parametrize("case", SCALED, ids=lambda path: path.name)
def test_the_callers_thread_does_not_decode(case, device, backend, monkeypatch):
    threads = set()

    def watch(function):
        return lambda *args: threads.add(threading.current_thread()) or function(*args)

    def watched_kernel(*args, real=tables.kernel_for):
        kernel = real(*args)
        return kernel and kernel._replace(launch=watch(kernel.launch))

    monkeypatch.setattr(lane, "place", watch(lane.place))
    monkeypatch.setattr(tables, "kernel_for", watched_kernel)
    gpuload.load(case / "checkpoint", device, backend=backend)
    assert threads and threading.current_thread() not in threads


def test_scales_that_any_column_may_use_are_read_once(monkeypatch):
    source = DATA / "gptq_v2_3bit_g64_asym_ragged/checkpoint"
    whole = gpuload.load(source, "cpu").report.bytes_read
    monkeypatch.setattr(batches, "SCALE_BYTES", 16)
    assert gpuload.load(source, "cpu").report.bytes_read <= whole


def test_large_results_are_decoded_in_slices(model, device, monkeypatch):
    monkeypatch.setattr(place, "_SCRATCH_VALUES", 600)
    path, expected = model
    assert_same(gpuload.load(path, device, torch.float64), {name: t.double() for name, t in expected.items()})


def load_on_a_busy_stream(source, **options):
    """The allocator hands out memory that work still queued on the caller's stream will write to."""
    with torch.cuda.stream(torch.cuda.Stream()):
        recycled = list(gpuload.load(source, "cuda", **options).values())  # this compiles, too
        recycled += [torch.empty(size, dtype=torch.uint8, device="cuda") for size in (1 << 19, 1 << 20, 12 << 20)]
        torch.cuda._sleep(500_000_000)
        while recycled:
            recycled.pop().zero_()
        weights = gpuload.load(source, "cuda", **options)
    return {name: tensor.cpu() for name, tensor in weights.items()}  # on a third stream, which waits for nothing


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_busy_caller_stream_cannot_overwrite_the_weights(backend, model):
    path, expected = model
    assert_same(load_on_a_busy_stream(path, dtype=torch.float32, backend=backend), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("case", SCALED, ids=lambda path: path.name)
def test_scaled_decodes_against_other_streams(case, backend, monkeypatch):
    monkeypatch.setenv("GPULOAD_STAGING_BYTES", "9000")  # one lane brings the scales, and others the codes
    weights = load_on_a_busy_stream(case / "checkpoint", backend=backend)
    assert_equal_values(weights, load_file(case / "expected.safetensors"))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_neighbours_in_the_file_go_to_different_devices(dtype, tmp_path, second_gpu):
    stored = {f"{n}.weight": Blocks.random("Q8_0", 8, 32, seed=n) if n % 2 else randn(8, 32, seed=n) for n in range(9)}
    places = [torch.device("cuda", 0), second_gpu, torch.device("cpu")] * 3
    layers = torch.nn.ModuleList(torch.nn.Linear(32, 8, False, place, dtype) for place in places)
    gpuload.load_into(layers, write_gguf(tmp_path / "m.gguf", stored))
    assert [layer.weight.device for layer in layers] == places
    expected = {name: (t if torch.is_tensor(t) else t.values).to(dtype) for name, t in stored.items()}
    assert_same(layers.state_dict(), expected)


@pytest.mark.cuda
def test_a_load_leaves_the_current_device_alone(model, second_gpu):
    path, expected = model
    weights = gpuload.load(path, second_gpu, torch.float32, backend="triton")
    assert_same(weights, expected)
    assert {tensor.device for tensor in weights.values()} == {second_gpu}
    assert torch.cuda.current_device() == 0


FIRST_CALL = """
import json, sys, gpuload
gpuload.load(sys.argv[1], sys.argv[2])
tables = sys.modules.get("gpuload.transfer.run.tables")
print(json.dumps(["triton" in sys.modules, tables.kernel_for.cache_info().currsize if tables else 0]))
"""


def first_call(path, device):
    done = subprocess.run([sys.executable, "-c", FIRST_CALL, path, str(device)], capture_output=True, check=True)
    return json.loads(done.stdout)


def test_a_dense_load_does_not_import_triton(tmp_path, device):
    tensors = {f"layers.{n}.experts.{e}.w": randn(3, 3) for n in range(30) for e in range(100)}
    assert first_call(write_safetensors(tmp_path / "m.safetensors", tensors), device) == [False, 0]


@pytest.mark.cuda
def test_a_load_compiles_only_what_it_uses(model):
    assert first_call(model[0], "cuda") == [True, 2]
