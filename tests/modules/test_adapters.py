"""A PEFT adapter as the source."""

import copy

import peft
import pytest

import gpuload
from files import assert_same, randn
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
