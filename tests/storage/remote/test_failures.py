"""A request that keeps failing says how, and shows no secret."""

import logging
import traceback
from pathlib import Path

import pytest

import gpuload
from files import (
    randn,
    write_safetensors,
)
from gpuload.checkpoint import tensors_of
from gpuload.storage.urls import without_secrets
from servers import SCHEMES

# Each is larger than the first request for a file.
A, B, C = ({name: randn(256, 256, seed=seed)} for seed, name in enumerate("abc"))


def assert_no_secret(error):
    assert error.__cause__ is None
    while error is not None:
        assert "dummy-" not in "".join(traceback.format_exception_only(error))
        error = error.__context__


LASTING_FAULTS = {
    404: (FileNotFoundError, "no such object"),
    403: (PermissionError, "refused access"),
    401: (PermissionError, "refused access"),
    429: (OSError, "limiting the rate"),
    503: (OSError, "keeps failing"),
    "stall": (TimeoutError, "timed out"),
    "cut": (ConnectionError, "keeps breaking"),
    "ignore range": (OSError, "ignores Range"),
}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("fault", LASTING_FAULTS)
def test_lasting_faults_say_which_and_keep_secrets(fault, scheme, server, caplog):
    caplog.set_level(logging.DEBUG)
    kind, message = LASTING_FAULTS[fault]
    write_safetensors(server.folder / "m.safetensors", A)
    hasty = {}
    if fault == "stall":
        hasty = {"client_options": {"read_timeout": "500ms"}, "retry_config": {"max_retries": 0}}
    checkpoint = server.open(scheme, "m.safetensors", storage_options=hasty)
    server.fault = lambda request: fault
    for action in (
        lambda: gpuload.load(checkpoint, "cpu"),
        lambda: server.open(scheme, "m.safetensors", storage_options=hasty),
    ):
        with pytest.raises(kind, match=f"/m.safetensors: .*{message}") as caught:
            action()
        assert_no_secret(caught.value)
    assert "dummy-" not in caplog.text + repr(tensors_of(checkpoint)["a"].pieces) + repr(vars(checkpoint))


def test_a_closed_port(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(ConnectionError, match="ConnectionRefused") as caught:
        server.open("http", "m.safetensors")
    assert_no_secret(caught.value)


def test_a_bucket_that_does_not_say_its_region(server):
    server.fault = lambda request: 301
    with pytest.raises(OSError, match="set AWS_REGION"):
        server.open("s3", "m")


def test_a_listed_name_stays_text_in_an_error(server):
    write_safetensors(server.folder / "\x9b31m\u202e.safetensors", A)
    server.fault = lambda request: 403 if request.name else None
    with pytest.raises(PermissionError) as caught:
        server.open("s3", "")
    assert str(caught.value).startswith(r"s3://bucket/\x9b31m\u202e.safetensors: ")


@pytest.mark.parametrize("mangle", [Path, " {}".format, '"{}"'.format, "./{}".format, lambda url: Path(url).absolute()])
@pytest.mark.parametrize("login", ["me:dummy-secret", "dummy-token", "me:dummy-/?x"])
def test_a_url_that_became_a_path_shows_no_secret(login, mangle, server):
    source = mangle(f"{server.url}/m.safetensors?signature=dummy-query".replace("//", f"//{login}@"))
    for given in source, [source]:
        with pytest.raises(ValueError, match=r"/bucket/m\.safetensors' is neither a path here nor a URL") as caught:
            gpuload.open(given)
        assert_no_secret(caught.value)
    assert not server.requests


@pytest.mark.parametrize("text", ["what?/a@b.gguf", "hf://org/name@main/m.gguf", "http://127.0.0.1:80/a@b"])
def test_what_is_no_secret_is_shown(text):
    assert without_secrets(text) == text
