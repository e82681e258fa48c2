"""What `from_pretrained` makes of the place that a model comes from."""

import peft
import pytest

import gpuload
from files import assert_same, randn, write_json, write_safetensors
from llama_cpp import logits
from tiny_models import SMALL, saved_model


def test_an_adapter_is_not_passed_over(tmp_path):
    for folder in tmp_path / "alone", saved_model(tmp_path / "both", "llama", **SMALL):
        write_safetensors(folder / "adapter_model.safetensors", {"q_proj.lora_A.weight": randn(2, 32)})
        write_json(folder / "adapter_config.json", {"peft_type": "LORA"})
    with pytest.raises(gpuload.CheckpointError, match="load its base model"):
        gpuload.from_pretrained(tmp_path / "alone")
    with pytest.warns(UserWarning, match="adapter beside it is not applied"):
        gpuload.from_pretrained(tmp_path / "both")


def test_a_saved_adapter_finds_its_base(converted, tmp_path):
    base = gpuload.from_pretrained(converted("llama").hf, device="cpu")
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path)
    assert_same(logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)), logits(adapted))
