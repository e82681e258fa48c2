import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import dispatch_model, init_empty_weights
from safetensors.torch import load_file
from torch import nn

import gpuload
from files import assert_same, randn, write_gguf, write_json, write_safetensors
from gpuload.cli.main import main
from gpuload.modules import placement
from llama_cpp import logits, quantized


def network():
    return nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Linear(4, 5))


@pytest.fixture
def saved(tmp_path):
    tensors = {
        name: (randn(*t.shape, seed=n) * 9).to(t.dtype) for n, (name, t) in enumerate(network().state_dict().items())
    }
    return write_safetensors(tmp_path / "m.safetensors", tensors), tensors


def test_fills_in_place_in_each_parameters_dtype_and_layout(saved, device):
    module = network().to(device, memory_format=torch.channels_last)
    module[2].half()
    before = {name: (t, t.data_ptr(), t.dtype) for name, t in module.state_dict(keep_vars=True).items()}
    assert gpuload.load_into(module, saved[0]) == ([], [])
    assert_same(module.state_dict(), {name: t.to(before[name][2]) for name, t in saved[1].items()})
    assert all(
        t is before[name][0] and t.data_ptr() == before[name][1]
        for name, t in module.state_dict(keep_vars=True).items()
    )


def test_parameters_that_are_views_of_one_buffer(tmp_path):
    flat, module = torch.zeros(30), nn.Linear(4, 5)
    module.weight, module.bias = nn.Parameter(flat[1:21].view(5, 4)), nn.Parameter(flat[23:28])
    gpuload.load_into(
        module, write_safetensors(tmp_path / "m.safetensors", {"weight": torch.ones(5, 4), "bias": torch.ones(5)})
    )
    assert flat.tolist() == [0] + [1] * 20 + [0] * 2 + [1] * 5 + [0] * 2


@pytest.mark.parametrize("context", [lambda: torch.device("meta"), init_empty_weights, torch.no_grad])
def test_creates_what_is_on_meta_or_must_change(context, saved, device):
    with context():
        module = network()
    module[2].bias.requires_grad_(False)
    gpuload.load_into(module, saved[0], device=device, dtype=torch.bfloat16)
    assert_same(
        module.state_dict(), {name: t.bfloat16() if t.is_floating_point() else t for name, t in saved[1].items()}
    )
    assert {t.device for t in module.state_dict().values()} == {device}
    assert (module[2].weight.requires_grad, module[2].bias.requires_grad) == (True, False)


def test_a_mismatch_lists_every_problem_and_touches_nothing(saved, tmp_path):
    tensors = saved[1] | {"2.weight": randn(4, 5), "1.bias": torch.ones(3).int(), "extra\x1b": randn(1)}
    del tensors["0.bias"]
    module, path = network(), write_safetensors(tmp_path / "bad.safetensors", tensors)
    before = {name: t.clone() for name, t in module.state_dict().items()}
    for strict in True, False:
        with pytest.raises(gpuload.CheckpointError) as caught:
            gpuload.load_into(module, path, strict=strict)
        problems = ["dtype: 1.bias is I32", "shape: 2.weight is [4, 5]", "missing: 0.bias", "unexpected: extra\\x1b"]
        assert [problem in str(caught.value) for problem in problems] == [True, True, strict, strict]
        assert_same(module.state_dict(), before)


def test_not_strict_reports_and_loads_the_rest(saved, tmp_path):
    module = network()
    path = write_safetensors(tmp_path / "part.safetensors", {"2.bias": saved[1]["2.bias"], "extra": randn(1)})
    result = gpuload.load_into(module, path, strict=False)
    assert (set(result.missing_keys), result.unexpected_keys) == (
        saved[1].keys() - {"2.bias", "1.num_batches_tracked"},
        ["extra"],
    )
    assert_same(module[2].bias, saved[1]["2.bias"])


def test_a_prefix_is_added_or_dropped_unless_it_is_ambiguous(saved, tmp_path):
    wrapped = nn.ModuleDict({"backbone": network()})
    gpuload.load_into(wrapped, saved[0])
    assert_same(wrapped["backbone"].state_dict(), saved[1])
    gpuload.load_into(module := network(), write_safetensors(tmp_path / "w.safetensors", wrapped.state_dict()))
    assert_same(module.state_dict(), saved[1])
    with pytest.raises(gpuload.CheckpointError, match=r"adding 'student\.', adding 'teacher\.'"):
        gpuload.load_into(nn.ModuleDict({"teacher": network(), "student": network()}), saved[0], strict=False)


