"""State dicts, adapters, prefixes, and what a checkpoint may hold besides."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn

import gpuload
from files import assert_same, randn, write_safetensors
from llama_cpp import logits


def network():
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.BatchNorm1d(3))


def test_a_state_dict_is_copied(device):
    tensors = {name: tensor.to(device) + 1 for name, tensor in network().state_dict().items()}
    tensors["0.weight"] = nn.Parameter(tensors["0.weight"].T)
    expected = copy.deepcopy(tensors)
    with torch.device("meta"):
        empty = network()
    modules = network(), network().to(device), empty
    for module in modules:
        assert gpuload.load_into(module, tensors) == ([], [])
    for tensor in tensors.values():
        tensor.detach().zero_()
    for module in modules:
        assert_same(module.state_dict(), expected)


def test_a_state_dict_may_be_the_modules_own(device):
    module = network().to(device)
    own = module.state_dict()
    swapped = own | {"0.weight": own["1.weight"], "1.weight": own["0.weight"].T}
    expected = copy.deepcopy(swapped)
    gpuload.load_into(module, swapped)
    assert_same(module.state_dict(), expected)


@pytest.mark.parametrize("form", ["saved", "own", "packed"])
def test_a_state_dict_is_fused_and_renamed_as_a_file_is(form, converted, device):
    model = converted("mixtral")
    expected = gpuload.from_pretrained(model.q8 if form == "packed" else model.hf, device="cpu", dtype=torch.float32)
    tensors = {"saved": model.saved, "own": expected.state_dict()}.get(form)
    module = transformers.MixtralForCausalLM(model.model.config).to(device)
    gpuload.load_into(module, tensors or gpuload.load(model.q8, device, dequantize=False))
    assert_same(module.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("tensors", "options", "error"),
    [
        ({"state_dict": {}}, {}, "'state_dict' is of type dict"),
        ({"0.bias": torch.empty(3, device="meta")}, {}, "on meta"),
        ({}, {"variant": "fp16"}, "applies to files"),
    ],
)
def test_bad_state_dicts(tensors, options, error):
    with pytest.raises((TypeError, ValueError), match=error):
        gpuload.load_into(network(), tensors, strict=False, **options)


def test_the_options_of_open_and_progress(tmp_path):
    tensors = {name: tensor + 1 for name, tensor in network().state_dict().items()}
    write_safetensors(tmp_path / "model.safetensors", network().state_dict())
    write_safetensors(tmp_path / "model.fp16.safetensors", tensors)
    calls = []
    gpuload.load_into(module := network(), tmp_path, variant="fp16", progress=lambda *call: calls.append(call))
    assert_same(module.state_dict(), tensors)
    assert calls[-1] == (sum(tensor.nbytes for tensor in tensors.values()),) * 2


@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"target_modules": ["embed_tokens"]}]
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_a_peft_adapter(options, converted, tmp_path):
    def adapted(name="default", **changes):
        config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | options | changes)
        return peft.get_peft_model(copy.deepcopy(converted("llama").model), config, name).eval()

    trained = adapted()
    for number, parameter in enumerate(p for p in trained.parameters() if p.requires_grad):
        parameter.data = randn(*parameter.shape, seed=number)
    trained.save_pretrained(tmp_path)
    for source in tmp_path, peft.get_peft_model_state_dict(trained), trained.state_dict():
        module = adapted("mine" if source is tmp_path else "default")
        assert gpuload.load_into(module, source) == ([], [])
        assert_same(logits(module), logits(trained))

    with pytest.raises(gpuload.CheckpointError, match=r"lora_alpha is 8 .* and 3 in the module"):
        gpuload.load_into(adapted(lora_alpha=3), tmp_path, strict=False)
    with pytest.raises(gpuload.CheckpointError, match=r"missing: .*v_proj\.lora_A"):
        gpuload.load_into(adapted(target_modules=["q_proj", "embed_tokens", "v_proj"]), tmp_path)
    module.merge_adapter()
    with pytest.raises(gpuload.CheckpointError, match="unmerge_adapter"):
        gpuload.load_into(module, tmp_path)


def test_a_diffusion_models_prefix(tmp_path):
    tensors = network().state_dict()
    prefixed = {f"model.diffusion_model.{name}": tensor for name, tensor in tensors.items()}
    wrapped = nn.ModuleDict({"model": nn.ModuleDict({"diffusion_model": network()})})
    gpuload.load_into(wrapped, write_safetensors(tmp_path / "plain.safetensors", tensors))
    assert_same(wrapped.state_dict(), prefixed)

    path = write_safetensors(tmp_path / "all.safetensors", prefixed | {"first_stage_model.conv.weight": randn(2)})
    with pytest.raises(gpuload.CheckpointError, match="strict=False"):
        gpuload.load_into(network(), path)
    module = network()
    assert gpuload.load_into(module, path, strict=False) == ([], ["first_stage_model.conv.weight"])
    assert_same(module.state_dict(), tensors)


@pytest.mark.parametrize("change", [{"0.scale": randn(3)}, {"0.act.scales": randn(3)}, {"0.bias": None}])
def test_strict_false_is_not_advised_where_it_would_change_the_model(change):
    tensors = {name: tensor for name, tensor in (network().state_dict() | change).items() if tensor is not None}
    with pytest.raises(gpuload.CheckpointError, match=next(iter(change))) as caught:
        gpuload.load_into(network(), tensors)
    assert "strict" not in str(caught.value)


def test_a_spare_bias_is_harmless_only_if_it_is_zero(tmp_path):
    module = nn.Linear(3, 3, bias=False)
    tensors = {"weight": randn(3, 3), "bias": torch.zeros(3).half()}
    assert gpuload.load_into(module, write_safetensors(tmp_path / "a.safetensors", tensors)) == ([], [])
    tensors["bias"][2] = 1e-7
    with pytest.raises(gpuload.CheckpointError, match="configuration\n  unexpected: bias"):
        gpuload.load_into(module, write_safetensors(tmp_path / "b.safetensors", tensors))


def test_a_scale_is_never_dropped(converted):
    model = converted("mixtral")
    for part in "q_proj", "w1":
        names = [name for name in model.saved if part in name or (part == "w1" and "w3" in name)]
        tensors = model.saved | {name: model.saved[name].to(torch.float8_e4m3fn) for name in names}
        tensors |= {f"{name}_scale": torch.tensor(0.1) for name in names}
        with pytest.raises(gpuload.CheckpointError, match=rf"{part}\.weight_scale is beside"):
            gpuload.load_into(copy.deepcopy(model.model), tensors, strict=False)


def test_experts_with_biases_of_zeros(converted):
    model = converted("mixtral")
    weights = {name: tensor for name, tensor in model.saved.items() if ".experts." in name}
    zeros = {name.replace("weight", "bias"): torch.zeros(len(tensor)) for name, tensor in weights.items()}
    assert gpuload.load_into(copy.deepcopy(model.model), model.saved | zeros) == ([], [])


@pytest.mark.parametrize("order", [1, -1])
def test_the_modules_own_name_wins(order):
    module = nn.ModuleDict({"lm_head": nn.Linear(2, 2, bias=False)})
    tensors = [("lm_head.weight", randn(2, 2)), ("embed_out.weight", torch.ones(2, 2))]
    assert gpuload.load_into(module, dict(tensors[::order]), strict=False) == ([], ["embed_out.weight"])
    assert_same(module["lm_head"].weight, randn(2, 2))
