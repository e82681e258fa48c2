"""Load a replica of a model on every rank, reading each byte from its source once.

torchrun --nproc-per-node 2 examples/replicas.py URL
"""

import os
import sys

import torch
import torch.distributed as dist

import gpuload

if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")

weights = gpuload.load(sys.argv[1], progress=False, group=dist.group.WORLD)
report = weights.report
sys.stdout.write(
    f"rank {dist.get_rank()} read {report.bytes_read / report.bytes_stored:.0%} of {len(weights)} tensors\n"
)
dist.destroy_process_group()
