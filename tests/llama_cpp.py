"""GGUFs for tests, beside the checkpoints that they come from.

`CASES` are tiny transformers models that are converted here, in eager torch, as llama.cpp would. `FOLDERS` hold models
that went through llama.cpp's own converter, or Ollama's.
"""

import copy
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import gguf
import pytest
import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors.torch import load_file

from files import Blocks, write_gguf

SIZES = {"vocab_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 64, "pad_token_id": 0}
DECODER = SIZES | {"num_key_value_heads": 2, "intermediate_size": 96, "max_position_embeddings": 128}
MOE = DECODER | {"num_experts": 4, "num_experts_per_tok": 2}
GEMMA = DECODER | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 4}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64, "rope_theta": 5e4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 1e4}
LONGROPE = {"rope_type": "longrope", "long_factor": [2.0, 3.0] * 4, "short_factor": [1.0, 1.5] * 4, "rope_theta": 1e4}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 16}
LATENT |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
LATENT |= {"num_key_value_heads": 4, "n_group": 1, "topk_group": 1}
DBRX = {"d_model": 64, "n_heads": 4, "n_layers": 1, "vocab_size": 96, "rope_parameters": {"rope_theta": 1e4}}
DBRX |= {"attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4}}
DBRX |= {"ffn_config": {"ffn_hidden_size": 64, "hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2}}


class Case(NamedTuple):
    architecture: str  # the GGUF's
    model_type: str
    fields: dict


CASES = {
    "llama": Case("llama", "llama", DECODER | {"attention_bias": True, "mlp_bias": True}),
    "llama3": Case("llama", "llama", DECODER | {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "mistral": Case("llama", "mistral", DECODER | {"sliding_window": 4}),
    "mixtral": Case("llama", "mixtral", DECODER | {"num_local_experts": 4}),
    "qwen2": Case("qwen2", "qwen2", DECODER | {"rope_parameters": YARN}),
    "qwen3": Case("qwen3", "qwen3", DECODER | {"head_dim": 32}),
    "qwen2moe": Case(
        "qwen2moe", "qwen2_moe", MOE | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
    ),
    "qwen3moe": Case("qwen3moe", "qwen3_moe", MOE | {"moe_intermediate_size": 32, "norm_topk_prob": True}),
    "olmoe": Case("olmoe", "olmoe", MOE),
    "gemma2": Case("gemma2", "gemma2", GEMMA),
    "gemma3": Case("gemma3", "gemma3_text", GEMMA | {"num_hidden_layers": 6}),
    "phi3": Case("phi3", "phi3", DECODER | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 8}),
    "gpt2": Case("gpt2", "gpt2", SIZES | {"n_positions": 128}),
    "falcon": Case("falcon", "falcon", SIZES | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon7b": Case("falcon", "falcon", SIZES | {"multi_query": True}),
    "gptneox": Case("gptneox", "gpt_neox", SIZES | {"intermediate_size": 96}),
    "deepseek2": Case("deepseek2", "deepseek_v2", DECODER | LATENT),
    "deepseek3": Case("deepseek2", "deepseek_v3", DECODER | LATENT),
    "gpt-oss": Case("gpt-oss", "gpt_oss", DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}),
    "dbrx": Case("dbrx", "dbrx", DBRX),
}
NEEDS_CONFIG = ("falcon", "falcon7b", "gptneox", "dbrx")

DATA = Path(__file__).parent / "data/families"
FAMILY_CASES = json.loads((DATA / "cases.json").read_text())
FOLDERS = {name: DATA / name for name in FAMILY_CASES}


def build(case, folder):
    """Save a seeded model whose weights are all random, and survive adding and subtracting one."""
    fields = {"bos_token_id": 1, "eos_token_id": 2, **copy.deepcopy(CASES[case].fields)}  # transformers edits them
    config = transformers.AutoConfig.for_model(CASES[case].model_type, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for tensor in model.state_dict().values():
        tensor.copy_(torch.randint(-512, 512, tensor.shape, generator=generator) / 2048)
    model.save_pretrained(folder)
    return model.eval()


def kv_heads(config):
    if config.model_type == "falcon":
        return config.num_kv_heads if config.new_decoder_architecture else 1
    return getattr(config, "num_key_value_heads", config.num_attention_heads)


def stack_experts(tensors):
    """Stack each "experts.N.x" into one "experts.x"."""
    stacked = {}
    experts = defaultdict(dict)
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            experts[match[1] + match[3]][int(match[2])] = tensor
        else:
            stacked[name] = tensor
    return stacked | {name: torch.stack([each[n] for n in range(len(each))]) for name, each in experts.items()}


def _changed(architecture, config, name, tensor):
    """What the converter writes for one tensor, still under Hugging Face's names."""
    heads, groups = config.num_attention_heads, kv_heads(config)
    if architecture == "llama" and re.search(r"[qk]_proj", name):
        count = heads if "q_proj" in name else groups
        return {name: tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)}
    if architecture.startswith("gemma") and name.endswith("norm.weight"):
        return {name: tensor + 1}
    if "query_key_value" in name:
        by_head = tensor.unflatten(0, (groups, heads // groups + 2, -1))
        return {name: torch.cat([part.flatten(0, 2) for part in by_head.split([heads // groups, 1, 1], dim=1)])}
    if architecture == "gpt2" and re.search(r"\.c_\w+\.weight", name):
        return {name: tensor.T}
    if "kv_b_proj" in name:
        k, v = tensor.unflatten(0, (heads, -1)).split([config.qk_nope_head_dim, config.v_head_dim], dim=1)
        return {name.replace("kv_b", "k_b"): k.mT, name.replace("kv_b", "v_b"): v}
    if name.endswith("shared_expert_gate.weight"):
        return {name: tensor[0]}
    if architecture == "gpt-oss" and (match := re.fullmatch(r"(.*experts\.)(\w+)_proj(_bias)?", name)):
        rows, suffix = (tensor, "bias") if match[3] else (tensor.mT, "weight")
        halves = {"down": rows} if match[2] == "down" else {"gate": rows[:, ::2], "up": rows[:, 1::2]}
        return {f"{match[1]}{half}_proj.{suffix}": values for half, values in halves.items()}
    if architecture == "dbrx" and "experts" in name:
        experts = tensor.unflatten(0, (4, -1))
        return {f"{name}.weight": experts.mT if name.endswith("w2") else experts}
    renamed = name.replace("e_score_correction_bias", "e_score_correction.bias")
    return {f"{name}.weight" if name.endswith("sinks") else renamed: tensor}


def gguf_tensors(case, config, folder):
    """What the converter writes for a saved checkpoint, under llama.cpp's names."""
    architecture = CASES[case].architecture
    kind = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    tensors = {}
    for name, tensor in stack_experts(load_file(folder / "model.safetensors")).items():
        for key, values in _changed(architecture, config, name, tensor).items():
            tensors[names.get_name(key, try_suffixes=(".weight", ".bias"))] = values
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "llama3":
        scaled, _ = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
        tensors["rope_freqs.weight"] = 1 / rope["rope_theta"] ** (torch.arange(0, 16, 2) / 16) / scaled
    if rope.get("rope_type") == "longrope":
        tensors |= {f"rope_factors_{key}.weight": torch.tensor(rope[f"{key}_factor"]) for key in ("long", "short")}
    return tensors


def gguf_settings(config):
    """What the converter writes for a configuration, without the architecture's prefix."""
    fields = config.to_dict()
    rope = getattr(config, "rope_parameters", None) or {}
    settings = {
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "context_length": config.max_position_embeddings,
        "feed_forward_length": fields.get("intermediate_size", 4 * config.hidden_size),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": kv_heads(config),
        "attention.key_length": fields.get("head_dim"),
        "attention.layer_norm_rms_epsilon": fields.get("rms_norm_eps"),
        "attention.layer_norm_epsilon": fields.get("layer_norm_epsilon"),
        "attention.sliding_window": fields.get("sliding_window"),
        "attn_logit_softcapping": fields.get("attn_logit_softcapping"),
        "final_logit_softcapping": fields.get("final_logit_softcapping"),
        "expert_count": fields.get("num_local_experts", fields.get("num_experts")),
        "expert_used_count": fields.get("num_experts_per_tok"),
        "rope.freq_base": rope.get("rope_theta"),
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
    }
    if "kv_lora_rank" in fields:
        settings |= {f"attention.{key}": fields[key] for key in ("kv_lora_rank", "q_lora_rank")}
        settings["attention.key_length_mla"] = config.qk_nope_head_dim + config.qk_rope_head_dim
        settings["attention.value_length_mla"] = config.v_head_dim
        settings["rope.dimension_count"] = config.qk_rope_head_dim
        settings["expert_count"] = config.n_routed_experts
        settings["expert_weights_norm"] = config.norm_topk_prob
        settings["expert_weights_scale"] = config.routed_scaling_factor
    if rope.get("rope_type") == "yarn":
        settings |= {"rope.scaling.type": "yarn", "rope.scaling.factor": rope["factor"]}
    return {key: value for key, value in settings.items() if value}


def quantized(tensors):
    """Q8_0 wherever the rows allow, as llama-quantize does."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        is_matrix = tensor.dim() > 1 and name.endswith(".weight")
        if is_matrix and tensor.shape[-1] % 32 == 0 and "gate_inp" not in name:
            blocks = gguf.quants.quantize(tensor.contiguous().numpy(), gguf.GGMLQuantizationType.Q8_0)
            result[name] = Blocks("Q8_0", blocks)
    return result


class Converted:
    """One case as a model, a Hugging Face folder, and GGUFs."""

    def __init__(self, case, folder):
        self.case = case
        self.hf = folder / "hf"
        self.model = build(case, self.hf)
        self.saved = load_file(self.hf / "model.safetensors")
        self.tensors = gguf_tensors(case, self.model.config, self.hf)
        self.f32 = self.write(folder / "F32.gguf", self.tensors)
        self.q8 = self.write(folder / "Q8_0.gguf", quantized(self.tensors))

    def write(self, path, tensors, **metadata):
        metadata = {"tokenizer.ggml.eos_token_id": 2, "tokenizer.ggml.padding_token_id": 0} | metadata
        return write_gguf(path, tensors, CASES[self.case].architecture, gguf_settings(self.model.config), metadata)


def original(name):
    """The model of one of `FOLDERS`, as transformers itself loads it."""
    folder = FOLDERS[name] / "hf"
    require_readable(folder)
    auto_class = getattr(transformers, FAMILY_CASES[name]["auto_class"])
    return auto_class.from_pretrained(folder, dtype=torch.float32).float()


def require_model_type(folder):
    config = json.loads((folder / "config.json").read_text())
    if config.get("text_config", config)["model_type"] not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the model")


def is_readable(folder):
    """An old transformers refuses some of the folders, which a newer one wrote."""
    try:
        transformers.AutoConfig.from_pretrained(folder)
    except (ValueError, StrictDataclassError):
        return False
    return True


def require_readable(folder):
    if not is_readable(folder):
        pytest.skip("this transformers cannot read the model's config.json")


@torch.no_grad()
def logits(model):
    ids = torch.arange(3, 27, device=next(model.parameters()).device)[None]
    return model(ids).logits.cpu()


def stored_values(path):
    """A GGUF's tensors in float32, as the gguf package reads them."""
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: torch.tensor(gguf.quants.dequantize(t.data, t.tensor_type)).float() for t in tensors}


def decoded(tensors):
    """The values of what `quantized` made, as the gguf package decodes them."""
    return {name: tensor.values if isinstance(tensor, Blocks) else tensor for name, tensor in tensors.items()}


def rewritten(source, path, tensors=None, settings=None, metadata=None):
    """A copy of a GGUF with these tensors and keys changed. None removes one."""
    fields = gguf.GGUFReader(source).fields
    architecture = fields["general.architecture"].contents()
    keys = {key: field.contents() for key, field in fields.items() if not key.startswith(("GGUF.", "general."))}
    keys |= {f"{architecture}.{key}": value for key, value in (settings or {}).items()} | (metadata or {})
    tensors = stored_values(source) | (tensors or {})
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    return write_gguf(path, tensors, architecture, None, {k: v for k, v in keys.items() if v is not None})
