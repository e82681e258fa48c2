import json
import pkgutil

import pytest
import torch

import gpuload
from files import randn, write_safetensors
from gpuload.benchmarks import load, timing, trial
from gpuload.cli.main import main
from servers import serving

CPU = torch.device("cpu")


def figures(loader, warm_seconds=1.0, checksum=7):
    """One trial, of a model of 1 GB."""
    seconds = {"first_seconds": 9.0, "warm_seconds": warm_seconds, "cold_seconds": None}
    memory = {"extra_host_bytes": 0, "extra_device_bytes": None}
    return {"model": "m", "loader": loader, "stored_bytes": 10**9, "checksum": checksum, **seconds, **memory}


def failure(loader):
    return {"model": "m", "loader": loader, "error": "broke"}


@pytest.fixture
def reported(monkeypatch, tmp_path, capsys):
    """Runs the command on made-up trials. Gives its status, its rows by loader, and what it printed."""

    def run(*trials, bus_gbps=None):
        monkeypatch.setattr(load, "trials", lambda *_: trials)
        monkeypatch.setattr(timing, "host_to_device_gbps", lambda device: bus_gbps)
        status = main(["bench", "load", "m", "--device", "cpu", "--json", str(tmp_path / "r.json")])
        rows = json.loads((tmp_path / "r.json").read_text())["results"]
        return status, {row["loader"]: row for row in rows}, capsys.readouterr().out

    return run


@pytest.mark.parametrize(("bus_gbps", "share"), [(None, 0.25), (1.0, 0.5), (50.0, 0.25)])
def test_a_median_is_held_against_the_lower_ceiling(bus_gbps, share, reported):
    ours = [figures("gpuload", seconds) for seconds in (1.0, 30.0, 2.0)]
    status, rows, printed = reported(figures("plain reads", 0.5, None), *ours, bus_gbps=bus_gbps)
    row = rows["gpuload"]
    assert (status, row["warm_gbps"], row["warm_share"], row["cold_gbps"]) == (0, 0.5, share, None)
    assert f"0.50 ({share:.0%})" in printed


def test_one_differing_checksum_fails_the_run(reported):
    status, rows, printed = reported(figures("gpuload"), figures("peer"), figures("peer", checksum=8))
    assert (status, rows["gpuload"]["agrees"], rows["peer"]["agrees"]) == (1, True, False)
    assert "DIFFERS" in printed


def test_a_peer_that_raises_is_only_reported(reported):
    status, _, printed = reported(figures("gpuload"), failure("peer"))
    assert status == 0 and "peer failed on m: broke" in printed


def test_a_peer_is_not_blamed_when_gpuload_fails(reported):
    status, rows, _ = reported(failure("gpuload"), figures("peer"))
    assert (status, rows["peer"]["agrees"]) == (1, True)


def test_speeds_are_shown_even_if_the_ceiling_fails(reported):
    assert "0.25" in reported(failure("plain reads"), figures("gpuload", 4.0))[2]


@pytest.fixture
def in_this_process(monkeypatch):
    """Each trial is real, but spared a process and the collections of garbage, which cost seconds here."""

    def run_trial(contender, device, source, calls):
        return trial.trial(pkgutil.resolve_name(contender.function), device, source, calls)

    monkeypatch.setattr(load, "run_trial", run_trial)
    monkeypatch.setattr(trial.gc, "collect", lambda: 0)


def results_of(tmp_path, *arguments):
    path = tmp_path / "report.json"
    assert main(["bench", "load", "--device", "cpu", "--repeats", "1", "--json", *map(str, [path, *arguments])]) == 0
    return json.loads(path.read_text())["results"]


def test_the_generated_models(tmp_path, in_this_process):
    results = results_of(tmp_path, "--gb", 0.002, "--dir", tmp_path, "--plot", tmp_path / "plot.png")
    assert [row["model"] for row in results if row["loader"] == "gpuload"] == list(load.MODELS)
    assert [row["loader"] for row in results[-3:]] == ["plain reads", "gpuload", "gpuload, packed"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["plot.png", "report.json"]


@pytest.mark.parametrize(("model", "name"), [("dense", "dense/model.safetensors.index.json"), ("gguf", "gguf")])
def test_a_url_is_measured_beside_bare_requests_and_downloading(model, name, tmp_path, capsys, in_this_process):
    load.generate(model, 0.002, tmp_path)
    with serving(tmp_path) as server:
        results = results_of(tmp_path, f"{server.url}/{name}?dummy-signature")
    loaders = [row["loader"] for row in results if row["loader"] != "gpuload, packed"]
    assert loaders == ["bare requests", "gpuload", "download first"]
    assert all(row["warm_share"] and row["cold_gbps"] is None for row in results)
    assert "dummy" not in capsys.readouterr().out + (tmp_path / "report.json").read_text()


def test_a_trial_in_a_fresh_process(tmp_path):
    path = write_safetensors(tmp_path / "m.safetensors", {"w": randn(4, 8)})
    result = load.run_trial(load.CONTENDERS["gpuload"], CPU, str(path), trial.Calls(warm=3, cold=False))
    assert (sorted(result["warm_samples"])[1], result["cold_seconds"]) == (result["warm_seconds"], None)
    assert (result["stored_bytes"], result["checksum"]) == (128, trial.checksum(gpuload.load(path, CPU).values()))


def test_a_process_that_fails_gives_its_last_line(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('no such luck')")
    contender = load.CONTENDERS["gpuload"]._replace(python_path=str(tmp_path))
    assert load.run_trial(contender, CPU, "unused", trial.Calls()) == {"error": "ImportError: no such luck"}
