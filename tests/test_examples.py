"""The scripts in examples/ and bench/ still run. Each starts Python anew, so most are left to `make test-slow`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from files import randn, write_safetensors
from servers import serving

ROOT = Path(__file__).parent.parent


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def torchrun(monkeypatch, *arguments):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    return sorted(python(*launcher, *arguments).splitlines())


@pytest.mark.slow
def test_the_torchrun_example_on_two_ranks(converted, monkeypatch):
    model = converted("llama3")
    held = sum(parameter.nbytes for parameter in model.model.model.layers.parameters()) // 2
    token = model.model(torch.tensor([[1, 5, 9]])).logits[0, -1].argmax()
    assert torchrun(monkeypatch, "examples/fsdp.py", model.hf) == [
        f"rank {rank} holds {held:,} bytes of the layers, and predicts token {token}" for rank in range(2)
    ]


@pytest.mark.slow
def test_replicas_from_one_url_read_it_once(tmp_path, monkeypatch):
    path = write_safetensors(tmp_path / "m.safetensors", {f"w{n}": randn(512, 512) for n in range(9)})
    with serving(tmp_path) as server:
        lines = torchrun(monkeypatch, "examples/replicas.py", f"{server.url}/m.safetensors")
    assert lines == [f"rank {rank} read 50% of 9 tensors" for rank in range(2)]
    assert server.bytes_served <= 1.1 * path.stat().st_size


@pytest.mark.slow
def test_the_replicas_benchmark_at_toy_size(monkeypatch):
    rows = [json.loads(line) for line in torchrun(monkeypatch, "bench/replicas.py", "--gb", 0.002)]
    assert [(row["agrees"], round(row["shared_times_read"], 1)) for row in rows] == [(True, 1.0)] * 5


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("part", ["tests", "loads", "kernels"])
def test_gpu_check_at_toy_size(part, tmp_path):
    python("bench/gpu_check.py", part, "--toy", "--seconds", 3000, "--out", tmp_path)
    steps = json.loads((tmp_path / f"{part}.json").read_text())["steps"]
    assert {name for name, step in steps.items() if step["status"] != "passed"} <= {
        "nccl",
        "sanitizer",
        "dequant_peers",
    }
    if part == "loads":
        results = steps["dense"]["results"]["results"]
        assert {"plain reads", "gpuload", "safetensors"} <= {row["loader"] for row in results if row.get("agrees")}


@pytest.mark.slow
def test_the_simulated_store_at_toy_size():
    rows = [json.loads(line) for line in python("bench/simulated_store.py", "--gb", 20, "--ranks", 8).splitlines()]
    assert len(rows) == 3 and all(0.99 < row["times_fetched"] < 1.15 and row["share_of_link"] < 1 for row in rows)


@pytest.mark.slow
def test_the_slow_store_at_toy_size():
    row = json.loads(
        python("bench/load_remote.py", "--only", "ranks", "--tensors", 4, "--groups", "four column shards")
    )
    assert 0.99 < row["times_fetched"] < 1.15


@pytest.mark.slow
def test_the_host_benchmark_at_toy_size():
    rows = [json.loads(line) for line in python("bench/host_costs.py", "--scale", 0.002).splitlines()]
    assert [row["measure"] for row in rows] == ["vocabulary", *["giant"] * 2, *["host_memory"] * 3]
    assert rows[1]["tensors"] == 2 * (4 + 3 * 128) + 2