def test_gpt2_as_the_hub_has_it(converted, tmp_path):
    model = converted("gpt2")
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in model.saved.items()}
    tensors |= {"h.0.attn.bias": torch.ones(1, 1, 8, 8), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    with init_empty_weights():
        module = transformers.GPT2LMHeadModel(model.model.config).eval()
    assert gpuload.load_into(module, write_safetensors(tmp_path / "m.safetensors", tensors), device="cpu") == ([], [])
    assert module.lm_head.weight is module.transformer.wte.weight
    assert_same(logits(module), logits(model.model))


def test_tied_weights_stay_tied_and_must_agree(tmp_path, device):
    with torch.device("meta"):
        module = nn.Sequential(nn.Embedding(3000, 2), nn.Linear(2, 3000, bias=False))
    module[1].weight = module[0].weight
    table = randn(3000, 2)
    for tensors in {"1.weight": table}, {"0.weight": table, "1.weight": table.clone()}:
        assert gpuload.load_into(module, write_safetensors(tmp_path / "m.safetensors", tensors), device=device) == (
            [],
            [],
        )
        assert module[0].weight is module[1].weight
        assert_same(module[0].weight, table)
    tensors["1.weight"][-1, -1] += 1e-3
    with pytest.raises(gpuload.CheckpointError, match=r"tie: 0\.weight and 1\.weight differ"):
        gpuload.load_into(module, write_safetensors(tmp_path / "m.safetensors", tensors))


def test_a_buffer_that_would_stay_on_meta_is_reported(converted):
    model = converted("llama")
    with torch.device("meta"):
        module = transformers.LlamaForCausalLM(model.model.config)
    with pytest.raises(gpuload.CheckpointError, match=r"inv_freq is on meta.*init_empty_weights"):
        gpuload.load_into(module, model.hf)
    assert "model.rotary_emb.inv_freq" in gpuload.load_into(module, model.hf, strict=False).missing_keys


@pytest.mark.parametrize("layout", ["stacked", "fused", "separate"])
def test_finds_the_modules_expert_layout(layout, converted):
    source = converted("qwen3moe").q8
    expected = gpuload.load(source, "cpu", torch.float32, experts=layout)
    for given in source, gpuload.open(source), gpuload.open(source, experts="separate"):
        module = nn.Module()
        for name, tensor in expected.items():
            owner = module
            for segment in name.split(".")[:-1]:
                owner = owner._modules.setdefault(segment, nn.Module())
            owner.register_parameter(name.rpartition(".")[2], nn.Parameter(torch.zeros_like(tensor)))
        gpuload.load_into(module, given)
        assert_same(module.state_dict(), expected)


def test_a_wrapper_around_a_transformers_model(converted):
    model = converted("mixtral")
    inner = transformers.MixtralForCausalLM(model.model.config).eval()
    wrapper = nn.ModuleDict({"model": inner.model, "lm_head": inner.lm_head})
    gpuload.load_into(wrapper, model.f32)
    assert_same(logits(inner), logits(model.model))


def test_packed_and_dense_replace_each_other(converted):
    model = converted("llama3")
    module = gpuload.from_pretrained(model.q8, device="cpu", dtype=torch.float32, dequantize=False)
    assert module.lm_head.weight is module.model.embed_tokens.weight
    gpuload.load_into(module, model.hf)
    assert not any(isinstance(parameter, gpuload.QuantTensor) for parameter in module.parameters())
    assert_same(logits(module), logits(model.model))
    gpuload.load_into(module, model.q8, dequantize=False)
    assert module.lm_head.weight.format == "Q8_0"


@pytest.mark.parametrize("dequantize", [True, False])
@pytest.mark.parametrize("kind", ["auto", "single", "split"])
def test_device_maps(kind, dequantize, converted, device):
    source, options = converted("llama3").q8, {"dtype": torch.float32, "dequantize": dequantize}
    device_map = {"auto": "auto", "single": {"": device}, "split": {"": device, "model.layers.1": "cpu"}}[kind]
    module = gpuload.from_pretrained(source, device_map=device_map, **options)
    torch.testing.assert_close(
        logits(module), logits(gpuload.from_pretrained(source, device="cpu", **options)), atol=1e-4, rtol=1e-4
    )
    assert module.hf_device_map and module.lm_head.weight is module.model.embed_tokens.weight
    if kind == "split":
        assert [layer.mlp.up_proj.weight.device.type for layer in module.model.layers] == [device.type, "cpu"]


def test_accelerate_gets_a_map_without_overlaps(monkeypatch):
    calls, module = [], nn.ModuleDict({"a": network(), "b": network()})
    monkeypatch.setattr(
        "accelerate.dispatch_model", lambda _, devices, **options: calls.append((devices, options["main_device"]))
    )
    placement.dispatch(module, {"": torch.device("cuda", 1), "b.2": torch.device("cpu")})
    assert calls == [({"a": 1, "b.0": 1, "b.1": 1, "b.2": "cpu"}, "cpu")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": {"0": "cpu", "1": "cpu"}}, "no device for 2.weight"),
        ({"device_map": {"": "cpu", "2": "disk"}}, "disk"),
        ({"device_map": "auto", "device": "cpu"}, "not both"),
    ],
)
def test_bad_device_maps(options, message, saved):
    with pytest.raises(ValueError, match=message):
        gpuload.load_into(network(), saved[0], **options)


