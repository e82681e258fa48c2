import json
from pathlib import Path

import pytest
import torch

import gpuload
from files import Blocks, assert_same, randn, write_gguf, write_safetensors, write_shards
from gpuload.benchmarks import load, synthetic, timing, trial
from gpuload.cli.main import main
from gpuload.storage.remote import Prefix
from servers import serving

CPU = torch.device("cpu")


def figures(loader, warm_seconds=1.0, checksum=7):
    """One trial, of a model of 1 GB."""
    seconds = {"first_seconds": 10.0, "warm_seconds": warm_seconds, "cold_seconds": None}
    memory = {"extra_host_bytes": 0, "extra_device_bytes": None}
    return {"loader": loader, "stored_bytes": 10**9, "checksum": checksum, **seconds, **memory}


def failure(loader):
    return {"loader": loader, "error": "broke"}


@pytest.fixture
def reported(monkeypatch, tmp_path, capsys):
    """Runs the command on made-up trials. Gives its status, its rows by loader, and what it printed."""

    def run(*trials, bus_gbps=None):
        monkeypatch.setattr(load, "run_trials", lambda *_: trials)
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
    assert 0 < printed.index("0.10 (100%)") < printed.index(f"0.50 ({share:.0%})")  # the first load leads


def test_one_differing_checksum_fails_the_run(reported):
    status, rows, printed = reported(figures("gpuload"), figures("safetensors"), figures("safetensors", checksum=8))
    assert (status, rows["gpuload"]["agrees"], rows["safetensors"]["agrees"]) == (1, True, False)
    assert "DIFFERS" in printed


def test_a_peer_that_raises_is_only_reported(reported):
    status, _, printed = reported(figures("gpuload"), failure("safetensors"))
    assert status == 0 and "safetensors failed on m: broke" in printed


def test_a_peer_is_not_blamed_when_gpuload_fails(reported):
    status, rows, _ = reported(failure("gpuload"), figures("safetensors"))
    assert (status, rows["safetensors"]["agrees"]) == (1, True)


def test_speeds_are_shown_even_if_the_ceiling_fails(reported):
    assert "0.25" in reported(failure("plain reads"), figures("gpuload", 4.0))[2]


@pytest.fixture
def in_this_process(monkeypatch):
    """Each trial is real, but spared a process and the collections of garbage, which cost seconds here."""
    monkeypatch.setattr(load, "measure_in_new_process", load.measure_loader)
    monkeypatch.setattr(trial.gc, "collect", lambda: 0)


def results_of(tmp_path, *arguments):
    path = tmp_path / "report.json"
    assert main(["bench", "load", "--device", "cpu", "--repeats", "1", "--json", *map(str, [path, *arguments])]) == 0
    return json.loads(path.read_text())["results"]


def test_the_generated_models(tmp_path, in_this_process):
    results = results_of(tmp_path, "--gb", 0.002, "--dir", tmp_path, "--plot", tmp_path / "plot.png")
    assert [row["model"] for row in results if row["loader"] == "gpuload"] == list(synthetic.MODELS)
    assert [row["loader"] for row in results[-3:]] == ["plain reads", "gpuload", "gpuload, packed"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["plot.png", "report.json"]


@pytest.mark.parametrize(("model", "name"), [("dense", "dense/model.safetensors.index.json"), ("gguf", "gguf")])
def test_a_url_is_measured_beside_bare_requests_and_downloading(model, name, tmp_path, capsys, in_this_process):
    synthetic.generate(model, 0.002, tmp_path)
    with serving(tmp_path) as server:
        results = results_of(tmp_path, f"{server.url}/{name}?dummy-signature")
    loaders = [row["loader"] for row in results if row["loader"] != "gpuload, packed"]
    assert loaders == ["bare requests", "gpuload", "download first"]
    assert all(row["warm_share"] and row["cold_gbps"] is None for row in results)
    assert "dummy" not in capsys.readouterr().out + (tmp_path / "report.json").read_text()


def test_peers_stand_beside_gpuload_or_say_what_they_need(tmp_path, capsys, in_this_process):
    results = results_of(tmp_path, "--peers", "--gb", 0.002, "--models", "moe", "gguf", "--no-cold")
    assert {"safetensors", "gguf + copy", "gguf, packed"} <= {row["loader"] for row in results if row.get("agrees")}
    assert "skipped InstantTensor: it needs CUDA" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("kind", ["llama", "awq", "mixed"])
def test_peers_agree_where_gpuload_reorders_or_decodes(kind, converted, tmp_path, in_this_process):
    if kind == "llama":
        source = converted("llama3").q8
    elif kind == "awq":
        source = Path(__file__).parents[1] / "data/awq_g128/checkpoint"
    else:
        dense = {str(dtype): randn(4, 8, dtype=dtype) for dtype in (torch.float16, torch.float32)}
        source = write_gguf(tmp_path / "m.gguf", dense | {"blocks": Blocks.random("Q4_0", 4, 32)})
    results = results_of(tmp_path, source, "--peers", "--no-cold")
    agreeing = {row["loader"] for row in results if row.get("agrees")}
    assert {"gpuload, as stored", "safetensors" if kind == "awq" else "gguf + copy"} <= agreeing


def test_downloading_and_bare_requests_fetch_every_range(tmp_path, monkeypatch):
    shards = [{"a": randn(256, 256)}, {"b": randn(8)}]
    write_shards(tmp_path, shards)
    monkeypatch.setattr(Prefix, "tuning", Prefix.tuning._replace(window=50_000, least_depth=2))
    with serving(tmp_path) as server:
        url = f"{server.url}/model.safetensors.index.json"
        given = trial.Trial(url, trial.blobs_of(gpuload.open(url)), CPU)
        assert_same(load.LOADERS["download first"].load(given), shards[0] | shards[1])
        server.reset()
        load.LOADERS["bare requests"].load(given)
    assert server.bytes_served == sum(path.stat().st_size for path in tmp_path.glob("*.safetensors"))


def test_a_trial_in_a_fresh_process(tmp_path):
    path = write_safetensors(tmp_path / "m.safetensors", {"w": randn(4, 8)})
    (result,) = load.run_trials(str(path), ["gpuload", "gguf, packed"], CPU, repeats=1, warm_calls=3, cold=False)
    assert (sorted(result["warm_samples"])[1], result["cold_seconds"]) == (result["warm_seconds"], None)
    assert (result["stored_bytes"], result["checksum"]) == (128, trial.checksum(gpuload.load(path, CPU).values()))


def test_a_process_that_fails_gives_its_last_line(tmp_path, monkeypatch):
    path = write_safetensors(tmp_path / "m.safetensors", {"w": randn(4, 8)})
    (tmp_path / "gpuload.py").write_text("raise ImportError('no such luck')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (result,) = load.run_trials(str(path), ["gpuload"], CPU, repeats=1, warm_calls=1, cold=False)
    assert "no such luck" in result["error"] and "\n" not in result["error"]
