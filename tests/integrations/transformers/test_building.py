"""Building a model depends on no other thread or mode, and disturbs none."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from accelerate import init_empty_weights
from torch import nn
from torch._subclasses import FakeTensorMode
from transformers.initialization import no_init_weights

import gpuload
from files import assert_same
from tiny_models import SMALL, everything, saved_model


class Watched(transformers.LlamaForCausalLM):
    """Runs `halfway` in the middle of its building."""

    def post_init(self):
        type(self).halfway()
        super().post_init()


def test_building_does_not_disturb_other_threads(converted, monkeypatch):
    seen = []

    def look():
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(lambda: nn.LayerNorm(2).weight).result())

    monkeypatch.setattr(Watched, "halfway", look, raising=False)
    source = converted("llama").hf
    state = torch.get_rng_state()
    model = gpuload.from_pretrained(source, model_class=Watched, dtype=torch.bfloat16, device="cpu")
    assert (seen[0].device.type, seen[0].dtype) == ("cpu", torch.float32)
    assert model.dtype == model.config.dtype == torch.bfloat16
    assert torch.equal(state, torch.get_rng_state())


def test_a_claim_of_an_endless_buffer_is_refused_before_it_is_allocated(tmp_path):
    with pytest.raises(gpuload.CheckpointError, match=r"inv_freq \d+ values, over the limit"):
        gpuload.from_pretrained(saved_model(tmp_path, "llama", **SMALL), head_dim=2**40)


def test_threads_each_get_their_weights(converted):
    model = converted("llama")
    dtypes = [torch.float32, torch.bfloat16, torch.float16] * 2
    with ThreadPoolExecutor(3) as pool:
        loaded = list(pool.map(lambda dtype: gpuload.from_pretrained(model.hf, dtype=dtype), dtypes))
    for module, dtype in zip(loaded, dtypes, strict=True):
        assert_same(module.state_dict(), {name: tensor.to(dtype) for name, tensor in model.saved.items()})


@pytest.mark.parametrize(
    "mode",
    [
        torch.inference_mode,
        torch.no_grad,
        init_empty_weights,  # which holds for every thread
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        lambda: FakeTensorMode(allow_non_fake_inputs=True),
        lambda: transformers.modeling_utils.local_torch_dtype(torch.bfloat16),
    ],
)
def test_no_mode_of_the_callers_changes_a_model(mode, converted, device):
    source = converted("llama3").q8
    expected = gpuload.from_pretrained(source, device=device, dtype=torch.float32)
    with init_empty_weights():
        empty = type(expected)(expected.config)
    with mode():
        model = gpuload.from_pretrained(source, device=device, dtype=torch.float32)
        gpuload.load_into(empty, source, device=device)
    for module in model, empty:
        assert_same(everything(module), everything(expected))
        assert all(parameter.requires_grad for parameter in module.parameters())
        assert not any(tensor.is_inference() for tensor in everything(module).values())


@pytest.mark.filterwarnings("ignore:.*has no values for")
def test_what_is_not_stored_is_computed_even_where_initialisers_are_turned_off(tmp_path):
    def load():
        torch.manual_seed(0)
        auto = transformers.AutoModelForSequenceClassification
        return gpuload.from_pretrained(tmp_path, model_class=auto, strict=False, device="cpu")

    saved_model(tmp_path, "gemma", **SMALL, num_key_value_heads=2)
    with no_init_weights():  # which holds for every thread
        model = load()
    assert model.model.embed_tokens.embed_scale > 0 and model.score.weight.any()
    assert_same(everything(model), everything(load()))
