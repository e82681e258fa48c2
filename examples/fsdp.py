"""Each rank reads only its own slice of a model: torchrun --nproc-per-node 2 examples/fsdp.py FOLDER_OR_HUB_ID"""

import os
import sys

import torch
import torch.distributed as dist
from accelerate import init_empty_weights
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

import gpuload

source = sys.argv[1]
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
else:
    device = torch.device("cpu")
    dist.init_process_group("gloo")

# Build the model with no memory for its weights, and shard it.
with init_empty_weights():
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source))
model.tie_weights()  # before sharding, as init_empty_weights unties them
for layer in model.model.layers:
    fully_shard(layer)
fully_shard(model)

# Its parameters are now DTensors, which say what part of each weight this rank is to read.
gpuload.load_into(model, source, device=device)

prompt = torch.tensor([[1, 5, 9]], device=device)
with torch.no_grad():
    next_token = model(prompt).logits[0, -1].argmax().item()
held = sum(parameter.to_local().nbytes for parameter in model.model.layers.parameters())
# One write for the whole line, since the ranks share a terminal.
sys.stdout.write(f"rank {dist.get_rank()} holds {held:,} bytes of the layers, and predicts token {next_token}\n")
dist.destroy_process_group()
