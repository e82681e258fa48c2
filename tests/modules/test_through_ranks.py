"""`load_through` under torchrun."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

ROOT = Path(__file__).parents[2]


def torchrun(*arguments):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("src", "kernels", "tests"))
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths}
    command = [sys.executable, *launcher, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return sorted(done.stdout.splitlines())


def test_ranks_share_their_reads_whatever_their_loaders_do(tmp_path):
    assert torchrun(Path(__file__).with_name("through_ranks.py"), tmp_path) == ["rank 0 passed", "rank 1 passed"]


@pytest.mark.slow
def test_the_example_predicts_what_transformers_does(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 1, "num_local_experts": 4, "initializer_range": 0.3}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))
    model.save_pretrained(tmp_path)
    tokens = model(torch.tensor([[1, 5, 9]])).logits[0, -1].topk(3).indices.tolist()
    expected = [f"rank {rank} predicts tokens {tokens}" for rank in range(2)]
    assert torchrun("examples/tensor_parallel.py", tmp_path) == expected
