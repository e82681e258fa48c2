"""The vLLM plug-in beside vLLM's default loader, at tensor-parallel 8, on a CPU. Run it in `make test-vllm`'s venv.

    python bench/vllm_load.py [--only qwen] [--repeats 3]

The checkpoints have about as many tensors and files as the real models, but tiny ones, so the time is that of the
work for each tensor. It is the CPU time of all threads of rank 3, alone, and the least of several forked runs. The
bytes are those of eight real ranks over gloo.
"""

import argparse
import functools
import gc
import json
import tempfile
import time
from pathlib import Path

import gpuload
import vllm_rank
from vllm_rank import forked

RANKS = 8
MODELS = {
    "qwen3-30b-a3b": {"family": "qwen", "layers": 48, "experts": 128, "hidden": 32, "inner": 64, "files": 16},
    "deepseek-v3": {
        "family": "deepseek",
        "scheme": "fp8_block",
        "layers": 61,
        "experts": 256,
        "hidden": 16,
        "inner": 128,
        "block": 16,
        "files": 163,
    },
}


def cpu_seconds(folder, repeats):
    def once(loader):
        began = time.process_time()
        loader.load_weights(model, config.model_config)
        return time.process_time() - began

    with vllm_rank.engine(folder) as config:
        vllm_rank.pretend(config, RANKS, 3)
        model = vllm_rank.new_model(config)
        gc.collect()
        gc.freeze()  # or a collection in a child would copy every page
        loaders = {"default": vllm_rank.loader("auto"), "gpuload": vllm_rank.loader("gpuload", share_reads=False)}
        runs = [{name: forked(functools.partial(once, loaders[name]))[0] for name in loaders} for _ in range(repeats)]
    return {name: min(run[name] for run in runs) for name in loaders}


def one_of_the_ranks(folder, port, rank):
    with vllm_rank.engine(folder, port, rank, tensor_parallel_size=RANKS) as config:
        model = vllm_rank.new_model(config)
        began = time.process_time()
        with vllm_rank.counting() as sums:
            vllm_rank.loader("gpuload").load_weights(model, config.model_config)
        seconds = time.process_time() - began
    return {**sums, "kept": sum(parameter.nbytes for parameter in model.parameters()), "seconds": seconds}


def measure(name, scratch, repeats, shares):
    folder = vllm_rank.synthetic(scratch / name, **MODELS[name])
    stats = gpuload.open(folder, names="stored").stats
    [seconds] = forked(functools.partial(cpu_seconds, folder, repeats))
    row = {"model": name, "tensors": stats.tensors}
    row |= {f"{loader}_microseconds_a_tensor": seconds[loader] / stats.tensors * 1e6 for loader in seconds}
    row["cpu_against_default"] = seconds["gpuload"] / seconds["default"]
    if shares:
        port = vllm_rank.get_open_port()
        ranks = forked(*[functools.partial(one_of_the_ranks, folder, port, rank) for rank in range(RANKS)])
        row["cpu_against_default_while_sharing"] = ranks[3]["seconds"] / seconds["default"]
        row["placed_against_kept"] = max(rank["placed"] / rank["kept"] for rank in ranks)
        row["all_read_against_checkpoint"] = sum(rank["read"] for rank in ranks) / stats.nbytes
    return {key: round(value, 2) if isinstance(value, float) else value for key, value in row.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="a part of a model's name")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="leave out the eight real ranks")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in MODELS:
            if arguments.only in name:
                print(json.dumps(measure(name, Path(scratch), arguments.repeats, not arguments.alone)), flush=True)
