"""The vLLM plug-in beside vLLM's default loader, at tensor-parallel 8, on a CPU. Run it in `make test-vllm`'s venv.

    python bench/vllm_load.py [--only qwen] [--repeats 3]

The checkpoints have about as many tensors and files as the real models, but tiny ones, so the time is that of the
work for each tensor. It is the CPU time of all threads of a rank, measured in two ways. Alone, it is the least of
several forked runs of rank 3. Among eight real ranks over gloo, it is their mean, and each loader has its own eight.
"""

import argparse
import functools
import gc
import json
import statistics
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


def new_model(config):
    """The collector is left as a worker's is: vLLM collects before it builds a model, and has frozen nothing yet."""
    gc.unfreeze()
    gc.collect()
    return vllm_rank.new_model(config)


def cpu_seconds(loader, model, config):
    began = time.process_time()
    loader.load_weights(model, config.model_config)
    return time.process_time() - began


def alone(folder, format):
    with vllm_rank.engine(folder) as config:
        vllm_rank.pretend(config, RANKS, 3)
        extras = {"share_reads": False} if format == "gpuload" else {}
        return cpu_seconds(vllm_rank.loader(format, **extras), new_model(config), config)


def one_of_the_ranks(folder, format, port, rank):
    with vllm_rank.engine(folder, port, rank, tensor_parallel_size=RANKS) as config:
        model = new_model(config)
        vllm_rank.parallel_state.get_world_group().barrier()
        with vllm_rank.counting() as sums:
            seconds = cpu_seconds(vllm_rank.loader(format), model, config)
        vllm_rank.parallel_state.get_world_group().barrier()  # rank 0 serves the store
    return {**sums, "kept": sum(parameter.nbytes for parameter in model.parameters()), "seconds": seconds}


def real_ranks(folder, format):
    port = vllm_rank.get_open_port()
    return forked(*[functools.partial(one_of_the_ranks, folder, format, port, rank) for rank in range(RANKS)])


def measure(name, scratch, repeats, shares):
    folder = vllm_rank.synthetic(scratch / name, **MODELS[name])
    stats = gpuload.open(folder, names="stored").stats
    runs = {"auto": [], "gpuload": []}
    for _ in range(repeats):
        for format, times in runs.items():
            times += forked(functools.partial(alone, folder, format))
    seconds = {"default": min(runs["auto"]), "gpuload": min(runs["gpuload"])}
    row = {"model": name, "tensors": stats.tensors}
    row |= {f"{loader}_microseconds_a_tensor": seconds[loader] / stats.tensors * 1e6 for loader in seconds}
    row["cpu_against_default"] = seconds["gpuload"] / seconds["default"]
    if shares:
        default_seconds = statistics.mean(rank["seconds"] for rank in real_ranks(folder, "auto"))
        ranks = real_ranks(folder, "gpuload")
        sharing_seconds = statistics.mean(rank["seconds"] for rank in ranks)
        row["sharing_against_default_among_ranks"] = sharing_seconds / default_seconds
        row["sharing_against_default_alone"] = sharing_seconds / seconds["default"]
        row["placed_against_kept"] = max(rank["placed"] / rank["kept"] for rank in ranks)
        row["all_read_against_checkpoint"] = sum(rank["read"] for rank in ranks) / stats.nbytes
    return {key: round(value, 2) if isinstance(value, float) else value for key, value in row.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="a part of a model's name")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="leave out the eight real ranks")
    arguments = parser.parse_args()
    gc.freeze()
    with tempfile.TemporaryDirectory() as scratch:
        for name in MODELS:
            if arguments.only in name:
                print(json.dumps(measure(name, Path(scratch), arguments.repeats, not arguments.alone)), flush=True)
