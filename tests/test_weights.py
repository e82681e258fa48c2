import copy
import io
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import gpuload
from files import Blocks, assert_same, randn, write_gguf, write_safetensors
from gpuload.formats import DECODABLE, DENSE
from gpuload.quant import backends


def test_every_dtype_that_torch_has(tmp_path, device, backend):
    raw = torch.arange(48, dtype=torch.uint8).view(2, 24)
    tensors = {
        str(name): (raw % 2 if name == "BOOL" else raw + 1).view(getattr(torch, f.dtype)) for name, f in DENSE.items()
    }
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 3)}
    path = write_safetensors(tmp_path / "m.safetensors", tensors)
    assert len(DENSE) == 20
    assert all(gpuload.open(path)[name].format == name for name in DENSE)
    weights = gpuload.load(path, device, backend=backend)
    assert_same(weights, tensors)
    assert {tensor.device for tensor in weights.values()} == {device}
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in weights.values())


@pytest.mark.parametrize("dtype", [None, torch.float32, torch.float16, torch.bfloat16])
def test_block_types_end_to_end(dtype, tmp_path, device, backend):
    names = ("Q4_0", "Q4_K", "Q6_K") if dtype else sorted(DECODABLE.keys() - {"Q1_0", "Q2_0"})  # `gguf` lacks those
    stored = {str(name): Blocks.random(name, 3, 512) for name in names}
    path = write_gguf(tmp_path / "m.gguf", stored | {"norm": randn(5)})
    expected = {name: blocks.values.to(dtype or torch.bfloat16) for name, blocks in stored.items()}
    assert_same(gpuload.load(path, device, dtype, backend=backend), expected | {"norm": randn(5).to(dtype)})


def test_dtype_casts_floats_only(tmp_path, device, backend):
    floats = {"a": randn(9), "b": randn(9, dtype=torch.float16), "c": randn(9, dtype=torch.float8_e4m3fn)}
    others = {"ids": torch.arange(5), "mask": torch.tensor([True, False]), "z": torch.tensor([1 + 2j])}
    path = write_safetensors(tmp_path / "m.safetensors", floats | others)
    expected = {name: tensor.bfloat16() for name, tensor in floats.items()} | others
    assert_same(gpuload.load(path, device, torch.bfloat16, backend=backend), expected)


