"""What a checkpoint may lack, and what it may not."""

import pytest
import torch
import transformers

import gpuload
from files import assert_same, randn
from tiny_models import SMALL, WAV2VEC, edit_weights, everything, saved_model


def test_wav2vec2_as_it_is_published(tmp_path):
    saved_model(tmp_path, "wav2vec2", transformers.AutoModelForCTC, **WAV2VEC)
    edit_weights(tmp_path, lambda tensors: {name: t for name, t in tensors.items() if "masked_spec_embed" not in name})
    model = gpuload.from_pretrained(tmp_path, device="cpu")
    sound = randn(1, 40)
    assert_same(model(sound).logits, transformers.AutoModelForCTC.from_pretrained(tmp_path)(sound).logits)
    assert not any(parameter.is_meta for parameter in model.parameters())


def test_a_new_head(converted, device):
    source = converted("llama").hf
    auto = transformers.AutoModelForSequenceClassification
    with pytest.raises(gpuload.CheckpointError, match=r"strict=False if these are a new head.*\n  missing: score"):
        gpuload.from_pretrained(source, model_class=auto, num_labels=3)
    torch.manual_seed(1)
    with pytest.warns(UserWarning, match="no use for lm_head"), pytest.warns(UserWarning, match="no values for score"):
        model = gpuload.from_pretrained(source, model_class=auto, num_labels=3, strict=False, device=device)
    torch.manual_seed(1)
    assert_same(everything(model), everything(auto.from_pretrained(source, num_labels=3)))
    assert {tensor.device for tensor in everything(model).values()} == {device}


def test_a_head_of_another_size(tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    saved_model(tmp_path, "bert", auto, **SMALL)
    with pytest.raises(gpuload.CheckpointError, match="shape: classifier"):
        gpuload.from_pretrained(tmp_path, num_labels=5, strict=False)
    torch.manual_seed(1)
    with pytest.warns(UserWarning, match="no values for classifier"):
        model = gpuload.from_pretrained(tmp_path, num_labels=5, ignore_mismatched_sizes=True)
    torch.manual_seed(1)
    expected = auto.from_pretrained(tmp_path, num_labels=5, ignore_mismatched_sizes=True)
    assert_same(everything(model), everything(expected))


@pytest.mark.parametrize("lost", ["lm_head.weight", "model.norm.weight", "model.layers.1.mlp.up_proj.weight"])
def test_a_lost_weight_is_not_called_a_new_head(lost, tmp_path):
    edit_weights(
        saved_model(tmp_path, "llama", **SMALL),
        lambda tensors: {name: t for name, t in tensors.items() if name != lost},
    )
    with pytest.raises(gpuload.CheckpointError, match=f"configuration\n  missing: {lost}"):
        gpuload.from_pretrained(tmp_path)


@pytest.mark.hub
def test_the_published_wav2vec2():
    repo = "facebook/wav2vec2-base-960h"
    sound = randn(1, 4000)
    model = gpuload.from_pretrained(repo, device="cpu")
    assert_same(model(sound).logits, transformers.AutoModelForCTC.from_pretrained(repo)(sound).logits)
    assert model.name_or_path == repo
