import json
from pathlib import Path

import gguf
import pytest
import torch

import gpuload
from files import Blocks, write_safetensors
from gpuload.benchmarks import dequant
from gpuload.benchmarks.cases import TYPES
from gpuload.benchmarks.synthetic_scaled import SCALED_CASES
from gpuload.cli.main import main

pytestmark = pytest.mark.usefixtures("fixed_clock")


def bench(*arguments):
    return main(["bench", "dequant", *map(str, arguments)])


def test_reports_each_type_size_and_dtype(device, tmp_path, capsys):
    path = tmp_path / "new" / "report.json"
    plot = tmp_path / "other" / "report.png"
    options = ["--types", "Q4_K", "Q8_0", "--sizes", "256x256", "512x512", "--dtypes", "bfloat16", "float32"]
    assert bench(*options, "--device", device, "--json", path, "--plot", plot) == 0

    report = json.loads(path.read_text())
    assert report["backend"] == ("triton" if device.type == "cuda" else "torch")
    assert len({(row["type"], *row["shape"], row["dtype"]) for row in report["results"]}) == 8
    first = report["results"][0]
    gbps = 256 * (144 + 512) / 1e6  # 256 blocks of Q4_K, read and written in a millisecond
    assert [first[key] for key in ("gbps", "gbps_low", "gbps_high", "share")] == pytest.approx(
        [gbps, gbps / 2, gbps * 2, gbps / 4]
    )
    printed = capsys.readouterr().out
    assert all(text in printed for text in (report["hardware"], report["backend"], "Q8_0", "512×512", "fill 4.0"))
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_every_type_passes_its_check(device, tmp_path):
    path = tmp_path / "report.json"
    assert bench("--types", "all", "--sizes", "256x768", "--device", device, "--json", path) == 0
    assert [row["type"] for row in json.loads(path.read_text())["results"]] == TYPES
    assert set(SCALED_CASES) < set(TYPES)


def test_says_when_triton_was_interpreted(triton_device, capsys):
    small = ["--sizes", "256x256"] if triton_device.type == "cuda" else []  # the interpreter's default is small
    assert bench("--types", "Q4_0", "--backend", "triton", "--device", triton_device, *small) == 0
    assert ("interpreted" in capsys.readouterr().out) == (triton_device.type == "cpu")


def test_a_wrong_result_is_not_timed(tmp_path, capsys, monkeypatch):
    real = dequant.decode

    def one_bit_off(format, parts, out, backend):
        real(format, parts, out, backend)
        out.view(torch.int16).view(-1)[-1] ^= format.name == "Q4_0"

    monkeypatch.setattr(dequant, "decode", one_bit_off)
    path = tmp_path / "report.json"
    assert bench("--types", "Q4_0", "Q4_K", "--sizes", "256x256", "--device", "cpu", "--json", path) == 1
    assert ["gbps" in row for row in json.loads(path.read_text())["results"]] == [False, True]
    assert "WRONG" in capsys.readouterr().out


def rows_of(tmp_path, *arguments):
    assert bench(*arguments, "--json", tmp_path / "report.json") == 0
    return json.loads((tmp_path / "report.json").read_text())["results"]


def test_names_in_any_case(tmp_path):
    rows = rows_of(tmp_path, "--types", "q4_k", "nf4", "--sizes", "256x256", "--device", "cpu")
    assert [row["type"] for row in rows] == ["Q4_K", "NF4"]


def test_a_gguf_s_own_types_and_shapes(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "none")
    for index, (name, shape) in enumerate([("Q8_0", (3, 64)), ("Q8_0", (3, 64)), ("Q4_K", (2, 5, 256))]):
        writer.add_tensor(f"w{index}", Blocks.random(name, *shape).data, raw_dtype=gguf.GGMLQuantizationType[name])
    writer.add_tensor("dense", torch.ones(4, 4).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    rows = rows_of(tmp_path, tmp_path / "model.gguf", "--device", "cpu")
    assert [(row["type"], row["shape"]) for row in rows] == [("Q8_0", [3, 64]), ("Q4_K", [5, 256])]


def test_a_scaled_checkpoint(device, tmp_path):
    folder = Path(__file__).parents[1] / "data/awq_g128/checkpoint"
    shapes = {tensor.shape for tensor in gpuload.open(folder).values() if tensor.format == "AWQ4"}
    rows = rows_of(tmp_path, folder, "--device", device)
    assert shapes and sorted((row["type"], *row["shape"]) for row in rows) == sorted(("AWQ4", *s) for s in shapes)


def test_a_checkpoint_with_nothing_to_measure(tmp_path, capsys):
    path = write_safetensors(tmp_path / "m.safetensors", {"w": torch.ones(4, 4)})
    assert bench(path, "--device", "cpu") == 1
    assert bench(path, "--types", "Q4_0") == 1
    errors = capsys.readouterr().err
    assert "no quantized matrix" in errors and "leave out --types" in errors


def test_peers_that_are_right_wrong_broken_or_absent(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(dequant.PEERS, "wrong", lambda format, device: lambda blocks, out: out.zero_())
    monkeypatch.setitem(dequant.PEERS, "broken", lambda format, device: 1 / 0)
    names = ["GGUF", "wrong", "broken", "vllm-gguf-plugin"]
    ours, right, wrong, broken, absent = rows_of(
        tmp_path, "--types", "Q4_0", "--sizes", "256x256", "--device", "cpu", "--peers", *names
    )
    assert right["exact"] and right["times_gpuload"] == right["seconds"] / ours["seconds"]
    assert wrong["failed"] == "wrong result: relative error 1"
    assert broken["failed"] == "ZeroDivisionError: division by zero"
    assert f"vllm-gguf-plugin: {absent['skipped']}" in capsys.readouterr().out
