"""Redirects, and TLS."""

import shutil
import ssl
import subprocess

import pytest

import gpuload
from files import assert_same, randn, write_safetensors
from servers import IMPATIENT, serving

A = {"a": randn(256, 256)}
HEADER = {"client_options": {"default_headers": {"private-token": "dummy-header"}}}
SESSION = {"session_token": "dummy-session"}


@pytest.fixture
def other(server):
    """The same files on what is, by its name, another host."""
    write_safetensors(server.folder / "m.safetensors", A)
    with serving(server.folder) as other:
        other.url = other.url.replace("127.0.0.1", "localhost")
        yield other
    assert "dummy-" not in repr(other.requests)


@pytest.mark.parametrize("is_from_the_start", [True, False])
@pytest.mark.parametrize(
    ("scheme", "options"), [("http", {}), ("http", HEADER), ("s3", SESSION), ("s3", HEADER)], ids=str
)
def test_a_redirect_is_followed_without_the_secrets(scheme, options, is_from_the_start, server, other):
    def redirect(request):
        return f"{other.url}/{request.name}?its=own"

    if is_from_the_start:
        server.fault = redirect
    checkpoint = server.open(scheme, "m.safetensors", options)
    server.fault = redirect
    assert_same(gpuload.load(checkpoint, "cpu"), A)
    assert other.bytes_served >= 256 << 10


@pytest.mark.parametrize(("scheme", "options"), [("az", {}), ("gs", HEADER), ("s3", SESSION)], ids=str)
def test_a_redirect_that_would_need_the_secrets_is_refused(scheme, options, server, other):
    server.fault = lambda request: f"{other.url}/{request.name}"
    with pytest.raises(OSError, match=r"redirects to another host.*endpoint"):
        server.open(scheme, "", options)
    assert not other.requests


def test_no_secret_follows_a_redirect_through_a_proxy(server, other):
    checkpoint = server.open("http", "m.safetensors", {"client_options": {"proxy_url": server.endpoint}})
    server.reset()
    server.fail_next(f"{other.url}/m.safetensors")
    assert_same(gpuload.load(checkpoint, "cpu"), A)
    assert server.requests[1].target.startswith(other.url) and "dummy-" not in repr(server.requests[1])


def test_a_redirect_within_a_host_keeps_the_headers(server):
    write_safetensors(server.folder / "new.safetensors", A)
    server.fault = lambda request: (307, {"Location": "new.safetensors"}) if request.name[0] == "m" else None
    assert_same(gpuload.load(server.open("http", "m.safetensors", HEADER), "cpu"), A)
    assert {request.headers["private-token"] for request in server.requests} == {"dummy-header"}


def test_urls_that_work_only_once(server, other):
    server.fault = lambda request: f"{other.url}/{request.name}?ticket={len(server.requests)}"
    other.fault = lambda request: 403 if sum(past.query == request.query for past in other.requests) > 1 else None
    assert_same(gpuload.load(server.open("http", "m.safetensors"), "cpu"), A)


@pytest.mark.parametrize(
    ("location", "message"), [("m.safetensors", "more than 10 times"), ("file:///m", "no https or")]
)
def test_redirects_that_lead_nowhere(location, message, server):
    server.fault = lambda request: (302, {"Location": location})
    with pytest.raises(OSError, match=message):
        server.open("http", "m.safetensors")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls(server, other, tmp_path):
    pem, key = tmp_path / "pem", tmp_path / "key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run([*command.split(), "-out", pem, "-keyout", key], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem, key)
    trusting = {"client_options": {"root_certificate": pem.read_text()}}

    with serving(server.folder, tls=tls) as secure:
        for options in trusting, {"client_options": {"allow_invalid_certificates": True}}:
            secure.reset()
            assert_same(gpuload.load(secure.open("http", "m.safetensors", options), "cpu"), A)
            assert "object_store" in secure.requests[-1].headers["user-agent"]  # the weights went the fast way
        with pytest.raises(ConnectionError, match="CertVerification"):
            gpuload.open(f"{secure.url}/m.safetensors", storage_options=IMPATIENT)
        secure.fault = lambda request: f"{other.url}/{request.name}"
        with pytest.raises(OSError, match="redirects to what is no https URL"):
            secure.open("http", "m.safetensors", trusting)
