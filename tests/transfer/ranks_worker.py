"""Run by test_ranks.py. Forks the ranks, runs each scenario in all of them, and saves what happened as JSON."""

import json
import multiprocessing
import os
import shutil
import signal
import sys
import time
import warnings
from contextlib import closing, suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import gpuload
from files import Blocks, assert_equal_values, assert_same, randn, write_gguf, write_shards
from gpuload.runtime import devices
from gpuload.storage import local
from gpuload.transfer import quantizing
from gpuload.transfer.group import division, ranks
from gpuload.transfer.plan import batches, schedule

FOLDER, DEVICE, WORLD = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
URL = sys.argv[4]
GPTQ = Path(__file__).parents[1] / "data/gptq_v2_3bit_g64_asym_ragged"
AWQ = Path(__file__).parents[1] / "data/awq_g128"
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
    counts = count_reads(patch)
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
def copies_on_each_host(rank, patch):
    weights = load(shutil.copytree(FOLDER / "dense", FOLDER / f"copy{rank}"))
    assert_same(weights, DENSE)
    return weights.report.ranks


@scenario
def settings_of_their_own(rank, patch):
    os.environ.update(GPULOAD_THREADS=str(2 + rank), GPULOAD_STAGING_BYTES=str(9000 + rank))
    os.environ["GPULOAD_IO"] = ["direct", "buffered"][rank % 2]
    weights = load()
    assert_same(weights, DENSE)
    return weights.report.ranks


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
    patch(dist, "get_backend_config", lambda _: "cuda:nccl")
    assert_same(gpuload.load(FOLDER / "dense", "cpu", group=dist.group.WORLD), DENSE)
    assert_same(load(), DENSE)
    return quantized(rank, patch)


def with_collectives_between(tensors):
    names = []
    for name, _ in tensors:
        dist.all_reduce(torch.ones(len(name)))
        names.append(name)
    return names


@scenario
def stream_order(rank, patch):
    patch(batches, "STREAM_BATCH", 150_000)
    shard = gpuload.open(FOLDER / "dense").shard({"*": 0}, rank=rank, world_size=WORLD)
    alone = [name for name, _ in gpuload.stream(shard, DEVICE)]
    return [alone, with_collectives_between(stream(shard)), with_collectives_between(stream())]


def count_reads(patch):
    counts, preadv = [], os.preadv
    patch(os, "preadv", lambda *args: counts.append(got := preadv(*args)) or got)
    return counts


def layout_read(mine, rank, patch, **options):
    """The bytes that this rank read for its part, which must come out as it does alone, loaded and streamed."""
    alone = gpuload.load(mine, DEVICE, **options | {"dequantize": True})
    patch(batches, "STREAM_BATCH", 150_000)
    assert_same(dict(stream(mine, **options)), alone)
    counts = count_reads(patch)
    assert_same(load(mine, **options), alone)
    return sum(counts)


def dense_shards(dims, rank):
    return gpuload.open(FOLDER / "dense").shard(dims, rank=rank, world_size=WORLD)


@scenario
def rows(rank, patch):
    return layout_read(dense_shards({"t*": 0}, rank), rank, patch)


@scenario
def columns(rank, patch):
    return layout_read(dense_shards({"t*": 1}, rank), rank, patch)


@scenario
def rows_columns_and_whole_tensors(rank, patch):
    os.environ["GPULOAD_STAGING_BYTES"] = "9000"
    return layout_read(dense_shards({"t0[0-3]": 0, "t0[4-9]": 1}, rank), rank, patch, dtype=torch.bfloat16)


