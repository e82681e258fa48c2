import gc
import importlib.metadata
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch

import gpuload.onnx
from gpuload import CheckpointError, QuantTensor
from gpuload.onnx import Session

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
onnx_parser = pytest.importorskip("onnx.parser")

CUDA = "CUDAExecutionProvider"
AFFINE = """(float[batch, 4] x, float[4] shift) => (float[batch, 4] y, float[batch, 4] doubled) <float two = {2}> {
    doubled = Mul(x, two)
    y = Add(doubled, shift)
}"""


def parse(graph):
    return onnx_parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> graph {graph}')


@pytest.fixture
def save(tmp_path):
    def write(model, **options):
        onnx.save(parse(model) if isinstance(model, str) else model, tmp_path / "model.onnx", **options)
        return tmp_path / "model.onnx"

    return write


@pytest.fixture
def device(device):
    if device.type == "cuda" and CUDA not in onnxruntime.get_available_providers():
        pytest.skip("onnxruntime-gpu is not installed")
    return device


def test_ordered_and_named_inputs_with_a_dynamic_batch(save, device):
    session = Session(save(AFFINE), device)
    assert (session.input_names, session.output_names, session.device) == (["x", "shift"], ["y", "doubled"], device)
    assert "x, shift -> y, doubled" in repr(session)
    shift = torch.arange(4.0, device=device)
    for batch in (3, 1, 0, 17):
        x = torch.randn(batch, 4, device=device)
        for result in (session.run(x, shift), session.run(x, shift=shift), session.run(shift=shift, x=x)):
            assert list(result) == ["y", "doubled"]
            torch.testing.assert_close(result, {"y": 2 * x + shift, "doubled": 2 * x}, rtol=0, atol=0)


def test_views_and_tensors_with_gradients(save, device):
    session, base = Session(save(AFFINE), device), torch.randn(4, 9, device=device, requires_grad=True)
    negated = torch.randn(1, 4, dtype=torch.complex64, device=device).conj().imag
    views = base.T, base[:, 1:5], base.flatten()[1:13].view(3, 4), base[0, :4].expand(5, 4)
    for x in (*views, negated, torch.nn.Parameter(base[:, :4])):
        assert torch.equal(session.run(x, torch.zeros(4, device=device))["y"], 2 * x)


def test_only_a_misaligned_input_is_copied(save):
    session = Session(save(AFFINE), "cpu")
    values = torch.zeros(8)
    real = onnxruntime.IOBinding.bind_input
    with mock.patch.object(onnxruntime.IOBinding, "bind_input", autospec=True, side_effect=real) as bind:
        session.run(values[4:].view(1, 4), values[1:5])
    aligned, misaligned = (call.args[-1] for call in bind.mock_calls)
    assert aligned == values[4:].data_ptr()
    assert misaligned % 16 == 0


@pytest.mark.parametrize("type_name", gpuload.onnx.ELEMENT_TYPES)
def test_every_dtype(type_name, save, device):
    name = type_name.removeprefix("tensor(").removesuffix(")")
    session = Session(save(f"({name}[n] x) => ({name}[n] y) {{ y = Identity(x) }}"), device)
    x = torch.tensor([0, 1, 100]).to(device, getattr(torch, name))
    y = session.run(x)["y"]
    assert (y.dtype, y.device, y.tolist()) == (x.dtype, device, x.tolist())


def test_output_shape_may_depend_on_the_data(save, device):
    session = Session(save("(float[n] x) => (int64[1, found] at) { at = NonZero(x) }"), device)
    assert session.run(torch.tensor([0.0, 3, 0, 5], device=device))["at"].tolist() == [[1, 3]]
    assert session.run(torch.zeros(4, device=device))["at"].shape == (1, 0)


def test_state_passes_through_and_earlier_results_stay_valid(save, device):
    session = Session(save("(float[2] x, float[2] state) => (float[2] next) { next = Add(x, state) }"), device)
    states = [torch.zeros(2, device=device)]
    for _ in range(5):
        states.append(session.run(torch.ones(2, device=device), states[-1])["next"])
    del session
    gc.collect()
    assert [state.tolist() for state in states] == [[step, step] for step in range(6)]