def test_where_the_configuration_comes_from(converted, tmp_path):
    model = converted("qwen3")
    path, fields = model.write(tmp_path / "m.gguf", model.tensors), model.model.config.to_dict()
    write_json(tmp_path / "config.json", {"model_type": "qwen3"})
    assert gpuload.from_pretrained(path).config.rms_norm_eps == 1e-6
    write_json(tmp_path / "config.json", fields | {"rms_norm_eps": 0.25})
    with pytest.warns(UserWarning, match="contradicts"):
        assert gpuload.from_pretrained(path).config.rms_norm_eps == 0.25
    for config in model.hf, str(model.hf / "config.json"), fields, model.model.config:
        assert gpuload.from_pretrained(path, config=config).config.rms_norm_eps == 1e-6
    with pytest.raises(gpuload.CheckpointError, match=r"unexpected: model\.layers\.1\."):
        gpuload.from_pretrained(path, config=fields | {"num_hidden_layers": 1, "layer_types": None})


def test_a_head_that_is_stored_apart_is_not_tied(converted):
    model = converted("llama")
    for source in model.hf, model.f32:
        module = gpuload.from_pretrained(
            source, config=model.model.config.to_dict() | {"tie_word_embeddings": True}, device="cpu"
        )
        assert_same(logits(module), logits(model.model))


def test_generate_stops_where_it_should(converted, tmp_path):
    model, prompt = converted("qwen3"), torch.tensor([[5, 6, 7]])
    first = model.model.generate(prompt, max_new_tokens=1)[0, -1].item()
    tokens = ["<|im_end|>" if n == first else f"t{n}" for n in range(96)]
    metadata = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3] * 96,
        "tokenizer.ggml.eot_token_id": 1,
    }
    path = model.write(tmp_path / "m.gguf", model.tensors, **metadata)
    module = gpuload.from_pretrained(path, device="cpu")
    assert module.generation_config.eos_token_id == [2, 1, first]
    assert module.generate(prompt, max_new_tokens=9).shape == (1, 4)
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [8, 9]})
    assert gpuload.from_pretrained(path).generation_config.eos_token_id == [8, 9]


@pytest.mark.parametrize("case", ["llama3", "mixtral", "gemma3", "gpt2", "dbrx"])
def test_convert_writes_a_folder_that_transformers_loads(case, converted, tmp_path):
    model = converted(case)
    command = ["convert", str(model.f32), str(tmp_path), *(["--config", str(model.hf)] if case == "dbrx" else [])]
    assert main([*command, "--shard-gb", "0.0002"]) == 0
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 1
    assert_same(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model.model))
    assert main(command) == 1
    assert main([*command, "--overwrite"]) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
    ]
    assert_same(load_file(tmp_path / "model.safetensors"), model.saved)


def test_dtensors_on_four_ranks(tmp_path):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=4",
    ]
    done = subprocess.run([*command, Path(__file__).parents[1] / "ranks.py", tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in tmp_path.glob("passed*")) == [f"passed{rank}" for rank in range(4)]


def test_accelerates_hooks_leave_packed_weights_alone(converted):
    module = gpuload.from_pretrained(converted("llama3").q8, device="cpu", dtype=torch.float32, dequantize=False)
    expected = logits(module)
    dispatch_model(module, {"model": "cpu", "lm_head": "cpu"}, main_device="cpu", force_hooks=True)
    assert_same(logits(module), expected)


SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 64}


