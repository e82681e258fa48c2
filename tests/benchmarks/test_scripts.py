"""The scripts in bench/."""

import json
import os
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

BENCH = Path(__file__).parents[2] / "bench"


def script(name):
    return SimpleNamespace(**runpy.run_path(str(BENCH / name)))


def toy_report(name, tmp_path):
    assert script(name).main(["--toy", "--json", str(tmp_path / "report.json")]) == 0
    return json.loads((tmp_path / "report.json").read_text())


@pytest.mark.skipif(os.environ["TRITON_INTERPRET"] != "1", reason="--toy needs Triton's interpreter")
def test_dequant_sweep(tmp_path, fixed_clock):
    pytest.importorskip("triton")
    report = toy_report("dequant_sweep.py", tmp_path)
    assert report["backend"] == "triton, interpreted"
    assert [(row["tile"], row["exact"]) for row in report["results"]] == [([], True), ([2048], True), ([32, 256], True)]


@pytest.fixture
def gpu_check():
    return script("gpu_check.py")


def test_a_step_that_runs_out_of_time_may_say_what_it_found(gpu_check, tmp_path, monkeypatch):
    program = "import time\ntry:\n print('ready', flush=True); time.sleep(99)\nfinally:\n print('2 failed')"
    log = tmp_path / "log"
    real_wait = subprocess.Popen.wait

    def wait(process, timeout=None):
        """The step's time is up once it is ready, and it is then given as long as it needs."""
        while "ready" not in log.read_text() and process.poll() is None:
            pass
        return real_wait(process, 0 if timeout == 0 else None)

    monkeypatch.setattr(subprocess.Popen, "wait", wait)
    assert gpu_check.run([sys.executable, "-c", program], os.environ, log, seconds=0) == "out of time"
    assert "\n2 failed\n" in log.read_text()


def test_a_second_run_adds_to_the_summary_and_skips_say_why(gpu_check, tmp_path, capsys):
    out = tmp_path / "with space"
    gpu_check.STEPS["demo"] = gpu_check.Step(1, "", "-c 'import sys; open(sys.argv[1], \"w\")' {json}")
    gpu_check.STEPS["tests"] = gpu_check.Step(1, "", "-c 'exit(3)'")
    common = ["--toy", "--out", str(out), "--wheels", str(tmp_path), "--only"]
    assert gpu_check.main([*common, "tests", "nccl"]) == 1
    assert gpu_check.main([*common, "demo"]) == 0
    steps = json.loads((out / "summary.json").read_text())["steps"]
    assert {name: steps[name]["status"] for name in steps} == {"tests": "failed", "nccl": "skipped", "demo": "passed"}
    assert (out / "demo.json").exists()
    assert "nccl: skipped, as it has no toy size" in capsys.readouterr().out


def test_only_wheels_for_this_python_are_unpacked(gpu_check, tmp_path):
    here = f"cp3{sys.version_info.minor}"
    tags = {"pure": "py3-none", "stable": "cp38-abi3", "ours": f"{here}-{here}", "old": "cp38-cp38"}
    for name, tag in (tags | {"safetensors": "cp38-abi3"}).items():
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-{tag}-any.whl", "w") as wheel:
            wheel.writestr(f"{name}-1.0.data/purelib/{name}.py", "")
    machine = gpu_check.prepare(True, tmp_path, tmp_path)
    assert sorted(path.stem for path in tmp_path.glob("packages/*")) == ["ours", "pure", "stable"]
    assert (machine.prefetch / "safetensors.py").exists()