def test_results_share_memory_with_neither_inputs_nor_weights(save, device):
    graph = """(float[2] x) => (float[2] x, float[2] same, float[2] weight, float[2] constant)
    <float[2] weight = {5, 6}> {
        same = Identity(x)
        constant = Add(weight, weight)
    }"""
    session, x = Session(save(graph), device), torch.ones(2, device=device)
    for _ in range(2):
        results = session.run(x)
        assert [result.tolist() for result in results.values()] == [[1, 1], [1, 1], [5, 6], [10, 12]]
        for result in results.values():
            result.zero_()


def test_runs_from_many_threads(save, device):
    session, shift = Session(save(AFFINE), device), torch.zeros(4, device=device)
    inputs = [torch.randn(batch, 4, device=device) for batch in range(1, 65)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: session.run(x, shift)["y"], inputs))
    assert all(torch.equal(y, 2 * x) for x, y in zip(inputs, results, strict=True))


def test_any_input_name(save):
    model = parse("(float[1] self, float[1] b) => (float[1] y) { y = Sub(self, b) }")
    model.graph.input[1].name = model.graph.node[0].input[1] = "past.0/key"
    assert Session(save(model), "cpu").run(**{"past.0/key": torch.ones(1), "self": torch.zeros(1)})["y"] == -1


def test_a_scalar_is_not_an_input_of_any_rank(save):
    model = parse("(float anything, float rate) => (float y) { y = Mul(anything, rate) }")
    model.doc_string = "long enough for a length of two bytes " * 9
    for value in (model.graph.input[0], model.graph.output[0]):
        value.type.tensor_type.ClearField("shape")
    session = Session(save(model), "cpu")
    assert session.run(torch.ones(1, 2), torch.tensor(3.0))["y"].tolist() == [[3, 3]]
    assert session.run(torch.tensor(2.0), torch.tensor(3.0))["y"].tolist() == 6
    with pytest.raises(ValueError, match=r"input 'rate': expected shape \[\], got \[2\]"):
        session.run(torch.ones(2), torch.ones(2))


X, SHIFT = torch.ones(2, 4), torch.ones(4)


@pytest.mark.parametrize(
    ("ordered", "named", "message"),
    [
        ((X, SHIFT), {"z": X}, "unknown input: 'z'; the model takes 'x', 'shift'"),
        ((X, SHIFT), {"x": X}, "input given both in order and by name: 'x'; the model takes 'x', 'shift'"),
        ((X,), {}, "missing input: 'shift'; the model takes 'x', 'shift'"),
        ((X, SHIFT, X), {}, "too many inputs: 3 for 2; the model takes 'x', 'shift'"),
        ((X.double(), SHIFT), {}, "input 'x': expected dtype torch.float32, got torch.float64"),
        ((SHIFT, SHIFT), {}, "input 'x': expected shape ['batch', 4], got [4]"),
        ((X.T, SHIFT), {}, "input 'x': expected shape ['batch', 4], got [4, 2]"),
        ((X, SHIFT.to("meta")), {}, "input 'shift': expected device cpu, got meta"),
        ((X.numpy(), SHIFT), {}, "input 'x': expected a torch.Tensor, got ndarray"),
        ((X.to_sparse(), SHIFT), {}, "input 'x': expected a dense tensor, got a sparse or quantized one"),
    ],
)
def test_wrong_inputs(ordered, named, message, save):
    with pytest.raises(ValueError) as caught:
        Session(save(AFFINE), "cpu").run(*ordered, **named)
    assert str(caught.value) == message


def test_a_packed_weight_is_refused(save):
    session = Session(save("(bfloat16[1, 32] x) => (bfloat16[1, 32] y) { y = Identity(x) }"), "cpu")
    with pytest.raises(ValueError, match="expected a dense tensor"):
        session.run(QuantTensor.from_blocks(torch.zeros(18, dtype=torch.uint8), "Q4_0", (1, 32)))


def test_a_failed_run_names_the_model_and_leaves_it_usable(save):
    session = Session(save("(float[n] a, float[m] b) => (float[n] y) { y = Add(a, b) }"), "cpu")
    with pytest.raises(RuntimeError, match=r"model\.onnx: the run failed: .*Add"):
        session.run(torch.ones(2), torch.ones(3))
    assert session.run(torch.ones(1), torch.ones(1))["y"] == 2


