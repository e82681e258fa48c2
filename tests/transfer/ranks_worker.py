"""Run by test_ranks.py. Forks the ranks, runs each scenario in all of them, and saves what happened as JSON."""

import json
import multiprocessing
import os
import shutil
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file

import gpuload
from files import Blocks, assert_equal_values, assert_same, randn, write_gguf, write_shards
from gpuload.storage import local
from gpuload.transfer import plan, ranks, staging

FOLDER, DEVICE, WORLD = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
URL = sys.argv[4]
GPTQ = Path(__file__).parents[1] / "data/gptq_v2_3bit_g64_asym_ragged"
DENSE = {f"t{n:02}": randn(64 + n, 257, seed=n) for n in range(12)} | {"one row": randn(1, 8), "none": randn(0)}
BLOCKS = {"q": Blocks.random("Q4_K", 24, 512), "q8": Blocks.random("Q8_0", 40, 128)}
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def write_dense(folder, tensors):
    items = list(tensors.items())
    write_shards(folder, [dict(items[:7]), dict(items[7:])])


def load(source=FOLDER / "dense", **options):
    return gpuload.load(source, DEVICE, group=dist.group.WORLD, **options)


def stream(source=FOLDER / "dense", **options):
    return gpuload.stream(source, DEVICE, group=dist.group.WORLD, **options)


def share_read(source, patch):
    """By the calls to the system, and by the report."""
    counts, preadv = [], os.preadv
    patch(os, "preadv", lambda *args: counts.append(got := preadv(*args)) or got)
    weights = load(source)
    assert_same(weights, DENSE)
    report = weights.report
    return {"counted": sum(counts), "read": report.bytes_read, "stored": report.bytes_stored, "ranks": report.ranks}


@scenario
def from_http(rank, patch):
    weights = load(f"{URL}/served.safetensors")
    assert_same(weights, load_file(FOLDER / "served.safetensors"))
    return weights.report.bytes_read / weights.report.bytes_stored


@scenario
def replicas(rank, patch):
    return share_read(FOLDER / "dense", patch)


@scenario
def copies_on_each_host_with_settings_of_their_own(rank, patch):
    os.environ.update(GPULOAD_THREADS=str(2 + rank), GPULOAD_STAGING_BYTES=str(9000 + rank))
    os.environ["GPULOAD_IO"] = ["direct", "buffered"][rank % 2]
    weights = load(shutil.copytree(FOLDER / "dense", FOLDER / f"copy{rank}"))
    assert_same(weights, DENSE)
    return [weights.report.ranks, weights.report.lanes]


@scenario
def quantized(rank, patch):
    os.environ["GPULOAD_STAGING_BYTES"] = "9000"
    with torch.inference_mode():
        for dequantize in True, False:
            weights = load(FOLDER / "m.gguf", dequantize=dequantize)
            assert_same(weights, {name: blocks.values.bfloat16() for name, blocks in BLOCKS.items()})
        assert_equal_values(dict(stream(GPTQ / "checkpoint")), load_file(GPTQ / "expected.safetensors"))
    return weights.report.ranks


@scenario
def gathered_on_the_gpu(rank, patch):
    """NCCL's way, with gloo to carry it."""
    if DEVICE == "cpu":
        return None
    patch(ranks, "_collective_device", lambda *_: torch.device("cuda", 0))
    assert_same(gpuload.load(FOLDER / "dense", "cpu", group=dist.group.WORLD), DENSE)
    assert_same(load(), DENSE)
    return quantized(rank, patch)


@scenario
def staging_bytes(rank, patch):
    sizes, allocate = [], staging.Staging.allocate
    patch(
        staging.Staging, "allocate", lambda self: sizes.append(self.sizes.lanes * self.sizes.buffer) or allocate(self)
    )
    load()
    gpuload.load(FOLDER / "dense", DEVICE)
    return sizes


def with_collectives_between(tensors):
    names = []
    for name, _ in tensors:
        dist.all_reduce(torch.ones(len(name)))
        names.append(name)
    return names


@scenario
def stream_order(rank, patch):
    patch(plan, "STREAM_BATCH", 150_000)
    shard = gpuload.open(FOLDER / "dense").shard({"*": 0}, rank=rank, world_size=WORLD)
    alone = [name for name, _ in gpuload.stream(shard, DEVICE)]
    return [alone, with_collectives_between(stream(shard)), with_collectives_between(stream())]


