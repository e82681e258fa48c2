import json

import pytest
import torch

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
