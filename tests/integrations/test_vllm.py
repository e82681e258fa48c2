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

import gpuload
from files import randn, write_safetensors
from servers import serving

pytestmark = pytest.mark.vllm

FAMILIES = Path(__file__).parents[1] / "data" / "families"
SIZES = {
    "vocab_size": 250,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}


@pytest.fixture(scope="module")
def run():
    """Call a function of vllm_cases.py."""
    reading, writing = os.pipe()
    command = [sys.executable, Path(__file__).with_name("vllm_cases.py"), f"/dev/fd/{writing}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[writing], text=True) as cases:
        os.close(writing)

        def run_case(function, **arguments):
            print(json.dumps([function, arguments], default=str), file=cases.stdin, flush=True)
            answer = json.loads(answers.readline())
            assert "error" not in answer, answer["error"][-6000:]
            return answer["result"]

        with open(reading) as answers:
            yield run_case


def tiny_model(folder, config, seed=0):
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    return folder


def config_only(model, folder):
    folder.mkdir()
    shutil.copy(Path(model) / "config.json", folder)
    return folder


def stored_bytes(folder):
    return gpuload.open(folder, names="stored").stats.nbytes


# A whole engine


def outputs(states):
    return [{key: state[key] for key in ("tokens", "digests")} for state in states]


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_a_moe_on_two_ranks_from_files_and_from_a_url(run, tmp_path, mode):
    config = transformers.MixtralConfig(**SIZES, num_local_experts=4)
    first, second = tiny_model(tmp_path / "first", config), tiny_model(tmp_path / "second", config, seed=1)
    options = {"tensor_parallel_size": 2, "reloads": [None, second], "environment": {"VLLM_RELOAD_MODE": mode}}
    expected = outputs(run("serve", model=first, **options))
    assert expected[0] == expected[1] != expected[2]

    options["load_format"] = "gpuload"
    ours = run("serve", model=first, **options)
    assert outputs(ours) == expected
    assert sum(rank["read"] for rank in ours[2]["bytes"]) < 1.15 * stored_bytes(second)
    assert max(rank["placed"] for rank in ours[2]["bytes"]) < 0.6 * stored_bytes(second)

    with serving(first) as server:  # the URL is the weights until a reload names others
        options["model_loader_extra_config"] = {"weights": f"{server.url}/model.safetensors"}
        assert outputs(run("serve", model=config_only(first, tmp_path / "config"), **options)) == expected


@pytest.mark.hub
def test_smollm2(run, tmp_path):
    """Its BF16 GGUF too, if GPULOAD_SMOLLM2_GGUF names one that llama.cpp's converter made."""
    from huggingface_hub import snapshot_download

    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    expected = outputs(run("serve", model=model)) * 2
    options = {"load_format": "gpuload", "reloads": [None]}
    assert outputs(run("serve", model=model, revision="main", **options)) == expected

    folder = Path(snapshot_download(model, allow_patterns=["config.json", "model.safetensors"]))
    options["model"] = config_only(folder, tmp_path / "config")
    with serving(folder) as server:
        for weights in filter(None, [f"{server.url}/model.safetensors", os.environ.get("GPULOAD_SMOLLM2_GGUF")]):
            assert outputs(run("serve", model_loader_extra_config={"weights": weights}, **options)) == expected


# Parameters, straight after `load_weights`

RANKS = [(1, 0, False), (2, 0, False), (2, 1, False)]
EXPERT_RANKS = [*RANKS, (2, 0, True), (2, 1, True)]
SCHEMES = ["bf16", "fp8_block", "fp8_static", "awq", "gptq", "ct_int4", "ct_fp8_static", "nvfp4"]
DENSE = "llama qwen2 phi3 gemma2 gpt_neox falcon bloom mamba2 falcon_h1 nemotron_h qwen35 gemma4"
DENSE += " qwen3vl qwen25vl gemma3_vl mistral3_vl gpt2 lfm2"
MOE = "qwen3_moe mixtral deepseek_v2 dbrx deepseek_v3 qwen3next granitehybrid granitemoe llama4 glm4moe minimax_m2"
MOE += " qwen35moe gemma4_moe qwen3vlmoe gpt_oss nemotron_h_moe"
OVERRIDES = {  # that vLLM needs
    "deepseek_v3": {"topk_method": "noaux_tc"},
    "gpt2": {"activation_function": "gelu"},
    "lfm2": {"conv_dim": 32, "block_dim": 32},
    "minimax_m2": {"use_routing_bias": True},
    "qwen3vlmoe": {"text_config": {"norm_topk_prob": True}},
}


def assert_equal(results):
    assert [result["different"] for result in results] == [[]] * len(results)
    assert all(result["filled"] and result["placed"] for result in results)


@pytest.mark.parametrize("family", DENSE.split() + MOE.split())
def test_families(run, family):
    ranks = EXPERT_RANKS if family in MOE.split() else RANKS
    assert_equal(
        run("pretended_ranks", folder=FAMILIES / family / "hf", ranks=ranks, hf_overrides=OVERRIDES.get(family, {}))
    )


@pytest.mark.parametrize(
    ("family", "scheme"),
    [*((family, scheme) for family in ("dense", "qwen") for scheme in SCHEMES), ("deepseek", "fp8_block")],
)
def test_formats(run, tmp_path, family, scheme):
    folder = run("synthetic", folder=tmp_path, family=family, scheme=scheme, files=2)
    results = run("pretended_ranks", folder=folder, ranks=RANKS if family == "dense" else EXPERT_RANKS)
    assert_equal(results)
    assert [result for result in results if result["placed"] > 1.15 * result["kept"]] == []


def test_mxfp4(run, shared):
    assert_equal(run("pretended_ranks", folder=shared / "data/models/gpt_oss_mxfp4/hf", ranks=EXPERT_RANKS))


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_experts_from_a_gguf_equal_those_of_its_original(run, family):
    original, gguf = FAMILIES / family / "hf", FAMILIES / family / "BF16.gguf"
    results = run("pretended_ranks", folder=original, ranks=EXPERT_RANKS, weights=gguf)
    assert_equal(results)
    assert results[0]["traced"] < len(gpuload.open(original, names="stored"))


@pytest.mark.parametrize(
    ("family", "sizes", "options"),
    [
        ("qwen", {"scheme": "fp8_block", "inner": 384}, {}),
        ("qwen", {}, {"dtype": "float16"}),
        ("dense", {}, {"quantization": "fp8_per_tensor"}),
    ],
    ids=["ragged blocks", "cast", "online quantization"],
)
def test_what_is_more_than_a_copy(run, tmp_path, family, sizes, options):
    folder = run("synthetic", folder=tmp_path, family=family, **sizes)
    assert_equal(run("pretended_ranks", folder=folder, ranks=RANKS, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel_size": 2},
        {"tensor_parallel_size": 2, "enable_expert_parallel": True},
        {"tensor_parallel_size": 2, "enable_expert_parallel": True, "enable_ep_weight_filter": True},
        {"pipeline_parallel_size": 2},
    ],
    ids=["tensor", "expert", "filtered", "pipeline"],
)
def test_ranks_read_the_checkpoint_once_between_them(run, tmp_path, options):
    folder = run("synthetic", folder=tmp_path, family="qwen", layers=4, files=3)
    ranks = run("real_ranks", folder=folder, **options)
    assert_equal(ranks)
    assert [(rank["loads"], rank["placed"] <= rank["kept"]) for rank in ranks] == [(1, True)] * 2
    assert sum(rank["read"] for rank in ranks) < 1.15 * stored_bytes(folder)


def test_experts_are_traced_unless_their_layer_is_like_an_earlier_one(run, tmp_path):
    folder = run("synthetic", folder=tmp_path, family="qwen")
    alike, swapped = run("with_two_experts_swapped", folder=folder)
    assert_equal([alike, swapped])
    left_out_of_a_layer = 7 * 3
    assert alike["traced"] == len(gpuload.open(folder, names="stored")) - 2 * left_out_of_a_layer
    assert swapped["traced"] == alike["traced"] + left_out_of_a_layer


def test_tensors_come_in_vllms_order_with_its_prefixes_and_filters(run, tmp_path):
    folder = run("synthetic", folder=tmp_path / "model", family="qwen", scheme="fp8_static", layers=1)
    for number in 2, 10:
        write_safetensors(tmp_path / "tower" / f"part-{number}.safetensors", {"w": randn(3, seed=number)})
    results = run("given", folder=folder, secondary=tmp_path / "tower")
    assert results["gpuload"] == results["auto"]
    names = [name for name, *_ in results["gpuload"]]
    assert names[-2:] == ["tower.w"] * 2
    assert {name.split(".")[5] for name in names if ".experts." in name and name.endswith("weight")} == {"1", "2"}


@pytest.mark.parametrize("on_disk", [False, True], ids=["host", "disk"])
def test_an_ngram_table_stays_where_vllm_keeps_it(run, tmp_path, on_disk):
    original = FAMILIES / "qwen4exp" / "hf"
    prefix = "model.layers.0.ple.ple_embedding."
    stored = gpuload.load(original, device="cpu", names="stored")
    layer = {name.removeprefix(prefix): tensor for name, tensor in stored.items() if name.startswith(prefix)}
    path = write_safetensors(tmp_path / "model.safetensors", layer)
    settings = json.loads((original / "config.json").read_text())
    results = run("ngram_table", folder=FAMILIES / "qwen2" / "hf", tables=tmp_path, settings=settings, on_disk=on_disk)
    assert results["gpuload"] == results["auto"]
    assert ("Disk" if on_disk else "Host") in results["gpuload"]["kind"]
    assert not on_disk or results["gpuload"]["files"] == [str(path)]


def test_registering_imports_no_loader():
    code = "import sys, vllm.plugins; vllm.plugins.load_general_plugins(); print(*sys.modules)"
    environment = os.environ | {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1"}
    imported = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    ).stdout.split()
    assert "gpuload.integrations.vllm.loader" in imported
    assert not {"gpuload.weights", "gpuload_kernels"} & set(imported)
