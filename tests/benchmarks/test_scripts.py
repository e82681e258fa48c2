"""The scripts in bench/."""

import json
import os
import runpy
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
def test_dequant_sweep(tmp_path, fixed_clock, monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    pytest.importorskip("triton")
    report = toy_report("dequant_sweep.py", tmp_path)
    assert report["backend"] == "triton, interpreted"
    assert [(row["tile"], row["exact"]) for row in report["results"]] == [([], True), ([2048], True), ([32, 256], True)]


@pytest.fixture
def gpu_check():
    return script("gpu_check.py")


@pytest.fixture
def run_part(gpu_check, tmp_path, monkeypatch):
    """Runs a part of made-up steps on a made-up GPU. Gives the status, and the steps as its JSON file has them."""
    monkeypatch.setitem(gpu_check.main.__globals__, "find_gpus", lambda _: ["Some GPU"])
    out = tmp_path / "with space"

    def run(steps, *arguments):
        gpu_check.PARTS["tests"] = steps
        status = gpu_check.main(["tests", "--toy", "--out", str(out), "--wheels", str(tmp_path), *arguments])
        assert sorted(path.name for path in out.iterdir()) == ["tests.json", "tests.log"]
        return status, json.loads((out / "tests.json").read_text())["steps"]

    return run


WRITES_JSON = """-c 'import sys, time; print([7], file=open(sys.argv[1], "w"), flush=True)"""


def test_a_step_that_runs_out_of_time_keeps_what_it_found(gpu_check, run_part, capsys):
    hanging = gpu_check.Step(1, WRITES_JSON + "; time.sleep(99)' {json}", shown_lines=1)
    status, steps = run_part({"hanging": hanging, "next": gpu_check.Step(9, "-c pass")}, "--seconds", "40")
    assert (status, steps["hanging"]["results"]) == (1, [7])
    assert [step["status"] for step in steps.values()] == ["out of time", "passed"]
    assert "==== hanging\nKeyboardInterrupt\n" in capsys.readouterr().out


def test_a_second_run_adds_to_the_results_and_skips_say_why(gpu_check, run_part, capsys):
    steps = {
        "failing": gpu_check.Step(1, "-c 'exit(3)'"),
        "large": gpu_check.Step(1, "-c pass", toy=None),
        "fine": gpu_check.Step(1, WRITES_JSON + "' {json}"),
    }
    assert run_part(steps, "--only", "failing", "large")[0] == 1
    status, found = run_part(steps, "--only", "fine")
    assert (status, [step["status"] for step in found.values()]) == (0, ["failed", "skipped", "passed"])
    assert "==== large\nskipped, as it has no toy size" in capsys.readouterr().out


def test_only_wheels_for_this_python_are_unpacked(gpu_check, run_part, tmp_path):
    here = f"cp3{sys.version_info.minor}"
    tags = {"pure": "py3-none", "stable": "cp38-abi3", "ours": f"{here}-{here}", "old": "cp38-cp38"}
    for name, tag in (tags | {"safetensors": "cp38-abi3"}).items():
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-{tag}-any.whl", "w") as wheel:
            wheel.writestr(f"{name}-1.0.data/purelib/{name}.py", "")
    machine = gpu_check.prepare(tmp_path, tmp_path)
    assert sorted(path.stem for path in tmp_path.glob("packages/*")) == ["ours", "pure", "stable"]
    assert (machine.new_safetensors / "safetensors.py").exists()
