"""Files that any gpuload saved still open, and a file's version says truthfully which readers can open it.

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


def version_of(weight):
    _, (version, *_) = weight.__reduce_ex__(2)
    return version


@pytest.mark.parametrize(("file", "version"), [("quant_tensors_v1_schemes.pt", 1), ("quant_tensors_v2.pt", 2)])
def test_every_scheme_opens_and_is_saved_again_in_the_same_version(file, version, device):
    stored = torch.load(DATA / file, map_location=device)
    assert len(stored["packed"]) > 5
    for name, weight in stored["packed"].items():
        assert weight.device == device
        assert facts(weight) == stored["facts"][name], name
        assert facts(saved_and_loaded(weight)) == stored["facts"][name], name

        text = weight._layout.format
        assert saved.format_to_text(saved.format_from_text(text)) == text, name
        assert version_of(weight) == version, name


def test_the_latest_version_has_a_stored_file():
    assert all((DATA / f"quant_tensors_v{version}.pt").exists() for version in saved._VERSIONS)


@pytest.mark.parametrize(
    ("fields", "role", "version"),
    [
        ({}, "zeros", 1),
        ({}, "column_scales", 2),
        ({"code": "e5m2"}, "zeros", 2),
        ({"columns_divide": True}, "zeros", 2),
        ({"nested_block": 256}, "zeros", 2),
    ],
)
def test_any_one_thing_that_version_1_lacks_raises_the_version(fields, role, version):
    scheme = Scheme("int8", 8, "rows", (1, 0))._replace(**fields)
    parts = [Part("codes", "weight"), Part("scales", "scale"), Part(role, "other")]
    assert saved.version_of(scaled_format("INT8", scheme, parts)) == version


@pytest.mark.parametrize("field", Scheme._fields)
def test_no_field_of_a_scheme_is_lost(field):
    scheme = Scheme("uint", 4, "rows", (1, 32))
    other_values = {str: "other", int: 8, bool: True, tuple: (2, 64)}
    scheme = scheme._replace(**{field: other_values[type(getattr(scheme, field))]})
    format = scaled_format("INT4", scheme, [Part("codes", "weight"), Part("scales", "scale")])
    assert saved.format_from_text(saved.format_to_text(format)) == format


@pytest.mark.parametrize(("version", "format", "message"), [(3, "Q4_K", "format 3"), (1, "Q9_9", "'Q9_9' blocks")])
def test_what_a_later_gpuload_saved_is_refused(version, format, message):
    restore, (_, parts, fields, is_parameter) = pair("cpu", 2, 256)[0].__reduce_ex__(2)
    with pytest.raises(gpuload.CheckpointError, match=f"{message}, by a later gpuload; upgrade"):
        restore(version, parts, (format, *fields[1:]), is_parameter)
