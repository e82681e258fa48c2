"""From a URL to a store. Only the part before `?`, less any password, is ever shown."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from gpuload.errors import printable
from gpuload.storage.access import Access
from gpuload.storage.remote.prefix import Prefix, Service
from gpuload.storage.remote.retrying import make_retrier
from gpuload.storage.store import CannotListError, Found, Store

# The top folders of the buckets, web folders and repositories that one call has reached so far, by their URLs. The
# files of a list share them, and so share a connection, and a commit.
Roots = dict[str, Store]

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")  # one letter would be a drive
_MANGLED_URL = re.compile(r"(?<![a-z])(s3|gs|az|hf|https?|ftp):/+", re.IGNORECASE)
_BUCKET = re.compile(r"[\w.-]+")
_HUB_URL = re.compile(
    r"""
    hf://(?P<repo>\w[\w.-]*/\w[\w.-]*)
    (@(?P<revision>refs/pr/\d+|[^/?]+))?
    (/(?P<path>[^?]*))?
    """,
    re.VERBOSE,
)
_FILE_ENDINGS = (".safetensors", ".gguf", ".json")


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text))


def is_in_a_bucket(text: str) -> bool:
    scheme, _, _ = text.partition("://")
    return _FINDERS.get(scheme.lower()) is _find_in_bucket


def require_intact(path: str) -> None:
    """Raise for a URL that was mangled into a path. To say that there is no such file would show its secrets."""
    if _MANGLED_URL.search(path) and not os.path.exists(path):
        remedy = "pass a URL as a str, with nothing before it; pathlib.Path drops one of its slashes"
        raise ValueError(printable(f"'{without_secrets(path)}' is neither a path here nor a URL; {remedy}"))


def without_secrets(text: object) -> str:
    """A path or a URL, however mangled, as a message may show it."""
    path = str(text)
    scheme = _MANGLED_URL.search(path)
    if scheme is None:
        return path
    address = re.sub(r"^[^/]*@|^[^/]*:(?!\d+/)[^@]*@", "", path[scheme.end() :])  # a password may hold "/" or "?"
    return path[: scheme.end()] + re.split("[?#]", address)[0]


def find(url: str, access: Access, roots: Roots) -> Found:
    """The file or folder that a URL names."""
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    if scheme not in _FINDERS:
        known = ", ".join(f"{name}://" for name in _FINDERS)
        raise ValueError(f"gpuload reads {known} URLs, but not {scheme}://")
    if access.local_files_only and scheme != "hf":  # the Hub has a cache to fall back on
        raise ValueError(f"local_files_only=True forbids reading {scheme}:// URLs")
    return _FINDERS[scheme](f"{scheme}://{rest}", access, roots)


def file_or_folder(root: Store, key: str) -> Found:
    """What a key names. In a bucket that takes requests to tell, so the likelier reading is tried first."""
    path = "/".join(part for part in key.split("/") if part)
    if key.endswith("/") or not path:
        return Found(root.below(path), "")

    parent_path, _, name = path.rpartition("/")
    parent = root.below(parent_path)
    looks_like_a_file = name.lower().endswith(_FILE_ENDINGS)
    if looks_like_a_file and parent.lists(name):
        return Found(parent, name)

    folder = root.below(path)
    try:
        if folder.names():
            return Found(folder, "")
    except (FileNotFoundError, NotADirectoryError):
        pass
    except CannotListError:  # for the sake of one odd key, so something lies below it
        return Found(folder, "")
    except PermissionError:  # it may still be an object, and to read one takes no right to list
        if not looks_like_a_file and not parent.lists(name):
            raise
    parent.blob(name)  # raises unless there is such a file
    return Found(parent, name)


def _find_in_bucket(url: str, access: Access, roots: Roots) -> Found:
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    if not _BUCKET.fullmatch(bucket) or "?" in key:
        raise ValueError(f"such a URL has the form {scheme}://bucket/key; pass credentials in storage_options")
    root_url = f"{scheme}://{bucket}"
    if root_url not in roots:
        from gpuload.storage.remote.bucket import Bucket  # slow to import

        retrier = make_retrier(access.storage_options)
        service = Service(root_url, Bucket(root_url, access.storage_options or {}), retrier)
        roots.setdefault(root_url, Prefix(service, ""))  # if another thread was quicker, its own counts
    return file_or_folder(roots[root_url], key)


def _find_on_web(url: str, access: Access, roots: Roots) -> Found:
    """Find a file on a web server. The URL's query and login go with each request, also for the file's siblings."""
    from gpuload.storage.remote.http_client import basic_login, escape_url  # slow to import
    from gpuload.storage.remote.web import WebFolder

    parts = _split_web_url(url)
    login, _, host = parts.netloc.rpartition("@")
    folder, _, name = parts.path.rpartition("/")
    label = f"{parts.scheme}://{host}{folder}"
    folder_url = f"{parts.scheme}://{host}" + escape_url(f"{folder}?{parts.query}" if parts.query else folder)

    root_key = f"{label} {parts.query} {login}"
    if root_key not in roots:
        # A load tells blobs apart by their locations, so "get?id=1" and "get?id=2" must not share one.
        namesakes = sum(key.startswith(f"{label} ") for key in roots)
        suffix = f" (query {namesakes + 1})" if namesakes else ""
        options = _with_headers(access.storage_options, {"authorization": basic_login(login)} if login else {})
        service = Service(label, WebFolder(label, folder_url, options), make_retrier(options), suffix=suffix)
        roots[root_key] = Prefix(service, "")

    root = roots[root_key]
    assert isinstance(root, Prefix) and isinstance(root.service.backend, WebFolder)
    key = unquote(name)
    root.service.backend.remember_spelling(key, escape_url(name))
    return Found(root, key)


def _split_web_url(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        if parts.hostname and parts.port != 0:
            return parts
    except ValueError:  # whose message may quote a password
        pass
    raise ValueError("the URL has no valid host and port; percent-encode any password in it")


def _with_headers(storage_options: Mapping[str, Any] | None, headers: dict[str, str]) -> dict[str, Any]:
    """A copy of the options that also sends these headers. The user's own headers win."""
    options = dict(storage_options or {})
    client_options = dict(options.get("client_options") or {})
    client_options["default_headers"] = headers | dict(client_options.get("default_headers") or {})
    return options | {"client_options": client_options}


