"""The benchmarks run, check before they time, and count bytes rightly. No test depends on a speed."""

import argparse
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gpuload.benchmarks import timing
from gpuload.benchmarks.synthetic_scaled import SCALED_CASES
from gpuload.cli import bench_dequant

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")


def bench(*argv):
    parser = argparse.ArgumentParser()
    bench_dequant.add_arguments(parser)
    return bench_dequant.run(parser.parse_args(map(str, argv)))


@pytest.fixture
def fixed_clock(monkeypatch):
    """Ceilings of 4 and 2 GB/s, and a millisecond for every call."""
    monkeypatch.setattr(timing, "ceilings", lambda device: {"fill": 4.0, "copy": 2.0})
    monkeypatch.setattr(timing, "measure", lambda call, *_: (call(), timing.Timing(1e-3, 0.5e-3, 2e-3))[1])


def test_reports_each_type_size_and_dtype(device, tmp_path, capsys, fixed_clock):
    path, plot = tmp_path / "new" / "report.json", tmp_path / "new" / "report.png"
    options = ["--types", "Q4_K", "Q8_0", "--sizes", "256x256", "512x512", "--dtypes", "bfloat16", "float32"]
    assert bench(*options, "--device", device, "--json", path, "--plot", plot) == 0

    report = json.loads(path.read_text())
    assert report["backend"] == ("triton" if device.type == "cuda" else "torch")
    assert len({(row["type"], *row["shape"], row["dtype"]) for row in report["results"]}) == 8
    first, gbps = report["results"][0], 256 * (144 + 512) / 1e6
    assert [first[key] for key in ("gbps", "gbps_low", "gbps_high", "share")] == pytest.approx(
        [gbps, gbps / 2, gbps * 2, gbps / 4]
    )
    printed = capsys.readouterr().out
    assert all(text in printed for text in (report["hardware"], report["backend"], "Q8_0", "512×512", "fill 4.0"))
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_every_type_passes_its_check(device, tmp_path, fixed_clock):
    path = tmp_path / "report.json"
    assert bench("--types", "all", "--sizes", "256x768", "--device", device, "--json", path) == 0
    assert [row["type"] for row in json.loads(path.read_text())["results"]] == bench_dequant.TYPES
    assert set(SCALED_CASES) < set(bench_dequant.TYPES)


def test_says_when_triton_was_interpreted(triton_device, capsys, fixed_clock):
    assert bench("--types", "Q4_0", "--backend", "triton", "--device", triton_device) == 0
    assert ("interpreted" in capsys.readouterr().out) == (triton_device.type == "cpu")


def test_a_wrong_result_is_not_timed(tmp_path, capsys, monkeypatch, fixed_clock):
    real = bench_dequant.decode

    def one_bit_off(format, parts, out, backend):
        real(format, parts, out, backend)
        out.view(torch.int16)[0, -1, -1] ^= format.name == "Q4_0"

    monkeypatch.setattr(bench_dequant, "decode", one_bit_off)
    path = tmp_path / "report.json"
    assert bench("--types", "Q4_0", "Q4_K", "--sizes", "256x256", "--device", "cpu", "--json", path) == 1
    assert ["gbps" in row for row in json.loads(path.read_text())["results"]] == [False, True]
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize("size", ["4096", "0x256", "256x100", "big"])
def test_bad_size(size, capsys):
    with pytest.raises(SystemExit):
        bench("--sizes", size)
    assert "multiples of 256" in capsys.readouterr().err


def test_plot_without_matplotlib_fails_before_measuring(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delattr(timing, "ceilings")
    with pytest.raises(RuntimeError, match="needs matplotlib"):
        bench("--plot", "unused.png")


def test_measure_gives_the_median_and_quartiles(monkeypatch):
    samples = iter([99, 5, 1, 3, 100, 2])  # the first only sizes the run
    monkeypatch.setattr(timing, "_host_seconds", lambda call: next(samples))
    assert timing.measure(None, CPU, seconds=0) == (3, 2, 5)


def test_ceilings_are_measured(device):
    assert [0 < rate < 1e5 for rate in timing.ceilings(device).values()] == [True, True]


def test_rotation_outsizes_the_cache(monkeypatch):
    monkeypatch.setattr(timing, "cache_bytes", lambda device: 1000)
    parts = {"codes": torch.arange(50), "scales": torch.ones(25)}
    rotation = timing.rotation(parts)
    seen = [next(rotation) for _ in range(20)]
    assert len({copy["codes"].data_ptr() for copy in seen}) * 500 == 2000
    assert all(torch.equal(copy["codes"], parts["codes"]) for copy in seen)


def toy(script, tmp_path):
    path = tmp_path / "report.json"
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"}
    command = [sys.executable, ROOT / "bench" / script, "--toy", "--json", path]
    printed = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(path.read_text()), printed


def test_peers_script(tmp_path):
    report, printed = toy("dequant_peers.py", tmp_path)
    rows = {row["peer"]: row for row in report["results"]}
    assert rows["gpuload"]["exact"] and rows["gguf.quants"]["exact"]
    assert rows["gguf.quants"]["times_gpuload"] == rows["gguf.quants"]["seconds"] / rows["gpuload"]["seconds"]
    assert f"skipped: {rows['vllm-gguf-plugin']['skipped']}" in printed


def test_a_wrong_or_broken_peer_is_reported_and_not_timed():
    contend = runpy.run_path(str(ROOT / "bench" / "dequant_peers.py"))["contend"]
    case = bench_dequant.make_case("Q4_0", (256, 256), CPU)
    assert contend(lambda case: lambda blocks: -case.reference, case, 0) == {"failed": "wrong result: relative error 2"}
    assert contend(lambda case: 1 / 0, case, 0) == {"failed": "ZeroDivisionError: division by zero"}


def test_sweep_script(tmp_path):
    pytest.importorskip("triton")
    report, _ = toy("dequant_sweep.py", tmp_path)
    assert report["backend"] == "triton, interpreted"
    assert [(row["rows"], row["exact"]) for row in report["results"]] == [(1024, True), (2048, True)]
