"""What the host spends, whatever the device. Each result is a line of JSON. None is a GPU's speed.

`feed` and `staging` need the software driver's null mode, in which copies and launches cost nothing and the time that
threads hold the GIL is counted. `matmul` needs that or a GPU. `make host-costs` runs everything in null mode.
"""

import argparse
import collections
import functools
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import gguf
import torch
import torch.nn.functional as F

import gpuload
import hollow_models as hollow
from gpuload.benchmarks.synthetic import QWEN3_30B_A3B, generate
from gpuload.checkpoint import with_experts
from gpuload.formats import BLOCKS
from gpuload.runtime.limits import MIB
from hollow_models import LLAMA_8B

# A name, then the shapes, the method, and the layers that make about 2 GB.
MODELS = {
    "dense": (LLAMA_8B, "bf16", 5),
    "moe": (QWEN3_30B_A3B, "bf16", 2),
    "q4_k_m": (LLAMA_8B, "q4_k_m", 16),
    "awq": (LLAMA_8B, "awq", 16),
    "gptq": (LLAMA_8B, "gptq", 16),
    "moe_fp8": (QWEN3_30B_A3B, "fp8_block", 3),
}
COLUMNS = {"*.o_proj.*": -1, "*.down_proj.*": -1}
WAYS = {
    "load": lambda path: gpuload.load(path, "cuda"),
    "cast": lambda path: gpuload.load(path, "cuda", torch.float16),
    "fused": lambda path: gpuload.load(path, "cuda", experts="fused"),
    "packed": lambda path: gpuload.load(path, "cuda", dequantize=False),
    "columns": lambda path: gpuload.load(gpuload.open(path).shard(COLUMNS, rank=1, world_size=2), "cuda"),
    "stream": lambda path: collections.deque(gpuload.stream(path, "cuda"), maxlen=0),
}
FEEDS = {
    "dense": ("load", "cast", "columns", "stream"),
    "moe": ("load", "cast", "fused", "stream"),
    "q4_k_m": ("load", "cast", "packed", "stream"),
    "awq": ("load", "stream"),
    "gptq": ("load",),
    "moe_fp8": ("load", "fused", "stream"),
}

# VmHWM is a process's own, so each memory figure takes a fresh one.
HOST_MEMORY = """
import sys, gpuload
from gpuload.benchmarks.trial import resident_bytes
before, held = resident_bytes("VmRSS"), 0
if sys.argv[1] == "load":
    held = gpuload.load(sys.argv[2], "cpu").nbytes
else:
    for _, tensor in gpuload.stream(sys.argv[2], "cpu"):
        held = max(held, tensor.nbytes)
        del tensor
print((resident_bytes("VmHWM") - before - held) >> 20)
"""


def median_cost(call, clock=time.perf_counter, repeats=5):
    costs = []
    for _ in range(repeats):
        gc.collect()
        torch.cuda.empty_cache()
        start = clock()
        result = call()
        costs.append(clock() - start)
        del result
    return statistics.median(costs)


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=True).stdout


def with_layers(model, layers):
    return model._replace(layers=max(round(layers), 1))


def write_model(folder, name, scale):
    published, method, layers = MODELS[name]
    model = with_layers(published, layers * scale)
    folder = Path(tempfile.mkdtemp(dir=folder))
    return hollow.write_q4_k_m(folder, model) if method == "q4_k_m" else hollow.write_safetensors(folder, model, method)


def vocabulary(folder, scale):
    tokens = int(150_000 * scale)
    path = folder / "vocabulary.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list([f"token{n}" for n in range(tokens)])
    writer.add_token_merges([f"tok en{n}" for n in range(tokens)])
    writer.add_token_types([1] * tokens)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    ours = median_cost(lambda: gpuload.open(path))
    theirs = median_cost(lambda: gguf.GGUFReader(path), repeats=1)
    inspect = median_cost(lambda: python("-m", "gpuload", "inspect", path))
    yield {"tokens": tokens, "open_s": ours, "gguf_reader_s": theirs, "ratio": theirs / ours, "inspect_s": inspect}


def giant(folder, scale):
    """An FP8 MoE of 46,000 tensors, and one of four times as many: the time for a tensor should stay level."""
    for layers in 59, 4 * 59:
        path = hollow.write_safetensors(folder, with_layers(QWEN3_30B_A3B, layers * scale), "fp8_block")
        yield giant_costs(path)


def giant_costs(path):
    with path.open("rb") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
    count = len(json.loads(header))
    costs = {
        "json_loads": median_cost(lambda: json.loads(header)),
        "open": median_cost(lambda: gpuload.open(path)),
    }
    stacked = gpuload.open(path)
    separate = gpuload.open(path, experts="separate")
    costs["select"] = median_cost(lambda: separate.select(*separate), repeats=1)
    costs["shard"] = median_cost(lambda: separate.shard(dict.fromkeys(separate, 0), rank=0, world_size=2), repeats=1)
    costs["unstack"] = median_cost(lambda: with_experts(stacked, "separate"), repeats=1)
    each = {f"{name}_us_per_tensor": 1e6 * cost / count for name, cost in costs.items()}
    return {"tensors": count, "open_over_json_loads": costs["open"] / costs["json_loads"]} | each


