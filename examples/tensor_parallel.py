"""A tensor-parallel Mixtral with a serving engine's layout, filled by its own loader. Each rank reads only its share.

torchrun --nproc-per-node 2 examples/tensor_parallel.py MIXTRAL_FOLDER
"""

import math
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from transformers import AutoConfig

import gpuload

if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

config = AutoConfig.from_pretrained(sys.argv[1])
hidden = config.hidden_size
head = config.head_dim or hidden // config.num_attention_heads
kv_shards = min(ranks, config.num_key_value_heads)  # with more ranks than that, several hold the same head
QKV_SIZES = [config.num_attention_heads // ranks * head, *[config.num_key_value_heads // kv_shards * head] * 2]
VOCABULARY_ROWS = math.ceil(config.vocab_size / (64 * ranks)) * 64  # padded


def parameter(*shape):
    return nn.Parameter(torch.zeros(shape, dtype=config.dtype), requires_grad=False)


def summed(tensor):
    dist.all_reduce(tensor)
    return tensor


def norm(x, weight):
    return functional.rms_norm(x, [hidden], weight, config.rms_norm_eps)


def rotated(x):
    frequencies = config.rope_parameters["rope_theta"] ** -(torch.arange(0, head, 2) / head)
    angles = torch.outer(torch.arange(x.shape[1]), frequencies).repeat(1, 2)
    first, second = x.chunk(2, dim=-1)
    return (x * angles.cos() + torch.cat([-second, first], dim=-1) * angles.sin()).to(x.dtype)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        experts, inner = config.num_local_experts, config.intermediate_size // ranks
        self.input_layernorm = parameter(hidden)
        self.qkv = parameter(sum(QKV_SIZES), hidden)
        self.out = parameter(hidden, QKV_SIZES[0])
        self.post_attention_layernorm = parameter(hidden)
        self.router = parameter(experts, hidden)
        self.gate_up = parameter(experts, 2, inner, hidden)
        self.down = parameter(experts, hidden, inner)

    def load_weight(self, path, weight):
        q, k, v = self.qkv.split(QKV_SIZES)
        match path:
            case ["self_attn", "q_proj"]:
                q.copy_(weight.chunk(ranks)[rank])
            case ["self_attn", "k_proj"]:
                k.copy_(weight.chunk(kv_shards)[rank * kv_shards // ranks])
            case ["self_attn", "v_proj"]:
                v.copy_(weight.chunk(kv_shards)[rank * kv_shards // ranks])
            case ["self_attn", "o_proj"]:
                self.out.copy_(weight.chunk(ranks, dim=1)[rank])
            case [_, "gate"]:
                self.router.copy_(weight)
            case [_, "experts", expert, "w1" | "w3" as half]:
                self.gate_up[int(expert), 0 if half == "w1" else 1] = weight.chunk(ranks)[rank]
            case [_, "experts", expert, "w2"]:
                self.down[int(expert)] = weight.chunk(ranks, dim=1)[rank]
            case _:
                self.get_parameter(".".join(path)).copy_(weight)

    def forward(self, x):
        projected = functional.linear(norm(x, self.input_layernorm), self.qkv)
        q, k, v = (part.unflatten(1, (-1, head)).transpose(0, 1) for part in projected.split(QKV_SIZES, dim=1))
        attended = functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
        x = x + summed(functional.linear(attended.transpose(0, 1).flatten(1), self.out))

        normed = norm(x, self.post_attention_layernorm)
        scores, chosen = functional.linear(normed, self.router).topk(config.num_experts_per_tok)
        gate, up = torch.einsum("th,tegih->gtei", normed, self.gate_up[chosen])
        mixed = torch.einsum("te,tei,tehi->th", scores.softmax(-1), functional.silu(gate) * up, self.down[chosen])
        return x + summed(mixed.contiguous())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = parameter(VOCABULARY_ROWS, hidden)
        self.layers = nn.ModuleList(Layer() for _ in range(config.num_hidden_layers))
        self.norm = parameter(hidden)
        self.lm_head = parameter(VOCABULARY_ROWS, hidden)

    def load_weights(self, weights):
        for name, weight in weights:
            match name.removeprefix("model.").removesuffix(".weight").split("."):
                case ["layers", number, *path]:
                    self.layers[int(number)].load_weight(path, weight)
                case ["norm"]:
                    self.norm.copy_(weight)
                case [table]:
                    rows = weight[rank * VOCABULARY_ROWS :][:VOCABULARY_ROWS]
                    self.get_parameter(table)[: len(rows)] = rows

    def forward(self, tokens):
        """The logits of the next token."""
        rows = tokens - rank * VOCABULARY_ROWS
        is_here = (rows >= 0) & (rows < VOCABULARY_ROWS)
        x = summed(self.embed_tokens[rows * is_here] * is_here[:, None])
        for layer in self.layers:
            x = layer(x)
        logits = self.lm_head.new_zeros(ranks, VOCABULARY_ROWS)
        logits[rank] = self.lm_head @ norm(x[-1], self.norm)
        return summed(logits).flatten()[: config.vocab_size]


with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    model = Model()
    gpuload.load_through(model, sys.argv[1], progress=False, group=dist.group.WORLD)
    tokens = model(torch.tensor([1, 5, 9])).topk(3).indices.tolist()
sys.stdout.write(f"rank {rank} predicts tokens {tokens}\n")
dist.destroy_process_group()
