"""Layout reads a few bytes of some tensors, one after another. From a remote store, they are fetched together first."""

from gpuload.readers.source import Contents
from gpuload.storage.store import PAGE
from gpuload.storage.waiting import concurrently

# For each kind of file, how the names of those tensors end.
_READ_BY_LAYOUT = {
    "safetensors": (".weight_shape", ".weight_g_idx", ".comfy_quant", "bitsandbytes__nf4", "bitsandbytes__fp4"),
    "gguf": (".scale",),
}


def prefetch(contents: Contents) -> None:
    """Read one byte of each page that holds such a tensor. A remote store keeps the page for the reads to come."""
    at_once = contents.origin.blob.store.tuning.headers_at_once
    if at_once == 1:  # as for local files, where it would gain nothing
        return
    endings = _READ_BY_LAYOUT[contents.origin.kind]
    wanted = [stored for name, stored in contents.tensors.items() if name.endswith(endings)]
    one_for_each_page = {(stored.blob.location, stored.offset // PAGE): stored for stored in wanted}
    concurrently(lambda stored: stored.blob.read(stored.offset, 1), list(one_for_each_page.values()), at_once)
