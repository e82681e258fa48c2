"""Folders that torch.distributed.checkpoint wrote from several ranks."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.checkpoint import HuggingFaceStorageWriter
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

import gpuload
from files import assert_same, randn, write_json

WHOLE = {
    "rows": randn(5, 4),
    "columns": randn(3, 8, seed=1),
    "grid": randn(4, 6, seed=2),
    "short": randn(2, seed=3),
    "replicated": torch.tensor(7),
    "experts.0.w": randn(4, 2, seed=4),
    "experts.1.w": randn(4, 2, seed=5),
}


def boxes_of_rank(rank):
    """Name to corner and values, for four ranks."""
    two_rows = min(2 * rank, 5)
    row, column = rank // 2 * 2, rank % 2 * 3
    boxes = {
        "rows": ((two_rows, 0), WHOLE["rows"][two_rows : two_rows + 2]),
        "columns": ((0, 2 * rank), WHOLE["columns"][:, 2 * rank : 2 * rank + 2]),
        "grid": ((row, column), WHOLE["grid"][row : row + 2, column : column + 3]),
        "short": ((min(rank, 2),), WHOLE["short"][rank : rank + 1]),
    }
    boxes |= {name: ((rank, 0), WHOLE[name][rank : rank + 1]) for name in ("experts.0.w", "experts.1.w")}
    return boxes | ({"replicated": ((), WHOLE["replicated"])} if rank == 2 else {})


@pytest.fixture
def folder(tmp_path):
    """Written by torch's own writer, one rank after another."""
    parts = {name: 1 + number % 2 for number, name in enumerate(WHOLE)}
    writer = HuggingFaceStorageWriter(str(tmp_path), fqn_to_index_mapping=parts, save_distributed=True)
    boxes = [boxes_of_rank(rank) for rank in range(4)]
    plans = []
    for held in boxes:
        items = []
        for name, (corner, values) in held.items():
            chunk = ChunkStorageMetadata(torch.Size(corner), values.shape)
            data = TensorWriteData(chunk, TensorProperties(values.dtype), WHOLE[name].shape)
            items.append(WriteItem(MetadataIndex(name, corner), WriteItemType.SHARD, tensor_data=data))
        plans.append(SavePlan(items))
    for held, plan in zip(boxes, writer.prepare_global_plan(plans), strict=True):

        class Planner:
            def resolve_data(self, item, held=held):
                return held[item.index.fqn][1].clone(memory_format=torch.contiguous_format)

        writer.write_data(plan, Planner()).wait()
    return tmp_path


@pytest.mark.filterwarnings("error")
def test_slices_are_joined(folder, device):
    for source in folder, sorted(folder.glob("*.safetensors")):
        assert_same(gpuload.load(source, device, names="stored"), WHOLE)
    checkpoint = gpuload.open(folder)
    stacked = torch.stack([WHOLE["experts.0.w"], WHOLE["experts.1.w"]])
    assert_same(gpuload.load(checkpoint, device, torch.float16)["experts.w"], stacked.half())
    third = checkpoint.select("grid", "columns").shard({"*": 1}, rank=1, world_size=3)
    assert_same(gpuload.load(third, device), {"grid": WHOLE["grid"][:, 2:4], "columns": WHOLE["columns"][:, 3:6]})


@pytest.mark.parametrize(("ranks", "rows"), [("1", slice(0, 2)), ("2", slice(2, 4)), ("12", slice(0, 4))])
def test_naming_some_ranks_warns(ranks, rows, folder):
    with pytest.warns(UserWarning, match="only slices; name the folder"):
        weights = gpuload.load(sorted(folder.glob(f"shard-0000[{ranks}]-*")), "cpu")
    assert_same(weights["rows"], WHOLE["rows"][rows])


@pytest.mark.parametrize("lost", ["shard-00001-*", "shard-00002-*", "shard-00004-*", "*-00002-of-*"])
def test_missing_files_are_refused(lost, folder):
    for path in folder.glob(lost):
        path.unlink()
    with pytest.raises(gpuload.CheckpointError, match=r"(is missing|no rank's).*files of every rank"):
        gpuload.open(folder)


@pytest.mark.parametrize(
    ("offsets", "values", "message"),
    [
        ([4, 0], randn(1, 4), "overlaps"),
        ([3, 0], randn(2, 4), "overlap"),
        ([2**70, 0], randn(1, 4), "missing"),
        ([5, 0], randn(1, 4).half(), "dtype or shape"),
        ([5], randn(1, 4), "does not say where"),
        ([5.0, 0], randn(1, 4), "does not say where"),
    ],
)
def test_a_stale_or_damaged_file_is_refused(offsets, values, message, folder):
    metadata = {"DCP_SHARDING_INFO": json.dumps({"rows": {"saved_offsets": offsets}})}
    save_file({"rows": values}, folder / "shard-00005-model-00001-of-00002.safetensors", metadata)
    with pytest.raises(gpuload.CheckpointError, match=f"'rows'.*{message}"):
        gpuload.open(folder)


def test_quantized_slices_are_refused(folder):
    write_json(folder / "config.json", {"quantization_config": {"quant_method": "fp8"}})
    with pytest.raises(gpuload.CheckpointError, match="merge them first"):
        gpuload.open(folder)