def test_a_missing_file_stays_an_os_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx"):
        Session(tmp_path / "absent.onnx")


BAD_FILES = {
    "the file is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "HTML page": b"<!DOCTYPE html><html></html>",
    "is a pickle": pickle.dumps({}),
    "gguf checkpoint, not an ONNX model": b"GGUF\3\0\0\0" + bytes(16),
    "safetensors checkpoint, not an ONNX model": safetensors.torch.save({"x": X}),
    "cut short, damaged": parse(AFFINE).SerializeToString()[:60],
    "refuses this graph.*Nonesuch": parse(AFFINE.replace("Mul", "Nonesuch")).SerializeToString(),
    "refuses this graph.*nowhere": parse(AFFINE.replace("Mul(x", "Mul(nowhere")).SerializeToString(),
    r"tensor 'x': its type is tensor\(string\)": parse(
        "(string[1] x) => (string[1] y) { y = Identity(x) }"
    ).SerializeToString(),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_files(cause, tmp_path, device):
    (tmp_path / "bad.onnx").write_bytes(BAD_FILES[cause])
    with pytest.raises(CheckpointError, match=rf"bad\.onnx: .*{cause}"):
        Session(tmp_path / "bad.onnx", device)


def test_external_data(save):
    model = parse("(float[512] x) => (float[512] y) { y = Add(x, weight) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(512, dtype="f4"), "weight"))
    path = save(model, save_as_external_data=True, location="weights.bin")
    assert torch.equal(Session(str(path), "cpu").run(torch.zeros(512))["y"], torch.arange(512.0))
    path.with_name("weights.bin").unlink()
    with pytest.raises(CheckpointError, match=r"weights\.bin"):
        Session(path, "cpu")


def test_onnxruntimes_own_format(save, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(save("(float x) => (float y) { y = Neg(x) }"), options, ["CPUExecutionProvider"])
    assert Session(tmp_path / "model.ort", "cpu").run(torch.tensor(2.0))["y"] == -2


def test_threads(save):
    with mock.patch.object(onnxruntime, "InferenceSession", wraps=onnxruntime.InferenceSession) as opener:
        Session(save(AFFINE), "cpu", threads=3)
    _, options, _ = opener.call_args.args
    assert options.intra_op_num_threads == 3
    with pytest.raises(ValueError, match="positive integer"):
        Session(save(AFFINE), threads=0)


def test_cuda_without_a_device_raises(save, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="no CUDA device"):
        Session(save(AFFINE), "cuda")


@pytest.fixture
def pretend(monkeypatch):
    """torch sees cuda:1, and onnxruntime's CUDA provider is "absent", "silent", "failing" or "working"."""
    monkeypatch.setattr(gpuload.onnx, "resolve_device", lambda asked: torch.device("cuda", 1))
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())

    def arrange(state):
        class Fake(onnxruntime.InferenceSession):
            def __init__(self, path, options, providers, **rest):
                self.on_cuda = providers == [(CUDA, {"device_id": 1})]
                if self.on_cuda and state == "failing":
                    raise RuntimeError("driver too old")
                super().__init__(path, options, ["CPUExecutionProvider"], **rest)

            def get_providers(self):
                return [CUDA] * (self.on_cuda and state == "working") + ["CPUExecutionProvider"]

        monkeypatch.setattr(onnxruntime, "InferenceSession", Fake)
        providers = [CUDA] * (state != "absent") + ["CPUExecutionProvider"]
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)

    return arrange


UNUSABLE = {"absent": "onnx-gpu", "silent": "did not load", "failing": "driver too old"}


@pytest.mark.parametrize("state", UNUSABLE)
def test_asking_for_cuda_never_gives_the_cpu(state, pretend, save):
    pretend(state)
    with pytest.raises(RuntimeError, match=f"cannot use cuda:1: .*{UNUSABLE[state]}"):
        Session(save(AFFINE), "cuda:1")


@pytest.mark.parametrize("state", [*UNUSABLE, "working"])
def test_the_default_is_cuda_only_if_onnxruntime_can_use_it(state, pretend, save, recwarn):
    pretend(state)
    assert str(Session(save(AFFINE)).device) == ("cuda:1" if state == "working" else "cpu")
    assert any("running on the CPU" in str(warning.message) for warning in recwarn) == (state in ("silent", "failing"))


def test_a_damaged_graph_is_not_blamed_on_cuda(pretend, save):
    pretend("working")
    with pytest.raises(CheckpointError, match="Nonesuch"):
        Session(save(AFFINE.replace("Mul", "Nonesuch")), "cuda:1")


def test_both_wheels_at_once_are_named(pretend, save, monkeypatch):
    pretend("absent")
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [name])
    with pytest.raises(RuntimeError, match="overwrite each other"):
        Session(save(AFFINE), "cuda:1")


