"""The JSON files beside the weights, as people save them and within limits."""

import json
import os

import pytest

import gpuload
from files import assert_same, write_json, write_safetensors, write_shards
from readers.folders import A, B, refused


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding, tmp_path):
    write_shards(tmp_path, [{"experts.0.w": A["a"]}, B])
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps(json.loads(index.read_text()), indent=1), encoding, newline="\r\n")
    (tmp_path / "config.json").write_text('{"num_experts": 2}', encoding)
    refused(tmp_path, "1 of 2 experts are missing")


def test_a_damaged_config_is_named_and_can_be_passed_by(tmp_path):
    write_safetensors(tmp_path / "model.safetensors", A)
    (tmp_path / "config.json").write_text('{"quantization_config": ')
    refused(tmp_path, "config.json: this is not valid JSON")
    assert_same(gpuload.load(tmp_path, names="stored"), A)


@pytest.mark.parametrize(
    "config",
    [
        {"num_hidden_layers": 2**40},
        {"text_config": {"n_layer": 10_001}},
        {"vision_config": {"depth": 2**40}},
        {"num_labels": 2**40},
        {"num_local_experts": 2**40},
    ],
    ids=str,
)
def test_the_counts_of_a_configuration_are_bounded(config, tmp_path):
    write_safetensors(tmp_path / "model.safetensors", A, {"n_layer": 10_000, "vocab_size": 2**40})
    gpuload.open(tmp_path)
    write_json(tmp_path / "config.json", config)
    refused(tmp_path, "config.json: its .* over the limit")


def sparse(path):
    with open(path, "wb") as file:
        file.truncate(1 << 40)


ENDLESS_JSON = {
    "pipe": (os.mkfifo, "not a regular file"),
    "device": (lambda path: path.symlink_to("/dev/zero"), "not a regular file"),
    "terabyte": (sparse, "over the limit of 100000000"),
    "values": (lambda path: path.write_text('{"a": [' + "[]," * 9_000_000), "over the limit of 16000000 JSON values"),
    "depth": (lambda path: path.write_text('{"a":' * 600 + "1" + "}" * 600), "nested over the limit"),
    "empty": (lambda path: path.touch(), "the file is empty"),
    "pointer": (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
}


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
@pytest.mark.parametrize("case", ENDLESS_JSON)
def test_json_is_bounded(case, name, tmp_path):
    make, message = ENDLESS_JSON[case]
    write_safetensors(tmp_path / "model.safetensors", A)
    make(tmp_path / name)
    refused(tmp_path, f"{name}: .*{message}")
