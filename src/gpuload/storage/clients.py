"""Make an obstore client, with its timeouts, and find the user's proxy."""

import ipaddress
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

# obstore's own default is 30 s for a whole body, which a slow link shared by many requests would miss.
_TIMEOUTS = {"connect_timeout": "5s", "read_timeout": "30s", "timeout": "30m"}
_SHORTEST_SECRET = 4  # blanking out a shorter value would only garble a message

_owner_pid: int | None = None  # the process that started obstore's threads


def refuse_forked_child() -> None:
    """A fork leaves obstore's threads behind. A request would hang, and take its parent's next one with it."""
    global _owner_pid
    if _owner_pid not in (None, os.getpid()):
        cause = "this process was forked from one that had read a URL, so it cannot read one itself"
        raise RuntimeError(f"{cause}; start it with multiprocessing's 'spawn' or 'forkserver' method")
    _owner_pid = os.getpid()


def client_options(url: str, storage_options: Mapping[str, Any]) -> dict[str, Any]:
    """The user's, over the defaults."""
    allow_http = not url.startswith("https://")  # a bucket's endpoint is plain HTTP only if the user sets one that is
    return {"allow_http": allow_http} | _TIMEOUTS | dict(storage_options.get("client_options") or {})


def is_true(setting: object) -> bool:
    """A setting may be a bool, or text from the environment."""
    return str(setting).lower() in ("true", "1", "yes", "y", "on")


def connect(label: str, url: str, options: Mapping[str, Any]) -> Any:
    """A client for a bucket or a web address. `label` names it in messages, since the other two may hold secrets."""
    try:
        from obstore import store as stores
    except ImportError as error:
        raise ImportError("reading a URL needs obstore: pip install 'gpuload[remote]'") from error

    keywords: dict[str, Any] = {**options, "retry_config": {"max_retries": 0}}  # ours can be counted and cancelled
    try:
        if url.startswith(("http://", "https://")):  # `from_url` would take a cloud's host for a bucket
            return stores.HTTPStore.from_url(url, **keywords)
        return stores.from_url(url, **keywords)
    except Exception as error:
        reported = invalid_settings(label, error, [url, options])
    raise reported  # out here, so that it does not carry obstore's error as its context


def invalid_settings(label: str, error: Exception, secrets: Iterable[object]) -> ValueError:
    """Our own error for a library's complaint about its settings."""
    cause, _, _ = str(error).partition("\n")
    for secret in _strings_in(secrets):
        if len(secret) >= _SHORTEST_SECRET:
            cause = cause.replace(secret, "...")
    cause = re.sub(r"\?\S+", "?...", cause)
    return ValueError(f"{label}: check storage_options and the environment: {cause}")


def _strings_in(values: Iterable[object]) -> list[str]:
    strings = []
    for value in values:
        if isinstance(value, Mapping):
            strings += _strings_in(value.values())
        elif isinstance(value, str):
            strings.append(value)
    return strings


def proxy_for(url: str, options: Mapping[str, Any]) -> str | None:
    """The proxy that the client options, or else the environment, name for a URL."""
    from urllib.request import getproxies_environment  # slow to import

    parts = urlsplit(url)
    if options.get("proxy_url"):
        proxy, excluded = options["proxy_url"], options.get("proxy_excludes", "")
    else:
        proxies = getproxies_environment()
        proxy, excluded = proxies.get(parts.scheme) or proxies.get("all"), proxies.get("no", "")
    if not proxy or any(_covers(entry.strip(), parts.hostname or "") for entry in excluded.split(",")):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _covers(entry: str, host: str) -> bool:
    """Whether an entry of NO_PROXY names the host: as itself, by its domain, or by its network."""
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    return entry == "*" or f".{host}".endswith(f".{entry.lstrip('.').lower()}")