def test_without_onnxruntime(save, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match=r"gpuload\[onnx\]"):
        Session(save(AFFINE))


def test_importing_needs_no_onnxruntime(pytestconfig):
    program = "import sys; sys.modules['onnxruntime'] = None; import gpuload; gpuload.onnx.Session"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=pytestconfig.rootpath / "src")


def test_torchs_stream_is_waited_for_before_an_input_is_bound(save, monkeypatch):
    """onnxruntime copies some inputs as they are bound."""

    class SeemsOnCuda(torch.Tensor):
        device = torch.device("cuda", 0)

    session = Session(save(AFFINE), "cpu")
    x, shift = (torch.zeros(shape).as_subclass(SeemsOnCuda) for shape in [(2, 4), (4,)])
    calls = mock.Mock()
    calls.bind_input.side_effect = RuntimeError("far enough")
    monkeypatch.setattr(session, "device", torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: calls)
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    monkeypatch.setattr(onnxruntime.IOBinding, "bind_input", calls.bind_input)
    with pytest.raises(RuntimeError, match="far enough"):
        session.run(x, shift)
    assert [call[0] for call in calls.mock_calls] == ["synchronize", "bind_input"]


@pytest.mark.cuda
def test_a_session_leaves_the_current_gpu_alone(save, second_gpu, monkeypatch):
    """As the CUDA provider does, the stand-in selects its GPU when it is made and when it runs."""

    class Selecting(onnxruntime.InferenceSession):
        def __init__(self, path, options, providers, **more):
            super().__init__(path, options, ["CPUExecutionProvider"], **more)
            torch.cuda.set_device(second_gpu)

        def get_providers(self):
            return [CUDA]

        def io_binding(self):
            torch.cuda.set_device(second_gpu)
            raise RuntimeError("bound")

    monkeypatch.setattr(onnxruntime, "InferenceSession", Selecting)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA])
    session = Session(save(AFFINE), second_gpu)
    assert torch.cuda.current_device() == 0
    with pytest.raises(RuntimeError, match="bound"):
        session.run(torch.zeros(2, 4, device=second_gpu), torch.zeros(4, device=second_gpu))
    assert torch.cuda.current_device() == 0


@pytest.mark.cuda
def test_waits_for_work_queued_on_the_current_stream(save):
    if CUDA not in onnxruntime.get_available_providers():
        pytest.skip("onnxruntime-gpu is not installed")
    session = Session(save(AFFINE), "cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        x, shift = torch.zeros(2, 4, device="cuda"), torch.zeros(4, device="cuda")
        session.run(x, shift)  # the first run is slow enough to hide a race
        torch.cuda._sleep(200_000_000)
        assert (session.run(x.fill_(1), shift)["y"] == 2).all()


@pytest.mark.hub
def test_minilm_equals_onnxruntime(device):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = Session(path, device)
    reference = onnxruntime.InferenceSession(
        path, providers=[CUDA if device.type == "cuda" else "CPUExecutionProvider"]
    )
    for shape in [(1, 5), (3, 19)]:
        ids = torch.randint(1000, 30000, shape, generator=torch.Generator().manual_seed(0))
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
        inputs["attention_mask"][0, 3:] = 0
        [expected] = reference.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        [got] = session.run(**{name: tensor.to(device) for name, tensor in inputs.items()}).values()
        assert got.shape == (*shape, 384)
        assert torch.equal(got.cpu(), torch.from_numpy(expected))
