"""Which class is built."""

import pytest
import torch
import transformers

import gpuload
from files import assert_same, randn, write_safetensors
from llama_cpp import logits
from tiny_models import SMALL, edit_config, everything, saved_model


@pytest.mark.filterwarnings("ignore:.*has no use for")
@pytest.mark.parametrize("model_class", [transformers.CLIPVisionModel, transformers.CLIPTextModel])
def test_one_part_of_a_model(model_class, tmp_path):
    saved_model(tmp_path, "clip", transformers.AutoModel, text_config=SMALL, vision_config=SMALL | {"image_size": 32})
    model = gpuload.from_pretrained(tmp_path, model_class=model_class)
    assert_same(everything(model), everything(model_class.from_pretrained(tmp_path)))


def test_a_class_with_a_configuration_of_its_own(converted):
    class Config(transformers.LlamaConfig):
        mood: str = "calm"

    class Model(transformers.LlamaForCausalLM):
        config_class = Config

    model = gpuload.from_pretrained(converted("llama").hf, model_class=Model, mood="glad", device="cpu")
    assert (type(model.config), model.config.mood) == (Config, "glad")
    assert_same(logits(model), logits(converted("llama").model))


@pytest.mark.parametrize(
    ("auto", "published"),
    [
        (transformers.AutoModelForSequenceClassification, "MyBertForSequenceClassification"),
        (transformers.AutoModelForMaskedLM, "NewForMaskedLM"),
    ],
)
def test_a_class_that_was_published_under_another_name(auto, published, tmp_path):
    edit_config(saved_model(tmp_path, "bert", auto, **SMALL), architectures=[published])
    model, expected = gpuload.from_pretrained(tmp_path, device="cpu"), auto.from_pretrained(tmp_path)
    assert type(model) is type(expected)
    assert_same(everything(model), everything(expected))


@pytest.mark.skipif("exaone" not in transformers.CONFIG_MAPPING, reason="this transformers has no EXAONE 3")
def test_a_model_that_transformers_builds_as_another(tmp_path):
    sizes = {key: value for key, value in SMALL.items() if key != "num_hidden_layers"}
    saved_model(tmp_path, "exaone", **sizes, num_layers=1, num_key_value_heads=2)
    edit_config(tmp_path, architectures=["ExaoneForCausalLM"])
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(logits(gpuload.from_pretrained(tmp_path, device="cpu")), logits(expected))


REMOTE_CODE = """
import torch, transformers

class OwnConfig(transformers.PreTrainedConfig):
    model_type = "own"

class OwnModel(transformers.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.linear = torch.nn.Linear(2, 2, bias=False)
        self.register_buffer("steps", torch.arange(2.0), persistent=False)
        self.post_init()
"""


def test_remote_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tmp_path / "model"
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}}
    write_safetensors(folder / "model.safetensors", {"linear.weight": randn(2, 2)}, config)
    (folder / "own.py").write_text(REMOTE_CODE)
    with pytest.raises(gpuload.CheckpointError, match="trust_remote_code"):
        gpuload.from_pretrained(folder)
    assert not list(tmp_path.glob("modules/**/own.py"))
    model = gpuload.from_pretrained(folder, trust_remote_code=True)
    assert_same(everything(model), {"linear.weight": randn(2, 2), "steps": torch.arange(2.0)})


def test_a_configuration_with_no_model_is_refused(converted):
    class Orphan(transformers.PreTrainedConfig):
        model_type = "orphan"

    with pytest.raises(ValueError, match="no default model for Orphan; pass model_class"):
        gpuload.from_pretrained(converted("llama").hf, config=Orphan())
