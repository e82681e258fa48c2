"""For vllm_load.py and the plug-in's tests: checkpoints of random bytes, and ranks of a stock vLLM model on a CPU.

Importing vLLM takes 15 CPU seconds, so import this once, and run each case by `forked`.
"""
# ruff: noqa: E402

import contextlib
import functools
import json
import os
import pickle
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path
from unittest import mock

ON_A_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",  # a forked child cannot use its parent's threads
}
os.environ.update(ON_A_CPU)

import numpy as np
import torch
import vllm._custom_ops
import vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_wna16
import vllm.model_executor.models.deepseek_v2
import vllm.model_executor.models.qwen3_moe
from vllm.config import LoadConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel, parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models import registry
from vllm.utils.network_utils import get_open_port
from vllm.utils.torch_utils import set_default_torch_dtype

import gpuload.integrations.vllm.experts
import gpuload.modules.through.load  # noqa: F401
import hollow_models
from gpuload.transfer.run.load import Load

registry._run_in_subprocess = lambda function: function()  # which would import vLLM again for each architecture


def forked(*functions):
    """The results of the functions, each called at the same time in a child of its own."""
    sys.stdout.flush()
    children = []
    for function in functions:
        result = tempfile.TemporaryFile()  # noqa: SIM115
        if pid := os.fork():
            children.append((pid, result))
            continue
        try:
            outcome = (function(), None)
        except BaseException:
            outcome = (None, traceback.format_exc())
        try:
            pickle.dump(outcome, result)
            result.flush()
        finally:
            os._exit(0)

    outcomes = []
    for pid, result in children:
        _, status = os.waitpid(pid, 0)
        with result:
            result.seek(0)
            outcomes.append((None, f"wait status {status}") if status else pickle.load(result))
    errors = [error for _, error in outcomes if error]
    if errors:
        raise RuntimeError("\n".join(errors))
    return [value for value, _ in outcomes]


# Checkpoints


def _compressed(format, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs, "format": format}
    ignore = ["lm_head", "re:.*mlp.gate$"]
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"g": group}, "ignore": ignore}


_FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
QUANTIZATIONS = {
    "bf16": None,
    "fp8_block": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "fp8_static": {"quant_method": "fp8", "activation_scheme": "static"},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False},
    "ct_int4": _compressed("pack-quantized", _INT4),
    "ct_fp8_static": _compressed("float-quantized", _FP8, _FP8),
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head", "*mlp.gate"]},
}


