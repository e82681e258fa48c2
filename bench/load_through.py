"""What `load_through` costs a loader that needs every value, against the same loader on `gpuload.stream`.

    python bench/load_through.py SOURCE [--repeats 7] [--aliases]

The loader doubles each tensor into a parameter. The two take turns, and each figure is the least of its runs.
"""

import argparse
import json
import time

import torch

import gpuload

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("source", help="safetensors: a file, a folder or a URL")
parser.add_argument("--repeats", type=int, default=7)
parser.add_argument(
    "--aliases", action="store_true", help="keep other tensors on the parameters' memory, as a state dict does"
)
arguments = parser.parse_args()

checkpoint = gpuload.open(arguments.source, names="stored")
tensors = gpuload.load(checkpoint, progress=False)
parameters = {name: torch.nn.Parameter(tensor, requires_grad=False) for name, tensor in tensors.items()}
model = torch.nn.ParameterList(parameters.values())
if not arguments.aliases:
    del tensors


def load_weights(weights):
    for name, tensor in weights:
        torch.mul(tensor, 2, out=parameters[name])
    if torch.cuda.is_available():
        torch.cuda.synchronize()


WAYS = {
    "stream": lambda: load_weights(gpuload.stream(checkpoint, progress=False)),
    "load_through": lambda: gpuload.load_through(model, checkpoint, load_weights, progress=False),
}
runs = {way: [] for way in WAYS}
for _ in range(arguments.repeats):
    for way, run in WAYS.items():
        began, began_cpu = time.perf_counter(), time.process_time()
        run()
        runs[way].append((time.perf_counter() - began, time.process_time() - began_cpu))

row = {"tensors": len(checkpoint), "bytes": checkpoint.stats.nbytes}
for column, measure in enumerate(["seconds", "cpu_seconds"]):
    least = {way: min(figures[column] for figures in runs[way]) for way in WAYS}
    row |= {f"stream_{measure}": round(least["stream"], 3)}
    row |= {f"{measure}_against_stream": round(least["load_through"] / least["stream"], 2)}
print(json.dumps(row))
