"""Run by torchrun, from test_dtensors.py: each rank fills its own slices of FSDP2 and tensor-parallel parameters."""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gpuload
from files import Blocks, assert_same, randn, write_gguf

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo")
rank, folder = dist.get_rank(), Path(sys.argv[1])
blocks = Blocks.random("Q8_0", 13, 4096)
expected = {"0.weight": blocks.values, "0.bias": randn(13), "1.weight": randn(3, 13), "1.bias": randn(3)}
path = write_gguf(folder / f"{rank}.gguf", expected | {"0.weight": blocks})
flat, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}

counts, preadv = [], os.preadv
os.preadv = lambda *args: counts.append(got := preadv(*args)) or got

for distribute in (
    lambda module: fully_shard(module, mesh=flat),
    lambda module: parallelize_module(module, grid["tensor"], plan),
    lambda module: fully_shard(parallelize_module(module, grid["tensor"], plan), mesh=grid["data"]),
):
    for where in "cpu", "meta":
        with torch.device(where):
            module = nn.Sequential(nn.Linear(4096, 13), nn.Linear(13, 3))
        distribute(module)
        counts.clear()
        gpuload.load_into(module, path, device="cpu")
        assert sum(counts) < module[0].weight.to_local().numel() * 34 // 32 + 1024
        assert_same({name: tensor.full_tensor() for name, tensor in module.state_dict().items()}, expected)
        if module[0].weight.device_mesh == flat:
            x = randn(2, 4096)
            hidden = x @ expected["0.weight"].T + expected["0.bias"]
            torch.testing.assert_close(
                module(x), hidden @ expected["1.weight"].T + expected["1.bias"], atol=1e-3, rtol=1e-4
            )

dist.barrier()
os.preadv = preadv
module = fully_shard(nn.Sequential(nn.Linear(4096, 13), nn.Linear(13, 3)), mesh=flat)
for source, options in (folder / "0.gguf", {"group": dist.group.WORLD}), (expected, {}):
    for parameter in module.parameters():
        parameter.detach().zero_()
    gpuload.load_into(module, source, **options)
    assert_same({name: tensor.full_tensor() for name, tensor in module.state_dict().items()}, expected)

module = nn.Sequential(nn.Linear(4096, 13), nn.Linear(13, 5 if rank == 2 else 3))
with pytest.raises((gpuload.CheckpointError, RuntimeError), match="does not fit"):
    gpuload.load_into(module, folder / "0.gguf", group=dist.group.WORLD)

(folder / f"passed{rank}").touch()
dist.barrier()  # or a rank may exit while gloo still has work of its own
dist.destroy_process_group()
