"""Redirects, and TLS."""

import base64
import http.client
import shutil
import ssl
import subprocess
from unittest import mock
from urllib.parse import urlsplit

import obstore.store
import pytest

import gpuload
from files import assert_same, randn, write_safetensors
from gpuload.storage.remote.failures import GATE_REFUSES
from servers import IMPATIENT, SCHEMES, serving

A = {"a": randn(256, 256)}
HEADER = {"client_options": {"default_headers": {"private-token": "dummy-header"}}}
SESSION = {"session_token": "dummy-session"}
PROXY_LOGIN = "Basic " + base64.b64encode(b"user:password").decode()


@pytest.fixture
def other(server):
    """The same files on another port of the same host. It must see no secret."""
    write_safetensors(server.folder / "m.safetensors", A)
    with serving(server.folder) as other:
        yield other
    assert "dummy-" not in repr(other.requests)


def through(proxy, options=None):
    """The options, with a proxy that wants a login."""
    proxy_url = proxy.endpoint.replace("//", "//user:password@")
    client_options = (options or {}).get("client_options", {}) | {"proxy_url": proxy_url}
    return (options or {}) | {"client_options": client_options}


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
@pytest.mark.parametrize("is_from_the_start", [True, False])
@pytest.mark.parametrize(
    ("scheme", "options"), [("http", {}), ("http", HEADER), ("s3", SESSION), ("s3", HEADER)], ids=str
)
def test_a_redirect_is_followed_without_the_secrets(scheme, options, is_from_the_start, host, server, other):
    def redirect(request):
        return f"http://{host}:{other.server_port}/bucket/{request.name}?its=own"

    if is_from_the_start:
        server.fault = redirect
    checkpoint = server.open(scheme, "m.safetensors", options)
    server.fault = redirect
    assert_same(gpuload.load(checkpoint, "cpu"), A)
    assert other.bytes_served >= 256 << 10


def test_a_login_does_not_come_back_at_the_second_redirect(server, other):
    """obstore drops `Authorization` only for the one request that changes the origin."""
    login = {"client_options": {"default_headers": {"authorization": "Bearer dummy-token"}}}
    checkpoint = gpuload.open(f"{server.url}/m.safetensors", storage_options=login)
    server.fault = lambda request: f"{other.url}/first"
    other.fault = lambda request: f"{other.url}/m.safetensors" if request.name == "first" else None
    assert_same(gpuload.load(checkpoint, "cpu"), A)


@pytest.mark.parametrize("key", ["", "m.safetensors"])
@pytest.mark.parametrize("has_proxy", [False, True])
@pytest.mark.parametrize("origin", ["http://localhost:{other}", "http://a.localhost:{own}", "https://localhost:{own}"])
@pytest.mark.parametrize(("scheme", "options"), [("az", {}), ("gs", {}), ("s3", SESSION)], ids=str)
def test_a_redirect_that_would_need_the_secrets_is_refused(scheme, options, origin, has_proxy, key, server, other):
    if scheme == "s3" and key:
        key = "folder/"  # its reads are followed, through presigned URLs
    endpoint = f"http://localhost:{server.server_port}"
    options = options | {"base_url" if scheme == "gs" else "endpoint": endpoint}
    target = origin.format(own=server.server_port, other=other.server_port)
    server.fault = lambda request: f"{target}/bucket/{request.name}"
    with pytest.raises(OSError, match=r"redirects to another host.*endpoint"):
        server.open(scheme, key, through(server, options) if has_proxy else options)
    assert len(server.requests) == 1 and not other.requests


@pytest.mark.parametrize(("scheme", "options"), [("http", HEADER), ("s3", SESSION)], ids=str)
def test_no_secret_follows_a_redirect_through_a_proxy(scheme, options, server, other):
    checkpoint = server.open(scheme, "m.safetensors", through(server, options))
    server.fault = lambda request: None if request.target.startswith(other.url) else f"{other.url}/m.safetensors"
    assert_same(gpuload.load(checkpoint, "cpu"), A)
    passed_on = [request for request in server.requests if request.target.startswith(other.url)]
    assert passed_on and "dummy-" not in repr(passed_on)
    assert {request.headers["proxy-authorization"] for request in server.requests} == {PROXY_LOGIN}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_server_sees_nothing_of_the_gate(scheme, server):
    write_safetensors(server.folder / "m.safetensors", A)
    checkpoint = server.open(scheme, "m.safetensors", HEADER)
    for _ in range(2):  # the second uses the same connection
        assert_same(gpuload.load(checkpoint, "cpu"), A)
    for request in server.requests:
        assert request.target.startswith("/bucket/") and "proxy-authorization" not in request.headers


def test_the_gate_serves_no_other_program(server, other):
    with mock.patch.object(obstore.store, "from_url", wraps=obstore.store.from_url) as from_url:
        checkpoint = server.open("az", "m.safetensors")
    gate = urlsplit(from_url.call_args.kwargs["client_options"]["proxy_url"])
    server.reset()
    connection = http.client.HTTPConnection("127.0.0.1", gate.port)
    connection.request("GET", f"{server.url}/m.safetensors", headers={"proxy-authorization": PROXY_LOGIN})
    with connection.getresponse() as response:
        assert response.status == GATE_REFUSES and not server.requests
    assert_same(gpuload.load(checkpoint, "cpu"), A)


def test_the_login_for_an_https_proxy_is_not_sent_without_tls(server, other):
    options = {"client_options": {"proxy_url": other.endpoint.replace("http://", "https://user:dummy-password@")}}
    with pytest.raises(OSError, match="needs an http:// proxy"):
        server.open("http", "m.safetensors", options)
    assert not other.requests and not server.requests


def test_a_closed_port_behind_the_gate_fails_soon(server, clock):
    server.shutdown()
    server.server_close()
    with pytest.raises(ConnectionError, match="no connection could be made"):
        gpuload.open("az://bucket/m.safetensors", storage_options={"account_name": "dummy"})
    assert clock.now < 1


def test_a_connection_that_the_server_closed_while_idle_costs_no_retry(server, monkeypatch):
    write_safetensors(server.folder / "m.safetensors", A)
    monkeypatch.setattr(server.RequestHandlerClass, "handle", server.RequestHandlerClass.handle_one_request)
    checkpoint = server.open("http", "m.safetensors", {"retry_config": {"max_retries": 0}})
    assert list(checkpoint) == ["a"] and len(server.requests) > 1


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
        for scheme in SCHEMES:
            secure.reset()
            server.reset()
            assert_same(gpuload.load(secure.open(scheme, "m.safetensors", through(server, trusting)), "cpu"), A)
            assert "object_store" in secure.requests[-1].headers["user-agent"]
            tunnels = {(request.method, request.headers["proxy-authorization"]) for request in server.requests}
            assert tunnels == {("CONNECT", PROXY_LOGIN)}
        server.fault = lambda request: 407
        with pytest.raises(ConnectionError, match="any proxy and its login"):
            secure.open("az", "m.safetensors", through(server, trusting))
        with serving(server.folder, tls=tls) as second:
            secure.fault = lambda request: f"{second.url}/{request.name}"
            with pytest.raises(OSError, match="redirects to another host"):
                secure.open("az", "m.safetensors", trusting)
            assert not second.requests
        with pytest.raises(ConnectionError, match="CertVerification"):
            gpuload.open(f"{secure.url}/m.safetensors", storage_options=IMPATIENT)
        secure.fault = lambda request: f"{other.url}/{request.name}"
        with pytest.raises(OSError, match="redirects to what is no https URL"):
            secure.open("http", "m.safetensors", trusting)
