"""Against transformers' own `from_pretrained`."""

import copy
import importlib
import json
import multiprocessing
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from accelerate import init_empty_weights
from safetensors.torch import load_file
from torch import nn
from transformers import core_model_loading as steps

import gpuload
from files import assert_same, randn, write_json, write_safetensors
from gpuload.integrations.transformers import building
from llama_cpp import logits

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 64}


def saved(folder, model_type, auto=transformers.AutoModelForCausalLM, **fields):
    torch.manual_seed(0)
    auto.from_config(transformers.AutoConfig.for_model(model_type, **fields)).save_pretrained(folder)
    return folder


def edit(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    write_safetensors(folder / "model.safetensors", change(tensors))
    return folder


def everything(model):
    return model.state_dict() | dict(model.named_buffers())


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


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_while_another_thread_builds(converted, monkeypatch):
    model = converted("llama").model
    arguments = type(model), copy.deepcopy(model.config), torch.float32
    child = multiprocessing.get_context("fork").Process(target=building.build, args=arguments)
    halfway, forked = threading.Event(), threading.Event()
    monkeypatch.setattr(Watched, "halfway", lambda: (halfway.set(), forked.wait()), raising=False)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(building.build, Watched, *arguments[1:])
        assert halfway.wait(60)
        child.start()
        forked.set()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


M2M = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
NEO = SMALL | {"attention_types": [[["global", "local"], 1]], "max_position_embeddings": 8}
WAV2VEC = SMALL | {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [2]}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("model_type", "auto", "fields"),
    [
        ("gemma", "AutoModelForCausalLM", SMALL | {"num_key_value_heads": 2}),  # a buffer in the default dtype
        ("gpt_neo", "AutoModelForCausalLM", NEO),  # dtype=bool
        ("jamba", "AutoModelForCausalLM", SMALL | {"num_key_value_heads": 2}),  # the logarithm of integers
        ("m2m_100", "AutoModelForSeq2SeqLM", M2M | {"vocab_size": 8}),  # asks torch for that dtype
        ("t5", "AutoModelForSeq2SeqLM", {"d_model": 8, "d_ff": 8, "num_layers": 1, "vocab_size": 8}),  # keeps float32
        ("wav2vec2", "AutoModelForCTC", WAV2VEC),  # torch.Tensor(size), and weight norm
    ],
)
def test_each_tensor_has_the_dtype_that_transformers_gives_it(model_type, auto, fields, dtype, tmp_path):
    auto = getattr(transformers, auto)
    saved(tmp_path, model_type, auto, **fields)
    expected = auto.from_pretrained(tmp_path, dtype=dtype)
    assert_same(everything(gpuload.from_pretrained(tmp_path, dtype=dtype)), everything(expected))


def test_wav2vec2_as_it_is_published(tmp_path):
    saved(tmp_path, "wav2vec2", transformers.AutoModelForCTC, **WAV2VEC)
    edit(tmp_path, lambda tensors: {name: t for name, t in tensors.items() if "masked_spec_embed" not in name})
    model = gpuload.from_pretrained(tmp_path, device="cpu")
    sound = randn(1, 40)
    assert_same(model(sound).logits, transformers.AutoModelForCTC.from_pretrained(tmp_path)(sound).logits)
    assert not any(parameter.is_meta for parameter in model.parameters())


