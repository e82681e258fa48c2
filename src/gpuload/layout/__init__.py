"""Functions between lazy tensors, which turn a checkpoint as its files have it into the one that users see.

from_safetensors.py   lays out safetensors, with quantized.py and the methods in schemes/
llama_cpp/            lays out a GGUF, and works out its configuration
experts.py            stacks, fuses and separates experts
names.py, roles.py    select, rename and parse names
shards.py             cuts one rank's shard
packing.py            finds the stored bytes of a weight that stays quantized
"""

from gpuload.lazy import Lazy

Tensors = dict[str, Lazy]  # by name
