"""A loopback server for a folder. It speaks HTTP ranges, and enough of S3, GCS, Azure and the Hub to list and fetch."""

import contextlib
import email.utils
import hashlib
import json
import os
import select
import socket
import threading
import time
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from unittest import mock
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import gpuload

BUCKET = "bucket"
REPO = "org/name"
SCHEMES = ["s3", "gs", "az", "http"]

_MOMENT = timedelta(milliseconds=1)
# storage_options with which a lasting fault is reported at once.
IMPATIENT = {
    "retry_config": {"max_retries": 2, "backoff": {"init_backoff": _MOMENT, "max_backoff": _MOMENT * 2, "base": 2}}
}
_BURST = 256 << 10  # bytes that are sent between two looks at the clock


class Request(NamedTuple):
    method: str
    name: str  # the file, or "" for a listing
    range: tuple[int, int] | None  # start and stop
    query: dict
    headers: dict  # in lower case
    target: str  # the path and the query, as they were sent


class Server(ThreadingHTTPServer):
    """`fault(request)` may return a status to answer with, alone or with headers, a URL to redirect to, "cut",
    "stall", "drip" or "ignore range".
    """

    request_queue_size = 256

    def __init__(self, folder, delay=0.0, bytes_per_second=None, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.folder = Path(folder)
        self.delay = delay  # before each response
        self.bytes_per_second = bytes_per_second  # of each connection
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.url = f"{self.endpoint}/{BUCKET}"
        self.s3_options = {
            "endpoint": self.endpoint,
            "region": "us-east-1",
            "access_key_id": "dummy-key",
            "secret_access_key": "dummy-secret",
        }
        self.revisions = {"main": "a" * 40}  # the Hub's branches
        self.commits = {"a" * 40: self.folder}
        self.validators = {"ETag": '"{}"', "Last-Modified": "{}"}  # the headers that tell a file's version
        self.odd_keys = []  # listed, though no file can have such a name
        self.honours_if_match = True
        self.fault = lambda request: None
        self.requests = []
        self.body_sizes = []
        self.stopping = threading.Event()
        self.hung_up = threading.Event()  # a client has dropped a request that stalled or dripped

    @property
    def bytes_served(self):
        """Of files, not of listings."""
        return sum(self.body_sizes)

    def reset(self):
        self.requests.clear()
        self.body_sizes.clear()

    def fail_next(self, *faults):
        """The next requests get these faults, in turn."""
        remaining = iter(faults)
        self.fault = lambda request: next(remaining, None)

    def open(self, scheme, key, storage_options=None, **options):
        """`gpuload.open` on this server, with dummy credentials of the scheme's own kind."""
        credentials = {
            "s3": self.s3_options,
            "gs": {"base_url": self.endpoint, "bearer_token": "dummy-secret"},
            "az": {"endpoint": self.endpoint, "account_name": "dummy", "sas_key": "sig=dummy-secret"},
            "http": {},
        }
        url = f"{self.url}/{key}?signature=dummy-secret" if scheme == "http" else f"{scheme}://{BUCKET}/{key}"
        return gpuload.open(url, storage_options=credentials[scheme] | IMPATIENT | (storage_options or {}), **options)

    def handle_error(self, request, client_address):
        """Clients hang up whenever they like."""


@contextlib.contextmanager
def serving(folder, **options):
    """Run a server. Meanwhile no cloud's client, in this process or a child, looks elsewhere for credentials."""
    server = Server(folder, **options)
    threading.Thread(target=server.serve_forever, args=[0.002], daemon=True).start()
    try:
        with confined_to(server.endpoint):
            yield server
    finally:
        server.stopping.set()
        server.shutdown()
        server.server_close()


@contextlib.contextmanager
def confined_to(endpoint):
    """Replace the user's cloud settings with dummy credentials, and with this endpoint for every service.

    A client that is given no credentials asks the machine's metadata service, which on a cloud gives it real ones.
    So the endpoint stands in for that service too.
    """
    host = urlsplit(endpoint).netloc
    settings = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_METADATA_ENDPOINT": endpoint,  # obstore's
        "AWS_EC2_METADATA_DISABLED": "true",  # that of Amazon's own libraries
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AZURE_STORAGE_ENDPOINT": endpoint,
        "AZURE_STORAGE_SAS_KEY": "sig=dummy-secret",
        "AZURE_MSI_ENDPOINT": f"{endpoint}/metadata/identity/oauth2/token",
        "GOOGLE_BASE_URL": endpoint,
        "GOOGLE_BEARER_TOKEN": "dummy-secret",
        "GCE_METADATA_HOST": host,
        "GCE_METADATA_IP": host,
    }
    clouds = ("AWS_", "AZURE_", "GOOGLE_", "GCE_", "SERVICE_ACCOUNT", "IDENTITY_", "MSI_")
    others = {name: value for name, value in os.environ.items() if not name.startswith(clouds)}
    with mock.patch.dict(os.environ, others | settings, clear=True):
        yield