def _find_on_hub(url: str, access: Access, roots: Roots) -> Found:
    match = _HUB_URL.fullmatch(url)
    if match is None:
        raise ValueError("a URL on the Hub has the form hf://org/name[@revision][/path]")
    repo = match["repo"]
    if match["revision"]:
        revision = unquote(match["revision"])
        if access.revision and access.revision != revision:
            raise ValueError(f"hf://{repo}@{revision} names one revision, and revision='{access.revision}' another")
        access = replace(access, revision=revision)

    root_url = f"hf://{repo}@{access.revision}"
    if root_url not in roots:
        roots[root_url] = _open_repository(repo, access)
    return file_or_folder(roots[root_url], match["path"] or "")


def _open_repository(repo: str, access: Access) -> Store:
    """One commit of a repository, or its folder in the cache if the Hub cannot be asked."""
    from gpuload.storage import hub  # slow to import
    from gpuload.storage.remote.web import HubCommit

    commit = hub.find_commit(repo, access)
    if not isinstance(commit, hub.Commit):
        return commit
    options = _with_headers(access.storage_options, hub.headers(access))
    label = f"hf://{repo}@{commit.sha}"
    retrier = replace(make_retrier(options), was_reached=True)
    service = Service(label, HubCommit(label, commit.url, options), retrier, commit_keys=commit.names)
    return Prefix(service, "")


# For each scheme, the function that finds what a URL names. It is given the URL with its scheme in lower case.
_FINDERS: dict[str, Callable[[str, Access, Roots], Found]] = {
    "s3": _find_in_bucket,
    "gs": _find_in_bucket,
    "az": _find_in_bucket,
    "http": _find_on_web,
    "https": _find_on_web,
    "hf": _find_on_hub,
}