def host_memory(folder, scale):
    for model, gigabytes in ("dense", 0.6), ("dense", 6), ("moe", 2):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            path = generate(model, gigabytes * scale, Path(scratch))
            extra = {f"{way}_extra_mib": int(python("-c", HOST_MEMORY, way, path)) for way in ("load", "stream")}
        yield {"model": model, "gb": gigabytes * scale} | extra


def plain_loop(path, lanes=4, window=8 * MIB):
    """What any loader has to do, with no tensors in it: read a window, copy it, and wait."""
    size = path.stat().st_size
    target = torch.empty(size + window, dtype=torch.uint8, device="cuda")

    def copy_windows(descriptor, offsets):
        pinned = torch.empty(window, dtype=torch.uint8, pin_memory=True)
        buffers = [pinned.numpy()]
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            for offset in offsets:
                os.preadv(descriptor, buffers, offset)
                target[offset : offset + window].copy_(pinned, non_blocking=True)
                stream.synchronize()

    every = range(0, size, window)
    with path.open("rb") as file, ThreadPoolExecutor(lanes) as pool:
        list(pool.map(copy_windows, [file.fileno()] * lanes, [every[lane::lanes] for lane in range(lanes)]))
    return target


def gil_ms_per_gb(load, path):
    import softcuda

    def clock():
        return softcuda.counters()["GIL nanoseconds"]

    load(path)  # this compiles
    nanoseconds = median_cost(lambda: load(path), clock, repeats=7)
    return nanoseconds / 1e6 / (path.stat().st_size / 1e9)


@mock.patch.dict(os.environ, GPULOAD_IO="buffered")
def feed_costs(path, dense, ways):
    """One thread at a time holds the GIL, so bytes over that time is a ceiling for any machine with this processor."""
    plain = gil_ms_per_gb(plain_loop, dense)
    costs = {way: gil_ms_per_gb(WAYS[way], path) for way in ways}
    return {"plain_ms_per_gb": plain} | {way: round(cost / plain, 1) for way, cost in costs.items()}


def feed(folder, scale):
    dense = write_model(folder, "dense", scale)
    for name, ways in FEEDS.items():
        yield {"model": name} | feed_costs(write_model(folder, name, scale), dense, ways)


@mock.patch.dict(os.environ, GPULOAD_THREADS="16")
def staging_costs(load):
    """The device memory that a load reserves, beyond what the allocator needs for the same weights alone."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    weights = load()
    peak, after = torch.cuda.max_memory_reserved(), torch.cuda.memory_reserved()
    sizes = [tensor.nbytes for tensor in weights.values()]
    del weights
    torch.cuda.empty_cache()
    stand_ins = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]
    alone = torch.cuda.memory_reserved()
    del stand_ins
    return {"during_mib": (peak - alone) // MIB, "after_mib": (after - alone) // MIB}


def staging(folder, scale):
    for name in MODELS:
        path = write_model(folder, name, scale)
        yield {"model": name} | staging_costs(functools.partial(gpuload.load, path, "cuda", torch.float16))


def host_microseconds(call, calls=200):
    """This thread's CPU time for one call, without waiting for the device."""
    start = time.thread_time()
    for _ in range(calls):
        call()
    elapsed = time.thread_time() - start
    torch.cuda.synchronize()
    return elapsed / calls * 1e6


def matmul(folder, scale, size=4096):
    """The host's time for one token through a packed layer, beside that of `x + x`."""
    format = BLOCKS["Q4_K"]
    blocks = torch.zeros(size, size // format.block * format.block_bytes, dtype=torch.uint8, device="cuda")
    weight = torch.nn.Parameter(gpuload.QuantTensor.from_blocks(blocks, format.name, (size, size)), requires_grad=False)
    x = torch.zeros(1, 1, size, dtype=torch.bfloat16, device="cuda")
    for mode in torch.no_grad, torch.inference_mode:
        with mode():  # the two take turns, so that both meet the same noise
            rounds = [
                (host_microseconds(lambda: x + x), host_microseconds(lambda: F.linear(x, weight))) for _ in range(50)
            ]
        add_us, linear_us = map(statistics.median, zip(*rounds, strict=True))
        yield {"mode": mode.__name__, "linear_us": linear_us, "add_us": add_us, "ratio": linear_us / add_us}


MEASURES = {measure.__name__: measure for measure in (vocabulary, giant, host_memory, feed, staging, matmul)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    args = parser.parse_args()
    has_null_driver = os.environ.get("SOFTCUDA_NULL") == "1"
    can_run = {"feed": has_null_driver, "staging": has_null_driver, "matmul": torch.cuda.is_available()}
    for name in args.only:
        if not can_run.get(name, True):
            print(f"skipped {name}, which needs the software driver's null mode", file=sys.stderr)
            continue
        with tempfile.TemporaryDirectory() as scratch:
            for result in MEASURES[name](Path(scratch), args.scale):
                rounded = {key: round(v, 3) if isinstance(v, float) else v for key, v in result.items()}
                print(json.dumps({"measure": name} | rounded), flush=True)


if __name__ == "__main__":
    main()
