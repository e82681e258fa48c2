"""`Checkpoint`: its sidecars, and work that grows no faster than its tensors."""

import sys

import pytest
import torch

import gpuload
from files import assert_same, randn, write_gguf, write_json, write_safetensors
from gpuload.checkpoint import with_experts
from gpuload.storage import local


@pytest.fixture
def folder(tmp_path):
    config = {"model_type": "outer", "text_config": {"torch_dtype": "float16", "num_experts": 2}}
    write_safetensors(tmp_path / "model.safetensors", {f"experts.{n}.w": randn(2, seed=n) for n in range(2)}, config)
    return tmp_path


def test_config_is_a_copy_of_the_file(folder):
    checkpoint = gpuload.open(folder)
    checkpoint.config["text_config"]["num_experts"] = 9
    assert checkpoint.select("*").config["text_config"] == {"torch_dtype": "float16", "num_experts": 2}
    (folder / "config.json").unlink()
    assert gpuload.open(folder).config == {}


def test_a_sidecar_is_read_once(folder, monkeypatch):
    names, read = [], local.Folder.read
    monkeypatch.setattr(local.Folder, "read", lambda self, blob, *at: names.append(blob.name) or read(self, blob, *at))
    checkpoint = gpuload.open(folder)
    gpuload.load(with_experts(checkpoint, "separate").rename(str.upper), "cpu")
    assert checkpoint.config and names.count("config.json") == 1


def test_text_config_counts_the_experts(folder):
    write_json(folder / "config.json", {"text_config": {"num_experts": 3}})
    with pytest.raises(gpuload.CheckpointError, match="1 of 3 experts are missing"):
        gpuload.open(folder)


def test_select_takes_functions_beside_names_and_globs(folder):
    checkpoint = gpuload.open(folder, experts="separate")
    assert list(checkpoint.select(lambda name: "1" in name)) == ["experts.1.w"]
    assert list(checkpoint.select(lambda name: "1" in name, "*.0.w")) == ["experts.0.w", "experts.1.w"]
    with pytest.raises(ValueError, match="true of no tensor"):
        checkpoint.select(lambda name: False)


@pytest.mark.parametrize("odd_one", [None, torch.float16])
def test_experts_stack_whether_or_not_they_are_alike(odd_one, tmp_path):
    experts = [randn(3, 4, seed=n) for n in range(12)]
    experts[7] = experts[7].to(odd_one)
    path = write_safetensors(tmp_path / "m.safetensors", {f"experts.{n}.w1.weight": e for n, e in enumerate(experts)})
    expected = torch.stack([expert.float() for expert in experts])
    assert_same(gpuload.load(path, "cpu")["experts.w1.weight"], expected)
    assert_same(gpuload.load(gpuload.open(path).shard({"*": 0}, rank=1, world_size=2)).popitem()[1], expected[6:])


def calls_made(function):
    count = 0

    def profile(*_):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


GIANT_OPERATIONS = {
    "select by names": lambda separate, _: separate.select(*separate),
    "select by globs": lambda separate, _: separate.select(*(name[:-6] + "*" for name in separate)),
    "shard by names": lambda separate, _: separate.shard(dict.fromkeys(separate, 0), rank=0, world_size=2),
    "unstack": lambda _, stacked: with_experts(stacked, "separate"),
}


@pytest.mark.parametrize("operation", GIANT_OPERATIONS)
def test_four_times_the_tensors_take_four_times_the_calls(operation, tmp_path):
    counts = []
    for experts in 100, 400:
        # Two dtypes, so that the stack has a piece for each expert.
        tensors = {
            f"l{experts}.experts.{n}.w1.weight": randn(2, 2).to([torch.half, None][n % 2]) for n in range(experts)
        }
        path = write_safetensors(tmp_path / f"{experts}.safetensors", tensors)
        opened = gpuload.open(path, experts="separate"), gpuload.open(path)
        counts.append(calls_made(lambda opened=opened: GIANT_OPERATIONS[operation](*opened)))
    assert counts[1] < 5 * counts[0]


def test_a_checkpoint_refuses_every_option_that_would_change_it(folder):
    separate = gpuload.open(folder, experts="separate")
    for function in gpuload.open, gpuload.load, gpuload.stream:
        for option in (
            {"experts": "stacked"},
            {"names": "stored"},
            {"variant": "x"},
            {"revision": "v2"},
            {"subfolder": "s"},
        ):
            with pytest.raises(ValueError, match=f"not opened with {next(iter(option))}="):
                function(separate.select("*"), **option)
    for same in {}, {"experts": "separate"}, {"names": "auto"}, {"names": "hf"}, {"token": "t", "revision": "main"}:
        assert gpuload.open(separate, **same) is separate
    with pytest.raises(ValueError, match="not opened with experts='separate'"):
        gpuload.open(with_experts(separate, "stacked"), experts="separate")
    with pytest.raises(TypeError, match="'expert'"):
        gpuload.load(separate, expert="separate")


def test_stored_names_are_what_auto_gave_and_have_every_expert_layout(tmp_path):
    checkpoint = gpuload.open(write_gguf(tmp_path / "m.gguf", {"w": randn(2)}))
    for same in {"names": "auto"}, {"names": "stored", "experts": "fused"}:
        assert gpuload.open(checkpoint, **same) is checkpoint
    with pytest.raises(ValueError, match="not opened with names='hf'"):
        gpuload.open(checkpoint, names="hf")