@scenario
def own_shards(rank, patch):
    weights = load(gpuload.open(FOLDER / "dense").shard({"t*": 1}, rank=rank, world_size=WORLD))
    assert_same(weights["t03"], DENSE["t03"].chunk(WORLD, 1)[rank])
    return weights.report.ranks


@scenario
def own_experts_in_files_of_their_own(rank, patch):
    experts = gpuload.open(FOLDER / "experts").shard({"experts.w": 0}, rank=rank, world_size=WORLD)
    weights = load(experts)
    assert_same(weights["experts.w"][0], randn(8, 8, seed=rank))
    return weights.report.ranks


@scenario
def filling_a_module(rank, patch):
    module = torch.nn.ParameterDict({name: torch.zeros_like(tensor, device=DEVICE) for name, tensor in DENSE.items()})
    counts, preadv = [], os.preadv
    patch(os, "preadv", lambda *args: counts.append(got := preadv(*args)) or got)
    gpuload.load_into(module, FOLDER / "dense", group=dist.group.WORLD)
    assert_same(module.state_dict(), DENSE)
    return sum(counts) / sum(tensor.nbytes for tensor in DENSE.values())


@scenario
def failing_to_fit(rank, patch):
    kept = {name: tensor.clone() for name, tensor in DENSE.items() if (rank, name) != (1, "t03")}
    gpuload.load_into(torch.nn.ParameterDict(kept), FOLDER / "dense", group=dist.group.WORLD)


@scenario
def failing_before(rank, patch):
    load(FOLDER / ("absent" if rank == 1 else "dense"))


def fail_reads(rank, patch):
    os.environ["GPULOAD_STAGING_BYTES"] = "9000"
    turns, read = iter(range(10**6)), local.FileReader.read

    def unlucky(*args):
        if rank == 1 and next(turns) == 20:
            raise OSError("the disk is gone")
        read(*args)

    patch(local.FileReader, "read", unlucky)
    patch(plan, "STREAM_BATCH", 150_000)


@scenario
def failing_during(rank, patch):
    fail_reads(rank, patch)
    load()


@scenario
def failing_during_a_stream(rank, patch):
    fail_reads(rank, patch)
    with_collectives_between(stream())


@scenario
def failing_in_own_shards(rank, patch):
    fail_reads(rank, patch)
    with_collectives_between(stream(gpuload.open(FOLDER / "dense").shard({"t*": 0}, rank=rank, world_size=WORLD)))


@scenario
def failing_to_keep_the_file(rank, patch):
    folder = shutil.copytree(FOLDER / "dense", FOLDER / f"changing{rank}")

    def touch(done, total):
        if rank == 1 and not done:
            time.sleep(0.02)  # file times move in ticks
            next(folder.glob("*.safetensors")).touch()

    next(stream(folder, progress=touch))


@scenario
def cancelled(rank, patch):
    load(progress=lambda done, total: 1 / (rank != 1 or done < total))


@scenario
def left_early(rank, patch):
    for _ in stream():
        if rank == 1:
            break


@scenario
def other_dtype(rank, patch):
    load(dtype=torch.float16 if rank == 1 else None)


@scenario
def other_weights(rank, patch):
    load(FOLDER / ("tuned" if rank == 1 else "dense"))


def outcome_of(function, rank):
    environment, originals = dict(os.environ), []

    def patch(owner, name, value):
        originals.append((owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    try:
        return function(rank, patch)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    finally:
        for owner, name, value in reversed(originals):
            setattr(owner, name, value)
        os.environ.clear()
        os.environ.update(environment)


def run_rank(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("error", FutureWarning)  # users would see it at every load
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{FOLDER}/store", timedelta(seconds=90), WORLD, rank)
    outcomes = {name: outcome_of(function, rank) for name, function in SCENARIOS.items()}
    dist.barrier()
    (FOLDER / f"rank{rank}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    torch.set_num_threads(1)
    write_dense(FOLDER / "dense", DENSE)
    write_dense(FOLDER / "tuned", DENSE | {"t09": -DENSE["t09"]})
    write_shards(FOLDER / "experts", [{f"experts.{n}.w": randn(8, 8, seed=n)} for n in range(WORLD)])
    write_gguf(FOLDER / "m.gguf", BLOCKS)
    processes = [multiprocessing.get_context("fork").Process(target=run_rank, args=[rank]) for rank in range(WORLD)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
