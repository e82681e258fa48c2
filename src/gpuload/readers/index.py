"""The index of a sharded checkpoint, such as model.safetensors.index.json."""

from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from gpuload.errors import CheckpointError, file_error
from gpuload.readers.filenames import MAX_FILES
from gpuload.readers.sidecars import read_json
from gpuload.storage.store import Blob


def read_index(index: Blob) -> dict[str, str]:
    """Each tensor's name, and the path of its shard within the index's folder."""
    weight_map = _weight_map(index)
    is_table = isinstance(weight_map, dict) and all(type(shard) is str for shard in weight_map.values())
    if not is_table or not weight_map:
        raise file_error(index, "this index has no weight_map from tensor names to files; download it again")

    shards = set(weight_map.values())
    if len(shards) > MAX_FILES:
        raise file_error(index, f"it names {len(shards)} files, over the limit of {MAX_FILES}; use larger shards")
    paths = {shard: _shard_path(index, shard) for shard in shards}
    return {tensor: paths[shard] for tensor, shard in weight_map.items()}


def _weight_map(index: Blob) -> Any:
    """A user may have named any JSON file. If it is not called an index, the likely mistake is the choice of file."""
    name = index.basename.lower()
    if "index" in name and name != "model_index.json":  # that one lists a pipeline's components
        return read_json(index).get("weight_map")
    try:
        return read_json(index)["weight_map"]
    except (KeyError, CheckpointError):
        raise file_error(
            index, "this JSON file is neither weights nor an index of them; name its folder instead"
        ) from None


def _shard_path(index: Blob, shard: str) -> str:
    """With `/` between its parts. It must not lead out of the folder."""
    path = PureWindowsPath(shard)  # which knows both kinds of slash
    leaves_the_folder = path.anchor or ".." in path.parts
    if leaves_the_folder or not path.name or not shard.isprintable():
        raise file_error(index, f"the shard name '{shard}' is not a path inside the index's folder; correct the index")
    return str(PurePosixPath(shard.replace("\\", "/")))
