"""A PEFT adapter as the source."""

import copy
import json

import peft
import pytest
import torch

import gpuload
from files import assert_same, randn, write_json, write_safetensors
from llama_cpp import logits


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


@pytest.mark.filterwarnings("ignore:PiSSA changes the base")
def test_an_adapter_that_changed_its_base_needs_the_same_base(converted, tmp_path):
    def adapted(initialisation):
        config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=initialisation)
        return peft.get_peft_model(copy.deepcopy(converted("llama").model), config).eval()

    for saved_with, held_with in ("pissa", True), (True, "pissa"):
        adapted(saved_with).save_pretrained(tmp_path)
        with pytest.raises(gpuload.CheckpointError, match=f"init_lora_weights is {saved_with} .* and {held_with}"):
            gpuload.load_into(adapted(held_with), tmp_path)
    for saved_with, held_with in ("pissa", "pissa"), (False, "gaussian"):
        trained = adapted(saved_with)
        trained.save_pretrained(tmp_path)
        module = adapted(held_with)
        gpuload.load_into(module, tmp_path)
        assert_same(logits(module), logits(trained))


def trained_and_saved(base, config, folder, **options):
    trained = peft.get_peft_model(copy.deepcopy(base), config)
    for number, parameter in enumerate(p for p in trained.parameters() if p.requires_grad):
        parameter.data = parameter.data + randn(*parameter.shape, seed=number) / 9
    trained.save_pretrained(folder, **options)


def assert_loads_as_in_peft(base, folder):
    module = peft.get_peft_model(copy.deepcopy(base), peft.PeftConfig.from_pretrained(folder)).eval()
    assert gpuload.load_into(module, folder) == ([], [])
    expected = logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), folder).eval())
    assert_same(logits(module), expected)
    assert not torch.equal(expected, logits(base))


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(modules_to_save=["embed_tokens", "lm_head"]),
        peft.IA3Config(),
        peft.VeraConfig(r=2),
        peft.OFTConfig(target_modules=["q_proj"], oft_block_size=4),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_other_methods_and_saved_embeddings(config, converted, tmp_path):
    trained_and_saved(converted("llama").model, config, tmp_path, save_embedding_layers=True)
    assert_loads_as_in_peft(converted("llama").model, tmp_path)


def test_an_adapter_for_each_expert_fills_fused_experts(converted, tmp_path):
    base = converted("mixtral").model
    peft.LoraConfig(r=2, target_modules=["w1", "w2", "w3"]).save_pretrained(tmp_path)
    stored = {}
    for name, weight in converted("mixtral").saved.items():
        if ".experts." in name:
            layer = "base_model.model." + name.removesuffix(".weight")
            stored[f"{layer}.lora_A.weight"] = randn(2, weight.shape[1], seed=len(stored))
            stored[f"{layer}.lora_B.weight"] = randn(weight.shape[0], 2, seed=len(stored))
    write_safetensors(tmp_path / "adapter_model.safetensors", stored)
    assert_loads_as_in_peft(base, tmp_path)


@pytest.mark.parametrize("change", [{"use_cayley_neumann": False}, {"coft": True}, {"from_a_newer_peft": 3}])
def test_any_setting_that_differs_is_refused(change, converted, tmp_path):
    config = peft.OFTConfig(target_modules=["q_proj"], oft_block_size=4)
    module = peft.get_peft_model(copy.deepcopy(converted("llama").model), config)
    module.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "adapter_config.json").read_text())
    write_json(tmp_path / "adapter_config.json", saved | {"module_dropout": 0.5, "unset_in_a_newer_peft": None})
    gpuload.load_into(module, tmp_path)
    write_json(tmp_path / "adapter_config.json", saved | change)
    with pytest.raises(gpuload.CheckpointError, match=f"adapter: {next(iter(change))} is"):
        gpuload.load_into(module, tmp_path, strict=False)
