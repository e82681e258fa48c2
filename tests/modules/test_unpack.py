import weakref

import peft
import pytest
import torch
import transformers
from torch import nn

import gpuload
from files import Blocks, assert_same
from gpuload import QuantTensor
from llama_cpp import logits


def packed_weight(seed=0):
    stored = Blocks.random("Q4_0", 4, 32, seed=seed)
    return QuantTensor.from_blocks(torch.from_numpy(stored.data), "Q4_0", (4, 32)), stored.values


@pytest.fixture
def model(converted):
    return gpuload.from_pretrained(converted("llama3").q8, device="cpu", dtype=torch.bfloat16, dequantize=False)


def test_unpacking_gives_the_model_that_was_loaded_dense(converted, device):
    source = converted("llama3").q8
    model = gpuload.from_pretrained(source, device=device, dequantize=False)
    with torch.inference_mode():
        assert gpuload.unpack(model) is model
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    assert_same(model.state_dict(), gpuload.from_pretrained(source, device=device).state_dict())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.device == device and model.lm_head.weight.requires_grad
    model.resize_token_embeddings(model.config.vocab_size + 3, mean_resizing=False)
    assert len(model.lm_head.weight) == model.config.vocab_size


def test_dtype_is_for_the_packed_weights_and_buffers():
    packed, values = packed_weight()
    module = nn.LayerNorm(2)
    module.register_buffer("table", packed, persistent=False)
    gpuload.unpack(module, torch.float16)
    assert type(module.table) is torch.Tensor
    assert_same(module.table, values.half())
    assert module.weight.dtype == torch.float32 and "table" not in module.state_dict()


def test_each_weight_is_freed_before_the_next_is_decoded(monkeypatch):
    module = nn.ParameterList(nn.Parameter(packed_weight(seed)[0], requires_grad=False) for seed in range(3))
    blocks = [weakref.ref(parameter.parts["blocks"]) for parameter in module]
    alive = []
    dequantize = QuantTensor.dequantize

    def spy(weight, dtype):
        alive.append(sum(reference() is not None for reference in blocks))
        return dequantize(weight, dtype)

    monkeypatch.setattr(QuantTensor, "dequantize", spy)
    gpuload.unpack(module)
    assert alive == [3, 2, 1]


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_saving_and_resizing_name_unpack(model, tmp_path):
    with pytest.raises(RuntimeError, match=r"gpuload\.unpack"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))
    with pytest.raises(RuntimeError, match=r"gpuload\.unpack"):
        model.resize_token_embeddings(model.config.vocab_size + 3, mean_resizing=False)


def test_lora_trains_merges_saves_and_reloads(model, tmp_path):
    torch.manual_seed(0)
    blocks = model.lm_head.weight.parts["blocks"]
    model = peft.prepare_model_for_kbit_training(model).to(torch.float32)
    assert model.lm_head.weight.dtype == torch.float32 and model.lm_head.weight.parts["blocks"] is blocks
    untrained = logits(model)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "down_proj"])).train()

    ids = torch.arange(3, 27)[None]
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    losses = []
    for _ in range(5):
        with torch.autocast("cpu"):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0]

    trained = logits(model.eval())
    assert (trained - untrained).abs().max() > 0.01
    with pytest.raises(RuntimeError, match=r"gpuload\.unpack"):
        model.merge_and_unload()
    gpuload.unpack(model).merge_and_unload().save_pretrained(tmp_path)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(logits(reloaded), trained, rtol=1e-4, atol=1e-4)