def _files(folder):
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def _version(path):
    status = path.stat()
    return hashlib.sha1(f"{status.st_ino} {status.st_size} {status.st_ctime_ns}".encode()).hexdigest()


def _route(path):
    """The Hub's repository and revision, or None for a bucket, and the file's name, or "" for a listing."""
    top, _, rest = path.lstrip("/").partition("/")
    if top == BUCKET:
        return None, None, unquote(rest)
    if top == "api":
        repo, _, revision = rest.removeprefix("models/").partition("/revision/")
        return repo, unquote(revision), ""
    repo, _, rest = path.lstrip("/").partition("/resolve/")
    revision, _, name = rest.partition("/")
    return repo, unquote(revision), unquote(name)


def _span(headers):
    if "range" not in headers:
        return None
    first, last = headers["range"].removeprefix("bytes=").split("-")
    return int(first), int(last or 1 << 62) + 1


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.commit = None
        url = urlsplit(self.path)
        repo, revision, name = _route(url.path)
        headers = {key.lower(): value for key, value in self.headers.items()}
        request = Request(self.command, name, _span(headers), dict(parse_qsl(url.query)), headers, self.path)
        self.server.requests.append(request)
        time.sleep(self.server.delay)

        fault = self.server.fault(request)
        if fault == "stall":
            self.linger(b"")
        elif isinstance(fault, tuple):
            self.reply(fault[0], headers=fault[1])
        elif isinstance(fault, int):  # like S3, it quotes the request
            self.reply(fault, f"<Error><Message>{self.path} {headers}</Message></Error>".encode())
        elif fault and "://" in fault:
            self.reply(302, headers={"Location": fault})
        elif repo is not None:
            self.hub(repo, revision or "main", request, fault)
        elif name:
            self.file(self.server.folder / name, request, fault)
        else:
            self.listing(request.query)

    do_HEAD = do_GET

    def do_POST(self):
        """An exchange of tokens, as for Google's Workload Identity Federation."""
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        self.commit = None
        self.reply(200, json.dumps({"access_token": f"for-{form['subject_token']}", "expires_in": 3600}).encode())

    def do_CONNECT(self):
        """As a proxy, open a tunnel to another of these servers."""
        headers = {key.lower(): value for key, value in self.headers.items()}
        request = Request(self.command, "", None, {}, headers, self.path)
        self.server.requests.append(request)
        self.commit = None
        self.close_connection = True
        if status := self.server.fault(request):
            return self.reply(status)
        with socket.create_connection(("127.0.0.1", urlsplit(f"//{self.path}").port)) as far:
            self.reply(200)
            sinks = {far: self.connection, self.connection: far}
            while chunk := (source := select.select(sinks, [], [])[0][0]).recv(_BURST):
                sinks[source].sendall(chunk)

    def linger(self, drop):
        """Send a drop now and then, until the client hangs up."""
        self.close_connection = True
        while not self.server.stopping.is_set():
            if select.select([self.connection], [], [], 0.02)[0]:
                return self.server.hung_up.set()
            self.wfile.write(drop)

    def begin(self, status, length, headers):
        self.send_response(status)
        self.send_header("Content-Length", length)
        if self.commit:
            self.send_header("X-Repo-Commit", self.commit)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()

    def reply(self, status, body=b"", headers=None):
        self.begin(status, len(body), headers or {})
        if self.command != "HEAD":
            self.wfile.write(body)

    def hub(self, repo, revision, request, fault):
        commit = self.server.revisions.get(revision, revision)
        if repo != REPO:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if commit not in self.server.commits:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        self.commit = commit
        folder = self.server.commits[commit]
        if request.name:
            return self.file(folder / request.name, request, fault)
        siblings = [{"rfilename": name} for name in _files(folder)]
        return self.reply(200, json.dumps({"id": REPO, "sha": commit, "siblings": siblings}).encode())

    def listing(self, query):
        prefix = query.get("prefix", "")
        keys = _files(self.server.folder) | dict.fromkeys(self.server.odd_keys, self.server.folder)
        files = {name: path for name, path in keys.items() if name.startswith(prefix)}
        below = {name: name.removeprefix(prefix) for name in files}
        folders = sorted({escape(prefix + rest.partition("/")[0]) for rest in below.values() if "/" in rest})
        sizes = {escape(name): files[name].stat().st_size for name, rest in below.items() if "/" not in rest}
        if query.get("comp") == "list":  # Azure
            facts = "<Last-Modified>Thu, 01 Jan 2026 00:00:00 GMT</Last-Modified><Content-Type>a/b</Content-Type>"
            entries = [f"<BlobPrefix><Name>{folder}/</Name></BlobPrefix>" for folder in folders]
            for name, size in sizes.items():
                properties = f"<Properties>{facts}<Content-Length>{size}</Content-Length></Properties>"
                entries.append(f"<Blob><Name>{name}</Name>{properties}</Blob>")
            body = f"<EnumerationResults><Blobs>{''.join(entries)}</Blobs></EnumerationResults>"
        else:
            facts = "<LastModified>2026-01-01T00:00:00.000Z</LastModified>"
            entries = [f"<Contents><Key>{n}</Key><Size>{size}</Size>{facts}</Contents>" for n, size in sizes.items()]
            entries += [f"<CommonPrefixes><Prefix>{folder}/</Prefix></CommonPrefixes>" for folder in folders]
            body = f"<ListBucketResult>{''.join(entries)}</ListBucketResult>"
        self.reply(200, body.encode())

    def file(self, path, request, fault):
        if not path.is_file():
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        size = path.stat().st_size
        values = {"ETag": _version(path), "Last-Modified": email.utils.formatdate(path.stat().st_mtime, usegmt=True)}
        headers = {key: form.format(values[key]) for key, form in self.server.validators.items()}
        wanted = request.headers.get("if-match")
        if self.server.honours_if_match and wanted and (wanted != headers.get("ETag") or wanted.startswith("W/")):
            return self.reply(412)

        status, start, stop = 200, 0, size
        if request.range and fault != "ignore range":
            status, start, stop = 206, request.range[0], min(request.range[1], size)
            if start >= size:
                return self.reply(416)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        self.begin(status, stop - start, headers)
        if fault == "drip":
            return self.linger(b"\0")
        if fault == "cut":
            stop = (start + stop) // 2
            self.close_connection = True
        if self.command == "GET":
            self.server.body_sizes.append(stop - start)
            self.send_range(path, start, stop)

    def send_range(self, path, start, stop):
        began = time.perf_counter()
        with open(path, "rb") as file:
            for offset in range(start, stop, _BURST):
                end = min(offset + _BURST, stop)
                if self.server.bytes_per_second:
                    due = began + (end - start) / self.server.bytes_per_second
                    time.sleep(max(due - time.perf_counter(), 0))
                self.connection.sendfile(file, offset, end - offset)
