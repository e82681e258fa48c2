"""Files that any gpuload saved still open.

Each stored file was written by code whose highest version was the one in its name. Never write one again.
"""

import hashlib
from pathlib import Path

import pytest
import torch

import gpuload
from files import assert_same
from gpuload.formats import Part, Scheme, scaled_format
from gpuload.quant import saved
from gpuload.quant.geometry import Layout
from gpuload.quant.packed import format_from_json, format_to_json
from quant.weights import pair, saved_and_loaded

DATA = Path(__file__).parents[1] / "data"


def test_files_saved_in_format_1_still_open():
    saved = torch.load(DATA / "quant_tensors_v1.pt")
    assert {name: t.format for name, t in saved["packed"].items()} == {
        "blocks": "Q4_0",
        "view": "Q4_0",
        "scaled": "FP8",
    }
    assert_same(saved["packed"], saved["dense"])


def facts(weight):
    """What a stored file records of each weight, as its writer saw it."""
    values = weight.dequantize(torch.float32).cpu()
    return {
        "format": weight.format,
        "shape": tuple(weight.shape),
        "dtype": weight.dtype,
        "is_parameter": isinstance(weight, torch.nn.Parameter),
        "sha256": hashlib.sha256(values.numpy().tobytes()).hexdigest(),
    }


@pytest.mark.parametrize("file", ["quant_tensors_v1_schemes.pt", "quant_tensors_v2.pt"])
def test_every_scheme_opens_and_can_be_saved_again(file, device):
    stored = torch.load(DATA / file, map_location=device)
    assert len(stored["packed"]) > 5
    for name, weight in stored["packed"].items():
        assert weight.device == device
        assert facts(weight) == stored["facts"][name], name
        assert facts(saved_and_loaded(weight)) == stored["facts"][name], name


def test_every_version_has_a_stored_file():
    assert all((DATA / f"quant_tensors_v{version}.pt").exists() for version in range(1, saved.VERSION + 1))


@pytest.mark.parametrize("field", Scheme._fields)
def test_no_field_of_a_scheme_is_lost(field):
    scheme = Scheme("uint", 4, "rows", (1, 32))
    other_values = {str: "other", int: 8, bool: True, tuple: (2, 64)}
    scheme = scheme._replace(**{field: other_values[type(getattr(scheme, field))]})
    format = scaled_format("INT4", scheme, [Part("codes", "weight"), Part("scales", "scale")])
    layout = Layout(format, (8, 32), False, (8, 32), (32, 1), 0, torch.float32)
    assert saved.read(saved.VERSION, saved.write(layout)) == layout
    assert format_from_json(format_to_json(format)) == format  # as custom ops take it


@pytest.mark.parametrize(("version", "format", "message"), [(3, "Q4_K", "format 3"), (1, "Q9_9", "'Q9_9' blocks")])
def test_what_a_later_gpuload_saved_is_refused(version, format, message):
    restore, (_, parts, fields, is_parameter) = pair("cpu", 2, 256)[0].__reduce_ex__(2)
    with pytest.raises(gpuload.CheckpointError, match=f"{message}, by a later gpuload; upgrade"):
        restore(version, parts, (format, *fields[1:]), is_parameter)
