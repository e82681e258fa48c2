"""A loopback server for a folder. It speaks HTTP ranges, and enough of S3, GCS, Azure and the Hub to list and fetch."""

import contextlib
import email.utils
import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

BUCKET = "bucket"
REPO = "org/name"
_BURST = 256 << 10


class Request(NamedTuple):
    method: str
    name: str  # the file, or "" for a listing
    range: tuple[int, int] | None  # start and stop
    query: dict
    headers: dict  # in lower case


class Server(ThreadingHTTPServer):
    """`fault(request)` may return a status to answer with, a URL to redirect to, "cut", "stall" or "ignore range"."""

    request_queue_size = 256

    def __init__(self, folder, delay=0.0, bytes_per_second=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = Path(folder)
        self.delay = delay  # before each response
        self.bytes_per_second = bytes_per_second  # of each connection
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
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
        self.honours_if_match = True
        self.fault = lambda request: None
        self.requests = []
        self.body_sizes = []
        self.stopping = threading.Event()

    @property
    def bytes_served(self):
        """Of files, not of listings."""
        return sum(self.body_sizes)

    def reset(self):
        self.requests.clear()
        self.body_sizes.clear()

    def handle_error(self, request, client_address):
        """Clients hang up whenever they like."""


@contextlib.contextmanager
def serving(folder, **options):
    server = Server(folder, **options)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.stopping.set()
        server.shutdown()
        server.server_close()


def _files(folder):
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def _version(path):
    status = path.stat()
    return hashlib.sha1(f"{status.st_ino} {status.st_size} {status.st_ctime_ns}".encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        top, _, name = unquote(url.path).lstrip("/").partition("/")
        self.commit = None
        revision = None
        if top == "api":
            repo, _, revision = name.removeprefix("models/").partition("/revision/")
            name = ""
        elif top != BUCKET:
            repo, _, rest = url.path.lstrip("/").partition("/resolve/")
            revision, _, name = rest.partition("/")
            revision, name = unquote(revision), unquote(name)

        headers = {key.lower(): value for key, value in self.headers.items()}
        span = None
        if "range" in headers:
            first, last = headers["range"].removeprefix("bytes=").split("-")
            span = int(first), int(last or 1 << 62) + 1
        request = Request(self.command, name, span, dict(parse_qsl(url.query)), headers)
        self.server.requests.append(request)
        time.sleep(self.server.delay)

        fault = self.server.fault(request)
        if fault == "stall":
            self.server.stopping.wait()
        elif isinstance(fault, int):  # like S3, it quotes the request
            self.reply(fault, f"<Error><Message>{self.path} {headers}</Message></Error>".encode())
        elif fault and "://" in fault:
            self.reply(302, headers={"Location": fault})
        elif revision is not None:
            self.hub(repo, revision or "main", request, fault)
        elif name:
            self.file(self.server.folder / name, request, fault)
        else:
            self.listing(request.query)

    do_HEAD = do_GET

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
        if self.command == "GET":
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
        files = {name: path for name, path in _files(self.server.folder).items() if name.startswith(prefix)}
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