def test_transformers_options(converted):
    source = converted("llama").hf
    options = {"attn_implementation": "eager", "rms_norm_eps": 0.5, "torch_dtype": "float64", "low_cpu_mem_usage": True}
    model = gpuload.from_pretrained(source, device="cpu", use_cache=False, max_new_tokens=7, **options)
    assert model.generation_config.max_new_tokens == 7
    assert_same(logits(model), logits(transformers.AutoModelForCausalLM.from_pretrained(source, **options)))
    assert (model.config._attn_implementation, model.generation_config.use_cache) == ("eager", False)
    assert model.name_or_path == model.config.name_or_path == str(source)
    config = model.config.to_dict() | {"dtype": "float16"}
    assert gpuload.from_pretrained(source, config=config, dtype="auto").dtype == torch.float16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"atn_implementation": "eager"}, "did you mean 'attn_implementation'"),
        ({"quantization_config": {"bits": 4}}, "does not quantize"),
        ({"dtype": "int8"}, "dtype must be"),
        ({"dtype": "float16", "torch_dtype": torch.float32}, "disagree"),
        ({"max_memory": {"cpu": "1GiB"}}, "needs device_map"),
        ({"max_memory": {"cpu": "10KB"}, "device_map": "auto"}, "needs the disk"),
        ({"max_memory": {99: "1GiB"}, "device_map": "auto"}, "names 99"),
        ({"model_class": "LlamaModel"}, "model_class must be"),
        ({"model_class": transformers.AutoModelForCTC}, "has no model for LlamaConfig"),
    ],
)
def test_bad_options(options, message, converted):
    with pytest.raises((TypeError, ValueError), match=message):
        gpuload.from_pretrained(converted("llama").hf, **options)


