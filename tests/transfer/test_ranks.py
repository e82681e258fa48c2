"""`group=`, on gloo. The scenarios are in ranks_worker.py, and run one after another on the same group."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gpuload
from files import randn, write_safetensors
from gpuload.storage import local
from servers import serving

WORLDS = [("cpu", 2), ("cpu", 3), ("cpu", 4), pytest.param(("cuda", 2), marks=pytest.mark.cuda)]


@pytest.fixture(scope="module", params=WORLDS, ids=str)
def outcomes(request, tmp_path_factory):
    """For each scenario, what each rank returned or raised."""
    device, world = request.param
    folder, here = tmp_path_factory.mktemp("ranks"), Path(__file__).parent
    search = os.pathsep.join(filter(None, [str(here.parent), os.environ.get("PYTHONPATH")]))
    served = write_safetensors(folder / "served.safetensors", {f"w{n}": randn(512, 512, seed=n) for n in range(9)})
    with serving(folder) as server:
        command = [sys.executable, here / "ranks_worker.py", folder, device, str(world), server.url]
        done = subprocess.run(command, env=os.environ | {"PYTHONPATH": search}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    each = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(world)]
    by_scenario = {name: [ranks[name] for ranks in each] for name in each[0]}
    return by_scenario | {
        "device": device,
        "world": world,
        "copies served": server.bytes_served / served.stat().st_size,
    }


def test_each_byte_is_read_once(outcomes):
    world, replicas = outcomes["world"], outcomes["replicas"]
    assert sum(rank["read"] for rank in replicas) == replicas[0]["stored"]
    for rank in replicas:
        assert rank["counted"] == rank["read"] <= 1.1 / world * rank["stored"]
        assert rank["ranks"] == world


def test_each_byte_crosses_the_network_once(outcomes):
    assert max(outcomes["from_http"]) <= 1.1 / outcomes["world"]
    assert 1 <= outcomes["copies served"] <= 1.1


def test_load_into_shares_its_reads(outcomes):
    assert max(outcomes["filling_a_module"]) <= 1.1 / outcomes["world"]


def test_ranks_with_settings_of_their_own_still_share(outcomes):
    assert outcomes["settings_of_their_own"] == [outcomes["world"]] * outcomes["world"]


def test_copies_are_never_mixed(outcomes):
    world = outcomes["world"]
    assert outcomes["copies_on_each_host"] == [1] * world
    assert outcomes["files_that_differ_in_a_small_tensor"] == ["own values"] * world


@pytest.mark.parametrize(
    "layout",
    ["rows", "columns", "rows_columns_and_whole_tensors", "stages_that_share_a_tensor", "one_rank_wants_nothing"],
)
def test_each_byte_is_read_once_whatever_each_rank_wants(layout, outcomes):
    stored = outcomes["replicas"][0]["stored"]
    assert 0.999 * stored < sum(outcomes[layout]) < 1.01 * stored, outcomes[layout]


@pytest.mark.parametrize("scenario", ["scaled_shards_in_batches_that_differ", "no_memory_to_hold_what_comes"])
def test_ranks_that_cannot_keep_in_step_still_get_their_values(scenario, outcomes):
    assert outcomes[scenario] == [True] * outcomes["world"]


def test_quantized_weights_are_shared_too(outcomes):
    world = outcomes["world"]
    assert outcomes["quantized"] == [world] * world
    assert outcomes["gathered_on_the_gpu"] == [world if outcomes["device"] == "cuda" else None] * world


def test_all_ranks_yield_in_one_order(outcomes):
    orders = [order for rank in outcomes["stream_order"] for order in rank]
    assert len(orders[0]) == 14 and orders == [orders[0]] * 3 * outcomes["world"]


def test_shards_are_read_by_their_own_ranks(outcomes):
    assert outcomes["own_experts_in_files_of_their_own"] == [1] * outcomes["world"]


@pytest.mark.parametrize(
    ("scenario", "cause"),
    [
        ("failing_before", "FileNotFoundError: [Errno 2]"),
        ("failing_during", "OSError: the disk is gone"),
        ("failing_during_a_stream", "OSError: the disk is gone"),
        ("failing_in_own_shards", "OSError: the disk is gone"),
        ("failing_to_keep_the_file", "CheckpointError: "),
        ("failing_to_fit", "CheckpointError: "),
        ("cancelled", "ZeroDivisionError"),
        ("failing_too_late_to_call_a_stop_off", "TimeoutError"),
        ("interrupted_between_two_broadcasts", "InterruptedError"),
    ],
)
def test_one_ranks_error_reaches_all_with_its_cause(scenario, cause, outcomes):
    first, own, *others = outcomes[scenario]
    assert own.startswith(cause)
    assert {first, *others} == {f"RuntimeError: rank 1 of the group failed: {own}"}


def test_a_failure_does_not_pair_with_the_users_collective(outcomes):
    assert outcomes["a_failure_does_not_pair_with_the_users_collective"] == [outcomes["world"]] * outcomes["world"]


def test_a_rank_can_give_up_without_waiting_for_the_others(outcomes):
    own, *others = outcomes["cancelled_while_waiting_for_the_others"]
    assert (own, set(others)) == ("TimeoutError: ", {"RuntimeError: rank 0 of the group failed: TimeoutError: "})


@pytest.mark.parametrize(
    ("scenario", "outcome"),
    [
        ("small_shared_tensors_do_not_widen_the_read_ahead", 1),
        ("uneven_shards_quantized_with_collectives_between", 3),
        ("slices_saved_by_each_rank", "own values"),
        ("a_forked_child_drops_the_stream", 14),
    ],
)
def test_every_rank_has_this_outcome(scenario, outcome, outcomes):
    assert outcomes[scenario] == [outcome] * outcomes["world"]


def test_a_dead_rank_is_noticed(outcomes):
    first, _, *others = outcomes["a_rank_falls_silent"]
    assert all("has shown no sign of life" in outcome for outcome in (first, *others))


@pytest.mark.parametrize("scenario", ["left_early", "never_begun"])
def test_a_rank_that_leaves_a_stream_does_not_strand_the_others(scenario, outcomes):
    first, own, *others = outcomes[scenario]
    assert own is None
    assert {first, *others} == {"RuntimeError: rank 1 of the group failed: it left the stream early"}


@pytest.mark.parametrize(
    ("scenario", "message"),
    [("other_call", "must make the same call"), ("other_weights", "differs from rank 1's")],
)
def test_ranks_that_disagree_all_raise(scenario, message, outcomes):
    assert all(message in outcome for outcome in outcomes[scenario]), outcomes[scenario]


@pytest.mark.parametrize(("local_ranks", "direct"), [("1", True), ("4", False)])
def test_local_ranks_with_no_group_share_the_page_cache(local_ranks, direct, tmp_path, monkeypatch):
    opened, real = [], local.Folder.open
    monkeypatch.setenv("LOCAL_WORLD_SIZE", local_ranks)
    monkeypatch.setattr(local.Folder, "is_cached", lambda *_: False)
    monkeypatch.setattr(local.Folder, "open", lambda *args: opened.append(args[-1]) or real(*args))
    gpuload.load(write_safetensors(tmp_path / "m.safetensors", {"w": randn(4)}), "cpu")
    assert opened == [direct]


def test_a_group_must_be_a_process_group(tmp_path):
    with pytest.raises(TypeError, match="process group"):
        gpuload.load(tmp_path, group="world")


DEFAULT_GROUP = """
import torch, torch.distributed as dist
from gpuload.transfer.group.ranks import Ranks
dist.init_process_group(store=dist.HashStore(), rank=0, world_size=2)
print(Ranks(dist.group.WORLD, "cuda:1").device)
ranks = Ranks(dist.group.WORLD)
ranks.follow([torch.device("cpu"), torch.device("cuda", 1)])
print(ranks.device)
dist.group.WORLD.bound_device_id = torch.device("cuda", 1)
print(Ranks(dist.group.WORLD, "cuda").device)
"""


@pytest.mark.cuda
@pytest.mark.skipif(torch.__version__ >= "2.16", reason="torch connects NCCL at once, which a lone rank of two cannot")
def test_a_group_with_no_named_backend_exchanges_on_its_gpu(second_gpu):
    done = subprocess.run([sys.executable, "-c", DEFAULT_GROUP], capture_output=True, text=True)
    assert done.stdout.split() == ["cuda:1"] * 3, done.stderr