def synthetic(folder, family, scheme="bf16", *, layers=3, experts=8, hidden=256, inner=256, block=128, files=1):
    """Write a checkpoint of the family "dense" (Qwen3), "qwen" (Qwen3-MoE) or "deepseek" (V3)."""
    heads, head, vocabulary = 8, 32, 256
    latent, rope = (128, 32) if block == 128 else (32, 16)
    config = {"hidden_size": hidden, "intermediate_size": inner, "moe_intermediate_size": inner, "hidden_act": "silu"}
    config |= {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": heads}
    config |= {"vocab_size": vocabulary, "max_position_embeddings": 256, "num_experts_per_tok": 2}
    config |= {"dtype": "float16" if scheme in ("awq", "gptq") else "bfloat16", "tie_word_embeddings": False}
    if QUANTIZATIONS[scheme]:
        blocks = {"weight_block_size": [block, block]} if scheme == "fp8_block" else {}
        config["quantization_config"] = QUANTIZATIONS[scheme] | blocks

    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if family == "deepseek":
        config |= {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "n_routed_experts": experts}
        config |= {"q_lora_rank": latent, "kv_lora_rank": latent, "qk_nope_head_dim": rope, "qk_rope_head_dim": rope}
        config |= {"v_head_dim": rope, "first_k_dense_replace": min(3, layers // 3), "n_shared_experts": 1}
        config |= {"n_group": 2, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
        norms |= {"self_attn.q_a_layernorm": latent, "self_attn.kv_a_layernorm": latent}
        attention = {"q_a_proj": (latent, hidden), "kv_a_proj_with_mqa": (latent + rope, hidden)}
        attention |= dict.fromkeys(["q_b_proj", "kv_b_proj"], (2 * heads * rope, latent))
        attention["o_proj"] = (hidden, heads * rope)
    else:
        config |= {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": head}
        norms |= {"self_attn.q_norm": head, "self_attn.k_norm": head}
        attention = dict.fromkeys(["q_proj", "k_proj", "v_proj"], (heads * head, hidden))
        attention["o_proj"] = (hidden, heads * head)
    if family == "qwen":
        config |= {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_experts": experts}

    tensors = {"model.embed_tokens.weight": ("BF16", vocabulary, hidden)}
    for layer in range(layers):
        at = f"model.layers.{layer}"
        tensors |= {f"{at}.{name}.weight": ("BF16", size) for name, size in norms.items()}
        linears = {f"self_attn.{name}": shape for name, shape in attention.items()}
        mlps = ["mlp"]
        if family != "dense" and layer >= config.get("first_k_dense_replace", 0):
            mlps = [f"mlp.experts.{expert}" for expert in range(experts)]
            tensors[f"{at}.mlp.gate.weight"] = ("BF16", experts, hidden)
            if family == "deepseek":
                mlps.append("mlp.shared_experts")
                tensors[f"{at}.mlp.gate.e_score_correction_bias"] = ("F32", experts)
        for mlp in mlps:
            linears |= {f"{mlp}.gate_proj": (inner, hidden), f"{mlp}.up_proj": (inner, hidden)}
            linears[f"{mlp}.down_proj"] = (hidden, inner)
        for name, shape in linears.items():
            parts = hollow_models.stored_parts(scheme, *shape, group=32, block=block)
            tensors |= {f"{at}.{name}.{part}": stored for part, stored in parts.items()}
    tensors |= {"model.norm.weight": ("BF16", hidden), "lm_head.weight": ("BF16", vocabulary, hidden)}

    folder = Path(folder)
    hollow_models.write_shards(folder, tensors, files, functools.partial(_write_random, np.random.default_rng(0)))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _write_random(random, path, tensors):
    header = hollow_models.write_file(path, tensors)
    size = max(entry["data_offsets"][1] for entry in header.values())
    data = random.integers(1, 0x3F, size, np.uint8)  # finite in every dtype
    for name, entry in header.items():
        if name.endswith("input_scale"):  # vLLM wants those of the gate and up projections to be equal
            data[slice(*entry["data_offsets"])] = 0x3E
    with path.open("r+b") as file:
        file.seek(-size, os.SEEK_END)
        file.write(data)


# Ranks


def _or_else(choose, instead):
    def choice(*args, **kwargs):
        try:
            return choose(*args, **kwargs)
        except (ValueError, NotImplementedError, KeyError, AttributeError, RuntimeError):
            return instead()

    return choice


def _to_fp8(values, scale=None, **_):
    scale = values.abs().max().float().reshape(1) / 448 if scale is None else scale
    return (values.float() / scale).to(torch.float8_e4m3fn), scale


def _do_without_kernels():
    """A CPU has no kernels for most quantized layers. Loading needs none, so their choice is stubbed."""
    vllm._custom_ops.scaled_fp8_quant = _to_fp8
    # Experts without a gate ask for a GPU.
    moe_config.current_platform = mock.Mock(wraps=moe_config.current_platform, is_xpu=lambda: True)
    for name, module in list(sys.modules.items()):
        if not name.startswith("vllm.model_executor.layers.quantization") and "unquantized_fused_moe" not in name:
            continue
        for key, value in list(vars(module).items()):
            if key.startswith("init_") and key.endswith("_kernel"):
                setattr(module, key, _or_else(value, mock.MagicMock))
            elif key.startswith("select_") and key.endswith("_backend"):
                defined = vars(sys.modules[value.__module__])
                backends = next((defined[name] for name in defined if name.lower().endswith("moebackend")), None)
                backend = getattr(backends, "MARLIN" if "wna16" in key else "TRITON", None)
                setattr(module, key, _or_else(value, lambda backend=backend: (backend, mock.MagicMock())))


@contextlib.contextmanager
def engine(folder, port=None, rank=0, **options):
    """vLLM's configuration, made current. Real ranks meet at a `port` of this machine."""
    settings = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}, "max_model_len": 64}
    settings |= {"skip_tokenizer_init": True, "use_tqdm_on_load": False}
    config = EngineArgs(model=str(folder), **settings | options).create_engine_config()
    parallel = config.parallel_config
    store = f"tcp://127.0.0.1:{port or get_open_port()}"
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype), torch.no_grad():
        init_distributed_environment(parallel.world_size, rank, store, rank, "gloo")
        initialize_model_parallel(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
        _do_without_kernels()
        yield config


def pretend(config, size, rank, by_experts=False):
    """Have a lone process build the model of one rank among several. It can run no collective."""
    config.parallel_config.tensor_parallel_size = size
    config.parallel_config.enable_expert_parallel = by_experts
    for group in filter(None, [parallel_state._TP, parallel_state._EP]):
        group.world_size, group.rank_in_group = size, rank


def loader(format, **extras):
    return get_model_loader(LoadConfig(load_format=format, use_tqdm_on_load=False, model_loader_extra_config=extras))


def new_model(config):
    """A model whose parameters are filled with a byte that no synthetic checkpoint has."""
    torch.manual_seed(0)
    config.compilation_config.static_forward_context.clear()  # so that a second model may have the same names
    model = loader("auto").create_model(config, config.model_config)
    for name, parameter in model.named_parameters():
        if not parameter.is_meta and "input_scale" not in name:  # those are compared with their first value
            parameter.untyped_storage().fill_(0x41)
    return model


@contextlib.contextmanager
def counting():
    """Count gpuload's loads, and the bytes that they place and read. The plug-in's log has only the last load."""
    sums = Counter()
    close = Load.__exit__

    def counted(load, *error):
        close(load, *error)
        report = load.report_so_far()
        sums.update(loads=1, placed=report.bytes_stored, read=report.bytes_read)

    with mock.patch.object(Load, "__exit__", counted):
        yield sums
