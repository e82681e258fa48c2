"""Tiny checkpoints, for the tests that lay out folders as people have them."""

import pytest

import gpuload
from files import randn, write_gguf

A = {"a": randn(2, 3, seed=0)}
B = {"b": randn(2, 3, seed=1)}
C = {"c": randn(2, 3, seed=2)}
OTHER_A = {"a": randn(2, 3, seed=9)}


def refused(source, message, **options):
    with pytest.raises(gpuload.CheckpointError, match=message):
        gpuload.open(source, **options)


def write_split(folder, name="m-Q4.gguf", **options):
    """A GGUF with a part for each of A, B and C. Returns the parts."""
    write_gguf(folder / name, A | B | C, metadata={"note": "first"}, split_max_tensors=1, **options)
    return sorted(folder.glob(f"{name.removesuffix('.gguf')}-0*"))