@pytest.mark.parametrize(("dtype", "ulp"), [(torch.bfloat16, 2**-7), (torch.float16, 2**-10)])
def test_float64_is_rounded_once(dtype, ulp, tmp_path, device):
    # A hair off each tie, by less than float32 can hold.
    values = [1 + ulp / 2 + 2**-40, -(1 + 3 * ulp / 2 - 2**-40), 1 + ulp / 2, float("inf"), -0.0, 1e-300]
    path = write_safetensors(tmp_path / "m.safetensors", {"w": torch.tensor(values, dtype=torch.float64)})
    expected = torch.tensor([1 + ulp, -(1 + ulp), 1, float("inf"), -0.0, 0.0], dtype=dtype)
    assert_same(gpuload.load(path, device, dtype)["w"], expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy
def test_float16_overflow_is_refused_but_infinities_in_the_file_are_not(tmp_path, device, backend):
    tensors = {
        "big": torch.tensor([1.0, float("nan"), 1e6]),
        "mask": torch.tensor([0.0, -float("inf")]),
        "ok": randn(3),
    }
    checkpoint = gpuload.open(write_safetensors(tmp_path / "m.safetensors", tensors))
    with pytest.raises(gpuload.CheckpointError, match="tensor 'big': it overflows float16; use bfloat16"):
        gpuload.load(checkpoint, device, torch.float16, backend=backend)
    others = gpuload.load(checkpoint.select("mask", "ok"), device, torch.float16, backend=backend)
    assert_same(others, {name: tensors[name].half() for name in ("mask", "ok")})


@pytest.fixture
def small(tmp_path):
    return write_safetensors(tmp_path / "m.safetensors", {"w": randn(4, 4)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": torch.int8}, "floating"),
        ({"dtype": "bfloat16"}, "floating"),
        ({"backend": "fast"}, "backend must be"),
        ({"names": "gguf"}, "names must be"),
        ({"experts": "merged"}, "experts must be"),
        ({"device": "meta"}, "'cuda' or 'cpu'"),
    ],
)
@pytest.mark.parametrize("function", ["load", "stream"])
def test_bad_arguments_raise_at_the_call(function, options, message, small):
    with pytest.raises(ValueError, match=message):
        getattr(gpuload, function)(small, **options)


@pytest.mark.parametrize("variable", ["GPULOAD_THREADS", "GPULOAD_STAGING_BYTES", "GPULOAD_IO"])
def test_bad_settings_are_named(variable, small, monkeypatch):
    monkeypatch.setenv(variable, "0")
    with pytest.raises(ValueError, match=variable):
        gpuload.load(small)


def test_cuda_never_falls_back(small, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="no CUDA device"):
        gpuload.load(small, "cuda")


def test_triton_on_the_cpu_needs_the_interpreter(small, monkeypatch):
    monkeypatch.setattr("gpuload_kernels.floats.INTERPRETED", False)
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        gpuload.load(small, "cpu", backend="triton")


def test_auto_warns_once_when_triton_cannot_run():
    def broken():
        raise RuntimeError("no C compiler")

    device = torch.device("cuda", 99)
    with pytest.warns(UserWarning, match="no C compiler") as caught:
        assert [backends.with_triton("auto", device, broken) for _ in range(2)] == [None, None]
    assert len(caught) == 1
    assert backends.choose_backend("auto", device) == "torch"
    with pytest.raises(RuntimeError, match="no C compiler"):
        backends.with_triton("triton", device, broken)


def test_a_checkpoint_refuses_options_that_it_was_not_opened_with(small):
    checkpoint = gpuload.open(small, experts="separate")
    assert gpuload.open(checkpoint) is checkpoint
    assert list(gpuload.load(checkpoint, experts="separate")) == ["w"]
    with pytest.raises(ValueError, match="not opened with experts='stacked'"):
        gpuload.load(checkpoint, experts="stacked")


def test_progress_shows_bytes_and_speed_only_when_wanted(small, capsys):
    gpuload.load(small)
    assert capsys.readouterr().err == ""
    gpuload.load(small, progress=True)
    assert "64.0/64.0" in (shown := capsys.readouterr().err) and "B/s" in shown


def test_loading_leaves_torchs_thread_count_alone(small):
    before = torch.get_num_threads()
    gpuload.load(small, dtype=torch.float16)
    assert torch.get_num_threads() == before


def test_headers_need_no_torch(small):
    code = f"import gpuload, sys; print(len(gpuload.open({str(small)!r})), {{'torch', 'numpy'}} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "1 set()\n"


class TestWeightMap:
    @pytest.fixture
    def weights(self, tmp_path, device):
        stored = {f"net.{n}.weight": Blocks.random("Q8_0", 4, 32, seed=n) for n in range(2)} | {"net.0.bias": randn(4)}
        return gpuload.load(write_gguf(tmp_path / "m.gguf", stored), device, dequantize=False)

    def test_views_of_the_map(self, weights):
        assert isinstance(weights, dict) and weights.metadata["general.architecture"] == "test"
        assert weights.nbytes == 2 * 4 * 34 + 16
        assert list(weights.dense()) == ["net.0.bias"]
        assert sorted(weights.quantized()) == ["net.0.weight", "net.1.weight"]
        layer = torch.nn.Linear(32, 4, dtype=torch.bfloat16)
        layer.load_state_dict(weights.subtree("net.0"))
        assert_same(layer.weight, weights["net.0.weight"].dequantize())

    def test_misses_suggest_near_names(self, weights):
        with pytest.raises(KeyError, match=r"did you mean 'net\.0\.bias'"):
            weights["net.0.bais"]
        with pytest.raises(KeyError, match=r"ne\.\*"):
            weights.subtree("ne")

    def test_repr_folds_and_text_stays_text(self, weights):
        weights["<b>\x1b[31m"] = torch.tensor([123.456])
        assert "net.{i}.weight ×2" in repr(weights) and "123" not in repr(weights) and "\x1b" not in repr(weights)
        assert "&lt;b&gt;\\x1b" in weights._repr_html_()

    def test_copies_and_torch_save(self, weights):
        expected = {name: t.dequantize() if name.endswith("weight") else t for name, t in weights.items()}
        for other in weights.copy(), copy.copy(weights), copy.deepcopy(weights):
            assert isinstance(other, gpuload.WeightMap) and other.metadata is weights.metadata
            assert_same(other, expected)
        torch.save(weights, buffer := io.BytesIO())
        assert_same(torch.load(io.BytesIO(buffer.getvalue())), expected)

    def test_save(self, weights, tmp_path):
        weights["tied"], weights["turned"] = weights["net.0.bias"], randn(2, 3).T
        for path, file in (tmp_path / "a.safetensors",) * 2, (tmp_path / "b", tmp_path / "b/model.safetensors"):
            weights.save(path)
            assert_same(weights, load_file(file))
            with pytest.raises(FileExistsError, match="overwrite"):
                weights.dense().save(path)
            weights.dense().save(path, overwrite=True)
            assert_same(weights.dense(), load_file(file))

    def test_a_failed_save_leaves_the_old_file(self, weights, tmp_path):
        weights.save(tmp_path / "out")
        before = (tmp_path / "out/model.safetensors").read_bytes()
        weights["raw"] = gpuload.QuantTensor.from_blocks(torch.zeros(36, dtype=torch.uint8), "Q8_1", [32])
        with pytest.raises(gpuload.CheckpointError, match="Q8_1"):
            weights.save(tmp_path / "out", overwrite=True)
        assert [path.read_bytes() for path in (tmp_path / "out").iterdir()] == [before]
