"""Run by torchrun, from test_through_ranks.py: ranks whose loaders differ make one call."""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import gpuload
from files import assert_same, randn, write_safetensors
from gpuload.modules.through import copies

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.group.WORLD
values = {f"w{n}": randn(256, 512, seed=n) for n in range(6)}
path = Path(sys.argv[1]) / "m.safetensors"
if rank == 0:
    write_safetensors(path, values)
dist.barrier()
checkpoint = gpuload.open(path)

counts, preadv = [], os.preadv
os.preadv = lambda *args: counts.append(got := preadv(*args)) or got


def times_read(loader, dtype=torch.float32):
    """How often the ranks read the checkpoint between them."""
    model, expected = torch.nn.Module(), torch.zeros(6, 256, 256, dtype=dtype)
    model.register_buffer("p", expected.clone())
    loader(expected, values.items())
    counts.clear()
    gpuload.load_through(model, checkpoint, lambda weights: loader(model.p, weights), group=world)
    assert_same(model.p, expected)
    total = torch.tensor(sum(counts))
    dist.all_reduce(total)
    return total.item() / checkpoint.stats.nbytes


def columns(p, weights):
    for name, tensor in weights:
        p[int(name[1])] = tensor.chunk(2, 1)[rank]


def only_on_rank_0(p, weights):
    columns(p, weights if rank == 0 else [])


def more_than_copies_on_rank_1(p, weights):
    weights = dict(weights)
    columns(p, weights.items())
    p[0, :9] = weights["w1"][:9, :256]
    if rank == 1:
        p[1].mul_(weights["w2"][0, 0].item())
        p[5, :4] = weights["w5"][:4, :256]


def broadcasts(p, weights):
    columns(p, weights)
    dist.broadcast(p, 1)


assert 1 <= times_read(columns) < 1.01
assert times_read(only_on_rank_0) < 1.01
times_read(more_than_copies_on_rank_1)
times_read(broadcasts)
copies.READ_AHEAD = 0 if rank else 1 << 30  # so one rank has to stream its casts
assert 1 <= times_read(columns, torch.bfloat16) < 1.01

with pytest.raises(ZeroDivisionError if rank else RuntimeError, match="division by zero"):
    gpuload.load_through(torch.nn.Module(), checkpoint, lambda weights: 1 / (1 - rank), group=world)

sys.stdout.write(f"rank {rank} passed\n")
dist.barrier()
dist.destroy_process_group()
