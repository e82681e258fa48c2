"""The manual, the examples and the benchmark scripts still run, and say what the code does."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gpuload
import llama_cpp
import vocabularies
from files import randn, write_safetensors
from gpuload.benchmarks.trial import checksum
from gpuload.cli.main import COMMANDS, main
from gpuload.formats import BLOCKS, DECODABLE
from gpuload.layout.llama_cpp.families import FAMILIES
from gpuload.layout.llama_cpp.towers import TOWERS
from gpuload.layout.schemes import METHODS
from servers import serving

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "".join(page.read_text() for page in PAGES)


def fenced(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def files(converted, tmp_path, monkeypatch):
    """What the examples open."""
    from onnx import TensorProto, helper, save

    model = converted("mixtral")
    shutil.copytree(model.hf, tmp_path / "my-model")
    model.write(tmp_path / "model.gguf", llama_cpp.quantized(model.tensors), **vocabularies.chat_metadata())
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 4]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "g", [x], [y])
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if fenced(page, "python")], ids=lambda page: page.name)
def test_python_examples(page, files):
    exec(compile("\n".join(fenced(page, "python")), str(page), "exec"), {})


def test_command_examples(files):
    lines = [line for page in PAGES for block in fenced(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if re.match("gpuload (?!bench)", line)]
    assert {command[0] for command in commands} == {name for name in COMMANDS if " " not in name}
    assert [main(command) for command in commands] == [0] * len(commands)


def test_the_readme_lists_what_the_code_supports():
    rows = dict(re.findall(r"^\| ([^|]+) \| ([^|]+) \|$", (ROOT / "README.md").read_text(), re.MULTILINE))
    for title, names in {
        "GGUF types": DECODABLE,
        "GGUF types, packed only": BLOCKS.keys() - DECODABLE,
        "GGUF architectures, with their configuration": [name for name, family in FAMILIES.items() if family.config],
        "GGUF architectures that need `config=`": [name for name, family in FAMILIES.items() if not family.config],
        "Image towers, from an `mmproj`": TOWERS,
        "Quantized safetensors": METHODS,
    }.items():
        assert set(re.findall(r"`([^`]+)`", rows[title])) == set(names), title


def test_the_manual_leaves_out_no_public_name():
    names = [f"gpuload.{name}" for name in dir(gpuload)] + [f"gpuload {command}" for command in COMMANDS]
    for kind in gpuload.Checkpoint, gpuload.WeightMap, gpuload.QuantTensor, gpuload.LazyTensor:
        inherited = {name for base in kind.__bases__ for name in dir(base)}
        names += [f".{name}" for name in set(vars(kind)) - inherited if not name.startswith("_")]
    assert [name for name in names if name not in MANUAL] == []


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []


def test_the_torchrun_example_on_two_ranks(converted, monkeypatch):
    model = converted("llama3")
    held = sum(parameter.nbytes for parameter in model.model.model.layers.parameters()) // 2
    token = model.model(torch.tensor([[1, 5, 9]])).logits[0, -1].argmax()
    assert torchrun(monkeypatch, "examples/fsdp.py", model.hf) == [
        f"rank {rank} holds {held:,} bytes of the layers, and predicts token {token}" for rank in range(2)
    ]


def torchrun(monkeypatch, *arguments):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    return sorted(python(*launcher, *arguments).splitlines())


def test_replicas_from_one_url_read_it_once(tmp_path, monkeypatch):
    path = write_safetensors(tmp_path / "m.safetensors", {f"w{n}": randn(512, 512) for n in range(9)})
    with serving(tmp_path) as server:
        lines = torchrun(monkeypatch, "examples/replicas.py", f"{server.url}/m.safetensors")
    assert lines == [f"rank {rank} read 50% of 9 tensors" for rank in range(2)]
    assert server.bytes_served <= 1.1 * path.stat().st_size


def test_the_replicas_benchmark_at_toy_size(monkeypatch):
    rows = [json.loads(line) for line in torchrun(monkeypatch, "bench/replicas.py", "--gb", 0.002)]
    assert [(row["agrees"], round(row["shared_share_read"], 1)) for row in rows] == [(True, 0.5)] * 3


def test_gpu_check_at_toy_size(tmp_path):
    python("bench/gpu_check.py", "--toy", "--seconds", 2000, "--out", tmp_path)
    steps = json.loads((tmp_path / "summary.json").read_text())["steps"]
    assert [name for name, step in steps.items() if step["status"] != "passed"] == ["nccl", "sanitizer"]
    results = json.loads((tmp_path / "load.json").read_text())["results"]
    assert {"plain reads", "gpuload", "safetensors"} <= {row["loader"] for row in results if row.get("agrees")}


def test_gpu_check_goes_on_after_a_step_runs_out_of_time(tmp_path):
    command = [sys.executable, ROOT / "bench/gpu_check.py", "--toy", "--seconds", "0.1", "--only", "demo", "dequant"]
    assert subprocess.run([*command, "--out", tmp_path], capture_output=True).returncode == 1
    steps = json.loads((tmp_path / "summary.json").read_text())["steps"]
    assert [step["status"] for step in steps.values()] == ["out of time"] * 2


def test_the_load_benchmarks_checksum_sees_a_moved_row_but_not_stacking():
    experts = randn(3, 4, 5, dtype=torch.bfloat16)
    assert checksum([experts]) == checksum(experts) != checksum([experts.flip(1)])


def test_the_host_benchmark_at_toy_size():
    rows = [json.loads(line) for line in python("bench/host_costs.py", "--scale", 0.002).splitlines()]
    assert [row["measure"] for row in rows] == ["vocabulary", *["giant"] * 2, *["host_memory"] * 3]
    assert rows[1]["tensors"] == 2 * (4 + 3 * 128) + 2