@scenario
def stages_that_share_a_tensor(rank, patch):
    own = [f"t{n:02}" for n in range(12) if n * WORLD // 12 == rank]
    return layout_read(gpuload.open(FOLDER / "dense").select("t00", *own), rank, patch)


@scenario
def scaled_shards_in_batches_that_differ(rank, patch):
    os.environ["GPULOAD_STAGING_BYTES"] = "9000"
    patch(batches, "SCALE_BYTES", 200 * (1 + rank))
    checkpoint = gpuload.open(AWQ / "checkpoint")
    mine = checkpoint if rank else checkpoint.select(*list(checkpoint)[1:])
    return layout_read(mine, rank, patch, dequantize=rank != 1) > 0


@scenario
def no_memory_to_hold_what_comes(rank, patch):
    os.environ["GPULOAD_STAGING_BYTES"] = "9000"
    fit = division.schedule.fit
    patch(division.schedule, "fit", lambda *args: fit(*args)._replace(host_buffers=[4, 24][rank % 2]))
    return layout_read(dense_shards({"t*": 1}, rank), rank, patch) > 0


@scenario
def one_rank_wants_nothing(rank, patch):
    checkpoint = gpuload.open(FOLDER / "dense")
    return layout_read(checkpoint.select("none") if rank == 0 else checkpoint, rank, patch)


@scenario
def files_that_differ_in_a_small_tensor(rank, patch):
    folder = FOLDER / ("nudged" if rank == 1 else "dense")
    assert_same(load(folder), gpuload.load(folder, DEVICE))
    return "own values"


@scenario
def own_experts_in_files_of_their_own(rank, patch):
    experts = gpuload.open(FOLDER / "experts").shard({"experts.w": 0}, rank=rank, world_size=WORLD)
    weights = load(experts)
    assert_same(weights["experts.w"][0], randn(8, 8, seed=rank))
    return weights.report.ranks


@scenario
def filling_a_module(rank, patch):
    module = torch.nn.ParameterDict({name: torch.zeros_like(tensor, device=DEVICE) for name, tensor in DENSE.items()})
    counts = count_reads(patch)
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
        if rank == 1 and next(turns) == 10:
            raise OSError("the disk is gone")
        read(*args)

    patch(local.FileReader, "read", unlucky)
    patch(batches, "STREAM_BATCH", 150_000)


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

    list(stream(folder, progress=touch))


@scenario
def cancelled(rank, patch):
    load(progress=lambda done, total: 1 / (rank != 1 or done < total))


@scenario
def left_early(rank, patch):
    for _ in stream():
        if rank == 1:
            break


@scenario
def never_begun(rank, patch):
    tensors = stream()
    return tensors.close() if rank == 1 else list(tensors)


@scenario
def a_failure_does_not_pair_with_the_users_collective(rank, patch):
    with suppress(KeyError, RuntimeError), closing(stream()) as tensors:
        for name, _ in tensors:
            if rank == 1 and name == "t02":
                raise KeyError(name)
    total = torch.ones(1)
    dist.all_reduce(total)
    return total.item()


@scenario
def cancelled_while_waiting_for_the_others(rank, patch):
    """Rank 1 comes only once rank 0 has given up."""

    def give_up(done, total):
        raise TimeoutError

    if rank == 1:
        dist.recv(torch.zeros(1), 0)
    try:
        load(progress=give_up if rank == 0 else None)
    finally:
        if rank == 0:
            dist.send(torch.zeros(1), 1)


@scenario
def a_rank_falls_silent(rank, patch):
    patch(ranks, "_SILENT_SECONDS", 0.5)
    patch(ranks, "_BEAT_SECONDS", 99 if rank == 1 else 0.02)
    tensors = stream()
    try:
        return None if rank == 1 else list(tensors)
    finally:
        dist.barrier()
        tensors.close()


@scenario
def small_shared_tensors_do_not_widen_the_read_ahead(rank, patch):
    patch(batches, "STREAM_BATCH", 1)
    patch(schedule, "READ_AHEAD", 1)
    made, empty = [], devices.empty
    patch(devices, "empty", lambda shape, *rest: made.append(len(shape) == 2) or empty(shape, *rest))
    return max(sum(made) - number for number, _ in enumerate(stream()))


@scenario
def uneven_shards_quantized_with_collectives_between(rank, patch):
    patch(quantizing, "SLAB_VALUES", 8 * 256)
    patch(batches, "STREAM_BATCH", 1)
    mine = gpuload.open(FOLDER / "uneven.safetensors").shard({"*": 0}, rank=rank, world_size=WORLD)
    return len(with_collectives_between(stream(mine, quantize="Q8_0")))


@scenario
def slices_saved_by_each_rank(rank, patch):
    mine = gpuload.open(FOLDER / "saved").shard({"w": 0}, rank=rank, world_size=WORLD)
    assert_same(load(mine)["w"], randn(4, 8, seed=rank))
    return "own values"


@scenario
def failing_too_late_to_call_a_stop_off(rank, patch):
    """Rank 1's progress function raises only once it has seen every rank come to a stop."""
    meet = ranks.Ranks.meet

    def meet_and_fail(self, meanwhile, *more, is_a_stop=False):
        def fail():
            while not self._have_all_come():
                time.sleep(0.01)
            raise TimeoutError

        if is_a_stop and rank != 1:
            time.sleep(0.3)
        meet(self, fail if is_a_stop and rank == 1 else meanwhile, *more, is_a_stop=is_a_stop)

    patch(ranks.Ranks, "meet", meet_and_fail)
    patch(batches, "STREAM_BATCH", 150_000)
    with_collectives_between(stream())


@scenario
def interrupted_between_two_broadcasts(rank, patch):
    def interrupted(*_):
        raise InterruptedError

    handler, broadcast = signal.signal(signal.SIGINT, interrupted), dist.broadcast
    if rank == 1:
        patch(dist, "broadcast", lambda *args, **more: signal.raise_signal(signal.SIGINT) or broadcast(*args, **more))
    try:
        load()
    finally:
        signal.signal(signal.SIGINT, handler)


@scenario
def a_forked_child_drops_the_stream(rank, patch):
    tensors = stream()
    if not (child := os.fork()):
        tensors.close()
        os._exit(0)
    os.waitpid(child, 0)
    return len(list(tensors))


@scenario
def other_call(rank, patch):
    dict(stream() if rank == 1 else load())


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
    nudged = DENSE["t09"].clone()
    nudged[31, 7] += 1
    write_dense(FOLDER / "nudged", DENSE | {"t09": nudged})
    write_shards(FOLDER / "experts", [{f"experts.{n}.w": randn(8, 8, seed=n)} for n in range(WORLD)])
    write_gguf(FOLDER / "m.gguf", BLOCKS)
    uneven = {f"layers.{n}.mlp.up_proj.weight": randn(9 * WORLD - 1, 256) for n in range(3)}
    save_file(uneven, FOLDER / "uneven.safetensors")
    (FOLDER / "saved").mkdir()
    for n in range(WORLD):
        where = {"DCP_SHARDING_INFO": json.dumps({"w": {"saved_offsets": [4 * n, 0]}})}
        name = f"shard-{n + 1:05}-model-00001-of-00001.safetensors"
        save_file({"w": randn(4, 8, seed=n)}, FOLDER / "saved" / name, where)
    processes = [multiprocessing.get_context("fork").Process(target=run_rank, args=[rank]) for rank in range(WORLD)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
