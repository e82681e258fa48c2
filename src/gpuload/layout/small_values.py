"""Layout reads a few bytes of some tensors, one after another. From a remote store, they are fetched together first."""

from gpuload.readers.source import Contents
from gpuload.storage.store import PAGE
from gpuload.storage.waiting import REQUESTS_AT_ONCE, concurrently

# For each kind of file, how the names of those tensors end.
_READ_BY_LAYOUT = {
    "safetensors": (".weight_shape", ".weight_g_idx", ".comfy_quant", "bitsandbytes__nf4", "bitsandbytes__fp4"),
    "gguf": (".scale",),
}


def prefetch(contents: Contents) -> None:
    """Read one byte of each page that holds such a tensor. The store or the kernel keeps it for the reads to come."""
    if contents.origin.blob.store.is_local:
        return
    endings = _READ_BY_LAYOUT[contents.origin.kind]
    wanted = [stored for name, stored in contents.tensors.items() if name.endswith(endings)]
    one_for_each_page = {(stored.blob.location, stored.offset // PAGE): stored for stored in wanted}
    concurrently(lambda stored: stored.blob.read(stored.offset, 1), list(one_for_each_page.values()), REQUESTS_AT_ONCE)
