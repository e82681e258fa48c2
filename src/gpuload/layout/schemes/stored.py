"""Look at a stored tensor before it is laid out: see its bytes in another shape, or read a tiny one now."""

import json

from gpuload import lazy
from gpuload.formats import DENSE
from gpuload.layout.schemes.layer import Config, UnsupportedError
from gpuload.lazy import Lazy, Stored

_MOST_BYTES = 1 << 16  # in a tensor that is read while a checkpoint is opened


def stored_of(tensor: Lazy) -> Stored:
    """The header's entry for a tensor that is still whole."""
    return tensor.pieces[0].stored[0]


def reshaped(tensor: Lazy, shape: tuple[int, ...], format: str | None = None) -> Lazy:
    """A stored tensor's bytes in another shape, and perhaps another dtype."""
    stored = stored_of(tensor)._replace(shape=shape)
    if format:
        stored = stored._replace(format=DENSE[format])
    return lazy.from_stored(stored)


def read_bytes(tensor: Lazy) -> bytes:
    stored = stored_of(tensor)
    if tensor.nbytes > _MOST_BYTES:
        raise UnsupportedError(f"its part '{stored.name}' has {tensor.nbytes} bytes, which is far too many")
    return stored.blob.read(stored.offset, tensor.nbytes)


def read_json(tensor: Lazy) -> Config:
    """The JSON object whose text a tensor of bytes holds."""
    content = json.loads(read_bytes(tensor))
    if not isinstance(content, dict):
        raise UnsupportedError(f"its part '{stored_of(tensor).name}' is not a JSON object")
    return content
