"""A real vLLM, with `--load-format gpuload` and with its own loader. `make test-vllm` installs it and runs these."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from files import randn, write_safetensors
from servers import serving

pytestmark = pytest.mark.vllm

ON_A_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
SIZES = {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}


@pytest.fixture
def run(tmp_path):
    def run_case(function, **arguments):
        out = tmp_path / "result.json"
        script = Path(__file__).with_name("vllm_cases.py")
        command = [sys.executable, script, function, out, json.dumps(arguments, default=str)]
        done = subprocess.run(command, env=os.environ | ON_A_CPU, capture_output=True, text=True)
        assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
        return json.loads(out.read_text())

    return run_case


def tiny_model(folder, seed=0, config=None):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config or transformers.LlamaConfig(**SIZES))
    model.bfloat16().save_pretrained(folder)
    return folder


def config_only(model, folder):
    folder.mkdir()
    shutil.copy(model / "config.json", folder)
    return folder


def without_reports(states):
    return [{key: state[key] for key in ("tokens", "digests")} for state in states]


def test_two_ranks_share_their_reads_and_reload(run, tmp_path):
    first, second = tiny_model(tmp_path / "first"), tiny_model(tmp_path / "second", seed=1)
    options = {"model": first, "tensor_parallel_size": 2, "reloads": [None, second]}
    ours = run("serve", load_format="gpuload", **options)
    assert without_reports(ours) == without_reports(run("serve", **options))
    assert ours[0]["digests"] == ours[1]["digests"] != ours[2]["digests"]
    for [(read, stored)] in ours[2]["reports"]:
        assert 0.45 * stored < read < 0.55 * stored


def test_a_url_is_the_weights_until_a_reload_names_others(run, tmp_path):
    first, second = tiny_model(tmp_path / "first"), tiny_model(tmp_path / "second", seed=1)
    with serving(first) as server:
        ours = run(
            "serve",
            model=config_only(first, tmp_path / "config"),
            load_format="gpuload",
            model_loader_extra_config={"weights": f"{server.url}/model.safetensors"},
            reloads=[None, second],
        )
    assert without_reports(ours) == without_reports(run("serve", model=first, reloads=[None, second]))


@pytest.mark.hub
def test_smollm2(run, tmp_path):
    """Its BF16 GGUF too, if GPULOAD_SMOLLM2_GGUF names one that llama.cpp's converter made."""
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    expected = run("serve", model=model)
    assert run("serve", model=model, revision="main", load_format="gpuload") == expected
    if not (gguf := os.environ.get("GPULOAD_SMOLLM2_GGUF")):
        pytest.skip("GPULOAD_SMOLLM2_GGUF is not set")
    transformers.AutoConfig.from_pretrained(model).save_pretrained(tmp_path / "config")
    extras = {"weights": gguf}
    assert run("serve", model=tmp_path / "config", load_format="gpuload", model_loader_extra_config=extras) == expected


def quantized(dense, folder, parts_of, quantization):
    tensors = {}
    for name, tensor in load_file(dense / "model.safetensors").items():
        layer = name.removesuffix("weight")
        parts = parts_of(*tensor.shape) if name.endswith("_proj.weight") else {"weight": tensor}
        tensors |= {layer + part: values for part, values in parts.items()}
    config = json.loads((dense / "config.json").read_text()) | {"quantization_config": quantization}
    return write_safetensors(folder / "model.safetensors", tensors, config).parent


def awq_parts(rows, columns):
    words = torch.randint(1 << 31, (columns + columns // 128, rows // 8), dtype=torch.int32)
    return {"qweight": words[:columns], "qzeros": words[columns:].clone(), "scales": randn(columns // 128, rows).half()}


def int8_parts(rows, columns):
    return {"weight": torch.randint(-99, 99, (rows, columns), dtype=torch.int8), "weight_scale": torch.rand(rows, 1)}


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
INT8 = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"},
            "input_activations": {
                "num_bits": 8,
                "type": "int",
                "symmetric": True,
                "strategy": "token",
                "dynamic": True,
            },
        }
    },
}


@pytest.fixture
def moe(tmp_path):
    return tiny_model(tmp_path / "moe", config=transformers.MixtralConfig(**SIZES, num_local_experts=4))


def test_awq_int8_and_moe_parameters_are_equal(run, tmp_path, moe):
    dense = tiny_model(tmp_path / "dense")
    models = [quantized(dense, tmp_path / "awq", awq_parts, AWQ), quantized(dense, tmp_path / "int8", int8_parts, INT8)]
    results = run("parameters", models=[moe, *models], store=tmp_path / "store")  # the first sets up the groups
    assert len(results) == 3
    for by_format in results.values():
        assert by_format["gpuload"] == by_format["auto"]
        # The scales of a quantized cache, under `attn`, are in none of these checkpoints.
        assert [name for name in by_format["gpuload"]["unfilled"] if ".self_attn.attn." not in name] == []


def test_prefixes_and_filters_apply_and_registering_imports_no_loader(run, moe):
    results = run("iterators", folder=moe)
    assert results["imported"] == []
    del results["auto"]["tower.lm_head.weight"]  # vLLM itself passes over only whole files
    assert results["gpuload"] == results["auto"]
    assert {name.split(".")[6] for name in results["gpuload"] if ".experts." in name} == {"1", "2"}