@pytest.mark.cuda
def test_max_memory_spills_to_the_cpu_without_a_word_about_meta(converted, caplog):
    model = converted("llama")
    nbytes = sum(tensor.nbytes for tensor in model.saved.values())
    module = gpuload.from_pretrained(model.hf, device_map="auto", max_memory={0: nbytes * 9 // 10, "cpu": "1GiB"})
    assert {parameter.device.type for parameter in module.parameters()} == {"cuda", "cpu"}
    torch.testing.assert_close(logits(module), logits(model.model), atol=1e-4, rtol=1e-4)
    assert "meta" not in caplog.text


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


@pytest.mark.filterwarnings("ignore:.*has no use for")
@pytest.mark.parametrize("model_class", [transformers.CLIPVisionModel, transformers.CLIPTextModel])
def test_one_part_of_a_model(model_class, tmp_path):
    saved(tmp_path, "clip", transformers.AutoModel, text_config=SMALL, vision_config=SMALL | {"image_size": 32})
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


def test_a_head_of_another_size(tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    saved(tmp_path, "bert", auto, **SMALL)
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
    edit(saved(tmp_path, "llama", **SMALL), lambda tensors: {name: t for name, t in tensors.items() if name != lost})
    with pytest.raises(gpuload.CheckpointError, match=f"configuration\n  missing: {lost}"):
        gpuload.from_pretrained(tmp_path)


def test_a_prediction_layer_is_left_out(tmp_path):
    saved(tmp_path, "llama", **SMALL)
    expected = load_file(tmp_path / "model.safetensors")
    spare = {name.replace("layers.1", "layers.2"): t.clone() for name, t in expected.items() if "layers.1" in name}
    spare |= {"model.layers.2.eh_proj.weight": randn(32, 64), "mtp.layers.0.norm.weight": randn(32)}
    expected = {name: tensor.clone() for name, tensor in expected.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(gpuload.from_pretrained(edit(tmp_path, lambda tensors: tensors | spare)).state_dict(), expected)
    for count, name in (1, "layers.1.mlp"), (3, "layers.2.eh_proj"):
        with pytest.raises(gpuload.CheckpointError, match=f"unexpected: model.{name}"):
            gpuload.from_pretrained(tmp_path, num_hidden_layers=count)


def test_an_adapter_is_not_passed_over(tmp_path):
    for folder in tmp_path / "alone", saved(tmp_path / "both", "llama", **SMALL):
        write_safetensors(folder / "adapter_model.safetensors", {"q_proj.lora_A.weight": randn(2, 32)})
        write_json(folder / "adapter_config.json", {"peft_type": "LORA"})
    with pytest.raises(gpuload.CheckpointError, match="load its base model"):
        gpuload.from_pretrained(tmp_path / "alone")
    with pytest.warns(UserWarning, match="adapter beside it is not applied"):
        gpuload.from_pretrained(tmp_path / "both")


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


class Doubling(steps.ConversionOps):
    def convert(self, input_dict, target_patterns, **_):
        return {target_patterns[0]: next(iter(input_dict.values()))[0] * 2}


QKV = [f"self_attn.{letter}_proj" for letter in "qkv"]
RULES = {
    "transpose": ("o_proj.weight", "o_proj.weight", [steps.Transpose()], {}),
    "interleave": ("o_proj.weight", "o_proj.weight", [steps.Interleave(dim=1)], {}),
    "split": (
        "self_attn.qkv",
        QKV,
        [steps.Chunk(), steps.PermuteForRope(permute_layer_names=["q_proj"])],
        {"self_attn.qkv": (96, 32)},
    ),
    "join": (["mlp.b", "mlp.a"], "mlp.up_proj", [steps.Concatenate(1)], {"mlp.a": (32, 8), "mlp.b": (32, 24)}),
}


def with_rule(monkeypatch, sources, targets, operations):
    def rules(*_, **__):
        return [steps.WeightConverter(copy.copy(sources), copy.copy(targets), operations)]

    for module in "conversion_mapping", "modeling_utils":
        monkeypatch.setattr(importlib.import_module(f"transformers.{module}"), "get_model_conversion_mapping", rules)


@pytest.mark.parametrize("rule", RULES)
def test_conversions_give_what_transformers_makes(rule, tmp_path, monkeypatch, device):
    sources, targets, operations, shapes = RULES[rule]

    def change(tensors):
        for part in (targets if isinstance(targets, list) else [targets]) if shapes else ():
            del tensors[f"model.layers.0.{part}.weight"]
        return tensors | {f"model.layers.0.{part}.weight": randn(*shape) for part, shape in shapes.items()}

    edit(saved(tmp_path, "llama", **SMALL), change)
    with_rule(monkeypatch, sources, targets, operations)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    model = gpuload.from_pretrained(tmp_path, device=device)
    assert_same(model.state_dict(), expected)
    gpuload.load_into(model, expected)  # which is converted already
    assert_same(model.state_dict(), expected)


def test_a_conversion_that_needs_values_is_refused(converted, monkeypatch):
    source = converted("llama").hf
    with_rule(monkeypatch, "o_proj.weight", "o_proj.weight", [Doubling()])
    with pytest.raises(gpuload.CheckpointError, match=r"applies Doubling to model\.layers\.0\.self_attn\.o_proj"):
        gpuload.from_pretrained(source, strict=False)


def test_experts_that_have_no_gate(tmp_path):
    fields = {"hybrid_override_pattern": "*E", "n_routed_experts": 12, "moe_intermediate_size": 8, "head_dim": 16}
    saved(tmp_path, "nemotron_h", **SMALL, **fields, num_key_value_heads=2, moe_shared_expert_intermediate_size=8)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert_same(gpuload.from_pretrained(tmp_path).state_dict(), expected)


@pytest.mark.parametrize("width", [12, 16, 32])  # with 16 gate and up are square, and with 32 down is
def test_experts_that_are_stored_transposed(width, tmp_path):
    text = SMALL | {"num_key_value_heads": 2, "num_experts": 3, "moe_intermediate_size": width}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    module = transformers.Qwen3VLMoeForConditionalGeneration(config)
    expected = copy.deepcopy(module.state_dict())
    for change in lambda tensor: tensor.mT, lambda tensor: tensor:
        stored = {name: change(tensor) if ".experts." in name else tensor for name, tensor in expected.items()}
        gpuload.load_into(module, write_safetensors(tmp_path / "m.safetensors", stored))
        assert_same(module.state_dict(), expected)


def test_the_folder_of_every_family(shared):
    cases = json.loads((shared / "data/families/cases.json").read_text())
    for name, case in cases.items():
        if case["tier"] == 1 or name in ("kimi_linear", "glm5_next", "minimax_m3", "qwen4exp", "qwen3vlmoe"):
            folder = shared / "data/families" / name / "hf"
            model = gpuload.from_pretrained(folder, device="cpu", dtype=torch.bfloat16)
            assert_same(everything(model), everything(type(model).from_pretrained(folder, dtype=torch.bfloat16)))
