"""From a URL to a remote store. Only the part before `?`, less any password, is ever shown."""

import base64
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import unquote, urlsplit

from gpuload.storage.access import Access
from gpuload.storage.local import Folder
from gpuload.storage.remote import Prefix
from gpuload.storage.service import Service
from gpuload.storage.store import Store

Roots = dict[str, Service | Folder]  # what has been connected to already, by its URL

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+]+)://")
_HUB_URL = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>refs/pr/\d+|[^/?]+))?(/(?P<path>[^?]*))?")
_FILE_LIKE = (".safetensors", ".gguf", ".json")


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text))


def find(url: str, access: Access, roots: Roots) -> tuple[Store, str]:
    """The store, and the file's name in it, which is "" for a folder."""
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    if scheme == "hf":
        return _on_the_hub(rest, access, roots)
    if scheme not in ("s3", "gs", "az", "http", "https"):
        raise ValueError(f"gpuload reads s3://, gs://, az://, http(s):// and hf:// URLs, but not {scheme}://")
    if access.local_files_only:
        raise ValueError(f"local_files_only=True forbids reading {scheme}:// URLs")
    if scheme in ("http", "https"):
        return _on_the_web(url, access, roots)

    bucket, _, key = rest.partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket) or "?" in key:
        raise ValueError(f"such a URL has the form {scheme}://bucket/key; pass credentials in storage_options")
    root = f"{scheme}://{bucket}"
    if root not in roots:
        roots[root] = Service(root, root, dict(access.storage_options or {}))
    return _file_or_folder(roots[root], key)


def _file_or_folder(root: Service | Folder, key: str) -> tuple[Store, str]:
    """An object store has no folders, so the likelier reading is tried first."""
    top: Store = root if isinstance(root, Folder) else Prefix(root, "")
    path = "/".join(part for part in key.split("/") if part)
    folder, _, name = path.rpartition("/")
    if key.endswith("/") or not name:
        return top.below(path), ""
    parent = top.below(folder)
    if name.lower().endswith(_FILE_LIKE) and parent.lists(name):
        return parent, name
    try:
        top.below(path).names()
        return top.below(path), ""
    except (FileNotFoundError, NotADirectoryError):
        parent.blob(name)  # which raises unless there is such a file
    except PermissionError:  # to read an object takes no right to list
        if name.lower().endswith(_FILE_LIKE):
            parent.blob(name)
        elif not parent.lists(name):
            raise
    return parent, name


def _with_headers(options: Mapping[str, Any] | None, headers: dict[str, str]) -> dict[str, Any]:
    merged = dict(options or {})
    client = dict(merged.get("client_options") or {})
    client["default_headers"] = headers | dict(client.get("default_headers") or {})
    return merged | {"client_options": client}


def _on_the_web(url: str, access: Access, roots: Roots) -> tuple[Store, str]:
    """The query is sent with each request, also for the file's siblings."""
    try:
        parts = urlsplit(url)
        is_valid = bool(parts.hostname) and parts.port != 0
    except ValueError:  # whose message may quote a password
        is_valid = False
    if not is_valid:
        raise ValueError("the URL has no valid host and port; percent-encode any password in it")

    login, _, host = parts.netloc.rpartition("@")
    folder, _, name = parts.path.rpartition("/")
    label = f"{parts.scheme}://{host}{folder}"
    root = f"{label}?{parts.query}" if parts.query else label
    key = f"{login}@{root}"
    if key not in roots:
        headers = {"authorization": f"Basic {base64.b64encode(unquote(login).encode()).decode()}"} if login else {}
        roots[key] = Service(label, root, _with_headers(access.storage_options, headers))
    service = roots[key]
    assert isinstance(service, Service)
    return Prefix(service, ""), unquote(name)


def _on_the_hub(text: str, access: Access, roots: Roots) -> tuple[Store, str]:
    from gpuload.storage import hub  # slow to import

    match = _HUB_URL.fullmatch(text)
    if match is None:
        raise ValueError("a URL on the Hub has the form hf://org/name[@revision][/path]")
    repo = match["repo"]
    named = match["revision"] and unquote(match["revision"])
    if named and access.revision and named != access.revision:
        raise ValueError(f"hf://{repo}@{named} names one revision, and revision='{access.revision}' another")
    access = replace(access, revision=named or access.revision)

    key = f"hf://{repo}@{access.revision}"
    if key not in roots:
        commit = hub.commit_or_cache(repo, access)
        if isinstance(commit, Folder):
            roots[key] = commit
        else:
            options = _with_headers(access.storage_options, hub.headers(access))
            roots[key] = Service(f"hf://{repo}@{commit.sha}", commit.url, options, frozenset(commit.names))
    return _file_or_folder(roots[key], match["path"] or "")