def saved_model(folder, auto, model_type, edit=None, **fields):
    torch.manual_seed(0)
    auto.from_config(transformers.AutoConfig.for_model(model_type, **fields)).save_pretrained(folder)
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | (edit or {}))
    return folder


def test_a_configuration_means_what_it_means_to_transformers(tmp_path):
    auto = transformers.AutoModelForCausalLM
    edit = {"layer_types": ["sliding_attention", "full_attention"]}  # which makes it a Ministral
    saved_model(tmp_path, auto, "mistral", edit, **SMALL, num_key_value_heads=2, sliding_window=2)
    for config in None, tmp_path:
        assert_same(
            logits(gpuload.from_pretrained(tmp_path, config=config, device="cpu")),
            logits(auto.from_pretrained(tmp_path)),
        )
    with pytest.raises(gpuload.CheckpointError, match="transformers refuses its configuration"):
        gpuload.from_pretrained(tmp_path, config={"model_type": "llama", "hidden_size": "32"})


def test_names_that_transformers_changes_as_it_loads(tmp_path):
    saved_model(tmp_path, transformers.AutoModelForImageClassification, "vit", **SMALL, image_size=16)
    expected = transformers.AutoModelForImageClassification.from_pretrained(tmp_path).state_dict()
    assert_same(gpuload.from_pretrained(tmp_path).state_dict(), expected)


def test_only_the_head_of_a_t5_is_untied(tmp_path):
    saved_model(
        tmp_path, transformers.AutoModelForSeq2SeqLM, "t5", d_model=8, d_kv=4, d_ff=8, num_layers=1, vocab_size=16
    )
    tensors = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    write_safetensors(tmp_path / "model.safetensors", tensors | {"lm_head.weight": randn(16, 8)})
    module = gpuload.from_pretrained(tmp_path)
    assert module.encoder.embed_tokens.weight is module.shared.weight
    assert_same(module.lm_head.weight, randn(16, 8))


@pytest.mark.parametrize(("scale", "tied"), [(1, True), (1.05, False)])
def test_copies_of_a_tied_weight_may_differ_only_by_their_formats(scale, tied, tmp_path):
    table = randn(8, 32)
    (packed,) = quantized({"a.weight": table}).values()
    for other in table.half(), packed:
        module = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 8, bias=False))
        module[1].weight = module[0].weight
        path = write_gguf(tmp_path / "m.gguf", {"0.weight": table * scale, "1.weight": other})
        with nullcontext() if tied else pytest.raises(gpuload.CheckpointError, match="tie: "):
            gpuload.load_into(module, path)


def test_integers_may_widen_but_not_narrow(tmp_path):
    module, path = nn.Module(), write_safetensors(tmp_path / "m.safetensors", {"n": torch.tensor([300]).short()})
    module.register_buffer("n", torch.zeros(1).long())
    gpuload.load_into(module, path)
    assert module.n.item() == 300
    module.n = torch.zeros(1).char()
    with pytest.raises(gpuload.CheckpointError, match="dtype: n is I16"):
        gpuload.load_into(module, path)


def test_a_prefix_beside_a_larger_head(tmp_path):
    module = nn.ModuleDict({"base": nn.Embedding(2, 2), "head": nn.Linear(2, 2)})
    tensors = {name.removeprefix("base."): t + 1 for name, t in module.state_dict().items()}
    assert gpuload.load_into(module, write_safetensors(tmp_path / "m.safetensors", tensors)) == ([], [])
    assert_same(module["base"].weight, tensors["weight"])


@pytest.mark.parametrize("layout", ["fused", "separate"])
def test_from_pretrained_takes_any_expert_layout(layout, converted):
    model = converted("qwen2moe")
    assert_same(
        logits(gpuload.from_pretrained(gpuload.open(model.f32, experts=layout), device="cpu")), logits(model.model)
    )


def test_convert_checks_the_configuration_before_it_writes(converted, tmp_path, capsys):
    assert (
        main(["convert", str(converted("mistral").f32), str(tmp_path / "out"), "--config", str(converted("qwen2").hf)])
        == 1
    )
    assert "missing: model.layers.0.self_attn.q_proj.bias" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
