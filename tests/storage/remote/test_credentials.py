"""Where credentials come from, and clients in other processes."""

import json
import os
import pickle
import subprocess
import sys

import pytest

import gpuload
from files import (
    assert_same,
    randn,
    write_safetensors,
)
from servers import IMPATIENT, serving

# Each is larger than the first request for a file.
A, B, C = ({name: randn(256, 256, seed=seed)} for seed, name in enumerate("abc"))


@pytest.fixture
def no_keys(server, monkeypatch):
    """Without keys a client asks the metadata service. These options make that the test's own server."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return {"endpoint": server.endpoint, "metadata_endpoint": server.endpoint}


def test_credentials_from_the_environment(server, monkeypatch):
    write_safetensors(server.folder / "m/model.safetensors", A)
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "from-environment")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
    assert_same(gpuload.load("s3://bucket/m", "cpu"), A)
    assert all("Credential=from-environment/" in request.headers["authorization"] for request in server.requests)


def test_credentials_from_an_aws_profile(server, no_keys, tmp_path, monkeypatch):
    pytest.importorskip("boto3")
    write_safetensors(server.folder / "m/model.safetensors", A)
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/credentials").write_text("[p]\naws_access_key_id=from-profile\naws_secret_access_key=dummy\n")
    (tmp_path / ".aws/config").write_text("[profile p]\nregion=eu-north-1\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / ".aws/credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / ".aws/config"))
    monkeypatch.setenv("AWS_PROFILE", "p")
    checkpoint = pickle.loads(pickle.dumps(gpuload.open("s3://bucket/m", storage_options=no_keys)))
    assert_same(gpuload.load(checkpoint, "cpu"), A)
    for request in server.requests:
        assert (
            "=from-profile/" in request.headers["authorization"] and "/eu-north-1/" in request.headers["authorization"]
        )


def test_no_credentials_at_all(no_keys):
    with pytest.raises(PermissionError, match=r"no credentials were found.*skip_signature"):
        gpuload.open("s3://bucket/m", storage_options=no_keys | IMPATIENT)


def test_another_process_reads_a_pickled_checkpoint_but_a_forked_one_raises(server):
    write_safetensors(server.folder / "m.safetensors", A)
    checkpoint = server.open("s3", "m.safetensors")
    assert_same(gpuload.load(pickle.loads(pickle.dumps(checkpoint)), "cpu"), A)
    script = (
        "import os, sys, gpuload\n"
        "gpuload.open(sys.argv[1])\n"
        "if os.fork():\n"
        "    os.wait()\n"
        "print(list(gpuload.open(sys.argv[1])), 'torch' in sys.modules, 'numpy' in sys.modules)"
    )
    command = [sys.executable, "-c", script, f"{server.url}/m.safetensors"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.stdout == "['a'] False False\n" and "RuntimeError: this process was forked" in done.stderr


def test_a_server_hides_the_users_own_credentials_and_metadata_service(tmp_path, monkeypatch):
    """This makes no request, so even if it fails it reaches nothing."""
    own = dict.fromkeys(["AWS_WEB_IDENTITY_TOKEN_FILE", "AZURE_CLIENT_SECRET", "GOOGLE_SERVICE_ACCOUNT"], "mine")
    for variable, value in own.items():
        monkeypatch.setenv(variable, value)
    with serving(tmp_path) as server:
        assert not own.keys() & os.environ.keys()
        for variable in "AWS_METADATA_ENDPOINT", "AZURE_MSI_ENDPOINT", "GCE_METADATA_HOST", "GCE_METADATA_IP":
            assert f"127.0.0.1:{server.server_port}" in os.environ[variable]
        for variable in "AWS_SECRET_ACCESS_KEY", "AZURE_STORAGE_SAS_KEY", "GOOGLE_BEARER_TOKEN":
            assert "dummy" in os.environ[variable]
    assert own.items() <= os.environ.items()


@pytest.mark.parametrize("status", [301, 400])
@pytest.mark.parametrize("given", [{}, {"aws_region": "us-west-2"}, {"config": {"region": "us-west-2"}}], ids=str)
def test_a_bucket_is_found_in_the_region_that_s3_names(given, status, server):
    write_safetensors(server.folder / "m/model.safetensors", A)
    elsewhere = (status, {"x-amz-bucket-region": "eu-west-1"})
    server.fault = lambda request: None if "/eu-west-1/" in request.headers.get("authorization", "") else elsewhere
    checkpoint = gpuload.open("s3://bucket/m", storage_options=given)
    server.reset()
    assert_same(gpuload.load(pickle.loads(pickle.dumps(checkpoint)), "cpu"), A)
    assert not any(map(server.fault, server.requests))


def test_workload_identity_federation(server, tmp_path, monkeypatch):
    pytest.importorskip("google.auth")
    write_safetensors(server.folder / "m/model.safetensors", A)
    (tmp_path / "token").write_text("the-pod")
    account = {"type": "external_account", "audience": "dummy", "token_url": f"{server.endpoint}/token"}
    account |= {"subject_token_type": "jwt", "credential_source": {"file": str(tmp_path / "token")}}
    (tmp_path / "account.json").write_text(json.dumps(account))
    monkeypatch.delenv("GOOGLE_BEARER_TOKEN")
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "dummy")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
    assert_same(gpuload.load("gs://bucket/m", "cpu"), A)
    assert {request.headers["authorization"] for request in server.requests} == {"Bearer for-the-pod"}


@pytest.mark.parametrize(
    ("scheme", "variable"),
    [("s3", "AWS_PROXY_URL"), ("s3", "http_proxy"), ("http", "http_proxy"), ("az", "http_proxy")],
)
def test_a_proxy_from_the_environment(scheme, variable, server, monkeypatch):
    write_safetensors(server.folder / "m.safetensors", A)
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    with serving(server.folder) as proxy:
        monkeypatch.setenv(variable, proxy.endpoint)
        os.environ["AWS_ENDPOINT_URL"] = server.endpoint
        assert_same(gpuload.load(server.open(scheme, "m.safetensors"), "cpu"), A)
        assert not server.requests and all(request.target.startswith(server.url) for request in proxy.requests)

        proxy.reset()
        monkeypatch.setenv("no_proxy", "example.invalid, 127.0.0.0/8")
        monkeypatch.setenv("AWS_PROXY_EXCLUDES", "127.0.0.0/8")
        assert_same(gpuload.load(server.open(scheme, "m.safetensors"), "cpu"), A)
        assert not proxy.requests
