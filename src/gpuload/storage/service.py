"""One bucket, web folder or Hub commit, and its requests. This is the only user of obstore."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

from gpuload.storage.failures import for_status
from gpuload.storage.store import Result

Chunks = Iterator[Any]  # a body, as buffers

# obstore's own default is 30 s for a whole body, which a slow link shared by 32 requests would miss.
_CLIENT_OPTIONS = {"read_timeout": "30s", "timeout": "30m"}
_RETRIES = {
    "max_retries": 10,
    "retry_timeout": timedelta(minutes=1),
    "backoff": {"init_backoff": timedelta(milliseconds=100), "max_backoff": timedelta(seconds=15), "base": 2},
}
_CHUNK = 256 << 10  # stays in the cache until it has been copied out

_S3_CREDENTIALS = ("access_key_id", "skip_signature", "web_identity_token_file", "credential_provider")
_STATUS = re.compile(r"status code: (\d{3})")
_IGNORED_RANGE = re.compile(r"RangeNotSupported|NotPartial|UnexpectedRange|ContentRange")
_INSTANCE_METADATA = re.compile(r"/latest/(api/token|meta-data)|/computeMetadata/|/metadata/identity/")
_LINK_FAILURE = re.compile(r"ConnectionRefused|ConnectionReset|dns error|InvalidCertificate|MissingContentLength")

_first_user: int | None = None  # the process that owns obstore's threads


class ChangedError(OSError):
    """The object is no longer the one that the request was for."""


class RangeIgnoredError(OSError):
    """The server answered with other bytes than those asked for."""


class CutShortError(ConnectionError):
    """A body ended early."""


class Version(NamedTuple):
    size: int
    etag: str | None
    modified: float  # 0 if there is an ETag, since replicas may disagree on the time; also if the server gives none


class Response(NamedTuple):
    version: Version
    span: tuple[int, int]  # start and stop
    chunks: Chunks


@dataclass(eq=False)
class Service:
    """`label` is how messages name it. `url` and `options` may hold secrets."""

    label: str
    url: str = field(repr=False)
    options: dict[str, Any] = field(repr=False)
    # The files of a Hub commit. They cannot change, whatever ETags the servers behind its redirects give.
    committed: frozenset[str] | None = field(default=None, repr=False)
    # What `remote.Prefix` has learnt, by key. So each object is looked at once, and keeps its first version.
    seen: dict[str, Any] = field(default_factory=dict, repr=False)
    listed: dict[str, Listing] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        self._client: Any = None
        self.client()  # before threads race for it

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_client": None}

    @property
    def is_web(self) -> bool:
        return self.url.startswith("http")

    def location(self, key: str) -> str:
        return f"{self.label}/{key}" if key else self.label

    def client(self) -> Any:
        _refuse_forked_child()
        if self._client is None:
            self._client = _connect(self)
        return self._client

    def get(self, key: str, span: tuple[int, int] | None, etag: str | None = None) -> Response:
        options: dict[str, Any] = {"range": span} if span else {}
        if etag and not etag.startswith("W/"):  # a weak ETag never satisfies If-Match
            options["if_match"] = etag
        client = self.client()
        result = self._in_words(key, lambda: client.get(key, options=options))
        facts = result.meta
        modified = 0 if facts["e_tag"] else facts["last_modified"].timestamp()
        return Response(Version(facts["size"], facts["e_tag"], modified), result.range, self._chunks(key, result))

    def _chunks(self, key: str, result: Any) -> Chunks:
        stream = iter(result.stream(_CHUNK))
        while (chunk := self._in_words(key, lambda: next(stream, None))) is not None:
            yield chunk

    def list(self, folder: str) -> Listing:
        """One level of a bucket."""
        client = self.client()
        result = self._in_words(folder, lambda: client.list_with_delimiter(folder or None))
        # Some tools mark a folder with an empty object of its name.
        files = [entry["path"] for entry in result["objects"] if entry["path"] != folder]
        return Listing(frozenset(files), tuple(result["common_prefixes"]))

    def _in_words(self, key: str, request: Callable[[], Result]) -> Result:
        try:
            return request()
        except Exception as error:
            failure = _failure(self.location(key), error)
        raise failure  # out here, so that it has no context: obstore's errors quote signed URLs


class Listing(NamedTuple):
    """Full keys."""

    files: frozenset[str]
    folders: tuple[str, ...]


def _refuse_forked_child() -> None:
    """A fork leaves obstore's threads behind. A request would hang, and take its parent's next one with it."""
    global _first_user
    if _first_user not in (None, os.getpid()):
        cause = "this process was forked from one that had read a URL, so it cannot read one itself"
        raise RuntimeError(f"{cause}; start it with multiprocessing's 'spawn' or 'forkserver' method")
    _first_user = os.getpid()


def _connect(service: Service) -> Any:
    try:
        from obstore import store as stores
    except ImportError as error:
        raise ImportError("reading a URL needs obstore: pip install 'gpuload[remote]'") from error

    options = dict(service.options)
    allow_http = not service.url.startswith("https")  # a bucket's endpoint is plain only if the user says so
    options["client_options"] = {"allow_http": allow_http, **_CLIENT_OPTIONS, **(options.get("client_options") or {})}
    options["retry_config"] = _RETRIES | dict(options.get("retry_config") or {})
    try:
        if service.url.startswith("s3"):
            options = _aws_profile(options) | options
        if service.is_web:  # `from_url` would take a cloud's host for a bucket, and look for credentials
            return stores.HTTPStore.from_url(service.url, **options)
        return stores.from_url(service.url, **options)
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        cause = _without_secrets(first_line, service)
    raise ValueError(f"{service.label}: check storage_options and the environment: {cause}")


def _without_secrets(text: str, service: Service) -> str:
    for value in service.url, *service.options.values():
        if isinstance(value, str) and len(value) > 3:
            text = text.replace(value, "...")
    return re.sub(r"\?\S+", "?...", text)


def _aws_profile(options: dict[str, Any]) -> dict[str, Any]:
    """The settings in ~/.aws, which obstore reads only through boto3. Options and the environment come first."""
    given = {key.lower().removeprefix("aws_") for key in (*options, *(options.get("config") or ()))}
    given |= {key.lower().removeprefix("aws_") for key in os.environ if key.startswith("AWS_")}
    if given.intersection(_S3_CREDENTIALS) or not importlib.util.find_spec("boto3"):
        return {}
    import botocore.session  # type: ignore[import-untyped, unused-ignore]
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = botocore.session.Session()
    profile = session.get_scoped_config()
    if not profile or session.get_credentials() is None:
        return {}
    settings = {"credential_provider": Boto3CredentialProvider(session)}
    if "region" in profile and not given & {"region", "default_region"}:
        settings["region"] = profile["region"]
    if "endpoint_url" in profile and not given & {"endpoint", "endpoint_url", "endpoint_url_s3"}:
        settings["endpoint"] = profile["endpoint_url"]
    return settings


def _failure(location: str, error: Exception) -> OSError:
    """obstore has one class for most failures, and tells them apart only in its text."""
    text = str(error)
    if _INSTANCE_METADATA.search(text):
        remedy = "set the cloud's environment variables or storage_options, or skip_signature for a public bucket"
        return PermissionError(f"{location}: no credentials were found; {remedy}")
    if found := _STATUS.search(text):
        status = int(found[1])
        if status in (412, 416):
            return ChangedError(f"{location}: the object has changed (HTTP {status})")
        return for_status(location, status)
    if _IGNORED_RANGE.search(text):
        return RangeIgnoredError(f"{location}: the server ignores Range requests; download the file, and load that")
    if "kind: Timeout" in text:
        return TimeoutError(f"{location}: the request timed out; try again, or raise client_options' read_timeout")
    if "kind: Body" in text:
        return CutShortError(f"{location}: the connection keeps breaking before the data ends; try again later")
    if "BareRedirect" in text:
        return OSError(f"{location}: the bucket is in another region; set AWS_REGION, or region in storage_options")
    if "Could not parse path" in text:
        return FileNotFoundError(f"{location}: this is not a valid name for an object")
    reason = _LINK_FAILURE.search(text)
    return ConnectionError(f"{location}: the request failed ({reason[0] if reason else type(error).__name__})")
