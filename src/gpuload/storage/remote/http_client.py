"""Requests through Python's own HTTP client.

Unlike obstore, it shows a response's headers and lets us choose what a redirect carries. But it takes the GIL for each
16 KiB of TLS, which is too slow for weights. urllib3 and httpx would write signed URLs to the log.
"""

from __future__ import annotations

import base64
import functools
import http.client
import ipaddress
import re
import socket
import ssl
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from http.client import HTTPConnection
from typing import Any, NamedTuple
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit
from urllib.request import getproxies_environment

from gpuload.storage.remote.backend import SMALL_BYTES
from gpuload.storage.remote.failures import KEEPS_BREAKING, TIMED_OUT, TransientError, make_error
from gpuload.storage.waiting import Result, Waiter, call_in_background

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_MOST_IDLE_CONNECTIONS = 64  # to each origin
_CHUNK_BYTES = 256 << 10
_PORTS = {"http": 80, "https": 443}
_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "mil": 1e-3, "mon": 2.6e6, "M": 2.6e6}  # by how their names begin
_UNITS |= {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800, "y": 3.2e7}


class Address(NamedTuple):
    """A URL, and the headers that only its origin may see."""

    url: str
    headers: Mapping[str, Any]


class HttpResponse(NamedTuple):
    """The last response to a request, whatever its status."""

    status: int
    headers: dict[str, str]  # in lower case
    body: bytes  # empty if it is longer than was asked for
    address: Address  # where it came from


class HttpClient:
    """An HTTP client that takes obstore's `client_options`, and keeps its connections for the next request."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options
        self._idle = defaultdict[WebOrigin, deque[HTTPConnection]](lambda: deque(maxlen=_MOST_IDLE_CONNECTIONS))
        self._lock = threading.Lock()

    def request(
        self,
        method: str,
        address: Address,
        headers: Mapping[str, str],
        subject: str,
        waiter: Waiter,
        most_bytes: int = 0,
    ) -> HttpResponse:
        """Make a request, and follow its redirects. A HEAD stops where it would leave the first origin.

        `headers` go to any host. `subject` names the object in messages, and `most_bytes` bounds the body.
        """
        for _ in range(_MOST_REDIRECTS):
            response = self._request_once(method, address, headers, subject, waiter, most_bytes)
            if response.status not in _REDIRECTS or "location" not in response.headers:
                return response
            target = self._redirect_target(address, response.headers["location"], subject)
            if method == "HEAD" and origin_of(target.url) != origin_of(address.url):
                return response._replace(address=target)
            address = target
        raise make_error(OSError, subject, f"the server redirects more than {_MOST_REDIRECTS} times; check the URL")

    def _redirect_target(self, address: Address, location: str, subject: str) -> Address:
        schemes = ("https", "http") if is_true(self.options["allow_http"]) else ("https",)
        with suppress(ValueError):  # whose message would quote the URL
            url = urljoin(address.url, escape_url(location.encode("latin-1")))
            origin = origin_of(url)
            if origin.scheme in schemes and origin.host:
                return Address(url, address.headers if origin == origin_of(address.url) else {})
        raise make_error(OSError, subject, f"the server redirects to what is no {' or '.join(schemes)} URL")

    def _request_once(
        self, method: str, address: Address, headers: Mapping[str, str], subject: str, waiter: Waiter, most_bytes: int
    ) -> HttpResponse:
        waiter.raise_if_cancelled()
        proxy = proxy_for(address.url, self.options)
        if proxy and proxy.scheme != "http":  # this client would send its login without TLS
            raise make_error(OSError, subject, "gpuload needs an http:// proxy for this request; set one, or NO_PROXY")
        origin = origin_of(address.url)
        url = urlsplit(address.url)._replace(fragment="")
        headers = {"user-agent": self.options.get("user_agent", "gpuload"), **address.headers, **headers}
        if proxy and origin.scheme == "http":
            headers |= proxy_login(proxy)
        else:
            url = url._replace(scheme="", netloc="", path=url.path or "/")

        def exchange(connection: HTTPConnection) -> tuple[HttpResponse, bool]:
            connection.request(method, url.geturl(), headers=headers)
            with connection.getresponse() as raw:
                body, is_whole = self._read_body(raw, most_bytes)
            received = {name.lower(): value for name, value in raw.getheaders()}
            return HttpResponse(raw.status, received, body, address), is_whole and not raw.will_close

        def send(connection: HTTPConnection) -> HttpResponse:
            sock = connection.sock
            try:
                response, is_reusable = _call_or_translate(lambda: exchange(connection), subject, waiter)
            except BaseException:
                with suppress(OSError):  # this wakes the other thread, and goes below the TLS that it may be using
                    socket.socket.shutdown(sock, socket.SHUT_RDWR)
                raise
            if is_reusable:
                self._idle[origin].append(connection)
            return response

        with self._lock:
            idle = self._idle[origin].pop() if self._idle[origin] else None
        try:
            if idle:
                return send(idle)
        except TransientError as transient:
            was_closed_while_idle = isinstance(transient.__cause__, ConnectionError | ssl.SSLEOFError)
            if not was_closed_while_idle:
                raise
        return send(_call_or_translate(lambda: self.connect(origin, proxy), subject, waiter))

    def _read_body(self, response: http.client.HTTPResponse, most_bytes: int) -> tuple[bytes, bool]:
        """Read a body, and say whether that was all of it."""
        room = max(most_bytes, SMALL_BYTES)  # a small body is read even if it is unwanted, to keep the connection
        if (response.length or 0) > room:
            return b"", False
        deadline = time.monotonic() + _parse_duration(self.options["timeout"])
        chunks = []
        while room >= 0 and (chunk := response.read1(_CHUNK_BYTES)):
            if time.monotonic() > deadline:
                raise TimeoutError
            chunks.append(chunk)
            room -= len(chunk)
        if response.length:
            raise http.client.IncompleteRead(b"")
        return b"".join(chunks), room >= 0

    def connect(self, origin: WebOrigin, proxy: SplitResult | None) -> HTTPConnection:
        """Open a connection. It closes once no thread holds it, so never under a thread that was left behind."""
        host, port = (proxy.hostname or "", proxy.port or 80) if proxy else (origin.host, origin.port)
        timeout = _parse_duration(self.options["connect_timeout"])
        if origin.scheme == "http":
            connection = HTTPConnection(host, port, timeout=timeout)
        else:
            with self._lock:
                context = self._tls
            connection = http.client.HTTPSConnection(host, port, timeout=timeout, context=context)
            if proxy:
                connection.set_tunnel(origin.host, origin.port, proxy_login(proxy))
        connection.connect()
        weakref.finalize(connection, connection.sock.close)
        connection.sock.settimeout(_parse_duration(self.options["read_timeout"]))
        return connection

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13 would refuse private CAs that obstore accepts
        for name in "root_certificate", "proxy_ca_certificate":
            if pem := self.options.get(name):
                context.load_verify_locations(cadata=pem if isinstance(pem, str) else pem.decode())
        if is_true(self.options.get("allow_invalid_certificates")):
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        return context


def _call_or_translate(call: Callable[[], Result], subject: str, waiter: Waiter) -> Result:
    """Make a blocking call. Only its own errors count as transient, and not a TimeoutError that ends the wait."""

    def translate_errors() -> Result:
        try:
            return call()
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise _translate_error(subject, error) from error

    return call_in_background(translate_errors, waiter)


class WebOrigin(NamedTuple):
    """What two URLs must share for one's secrets to go to the other."""

    scheme: str
    host: str
    port: int | None


def origin_of(url: str) -> WebOrigin:
    parts = urlsplit(url)
    return WebOrigin(parts.scheme, parts.hostname or "", parts.port or _PORTS.get(parts.scheme))


def escape_url(url: str | bytes) -> str:
    """Escape a URL's spaces and non-ASCII letters, and leave the escapes that it has as they are."""
    return quote(url, safe="%/:?#[]@!$&'()*+,;=~|^")


def basic_login(login: str) -> str:
    """The value of an authorization header, from the "user:password" of a URL."""
    return "Basic " + base64.b64encode(unquote(login).encode()).decode()


def is_true(setting: object) -> bool:
    """Whether a setting, which may be a bool or text from the environment, is on."""
    return str(setting).lower() in ("true", "1", "yes", "y", "on")


def proxy_for(url: str, options: Mapping[str, Any]) -> SplitResult | None:
    """The proxy that the client options, or else the environment, name for a URL."""
    parts = urlsplit(url)
    if options.get("proxy_url"):
        proxy, excluded = options["proxy_url"], options.get("proxy_excludes", "")
    else:
        proxies = getproxies_environment()
        proxy, excluded = proxies.get(parts.scheme) or proxies.get("all"), proxies.get("no", "")
    if not proxy or any(_covers(entry.strip(), parts.hostname or "") for entry in excluded.split(",")):
        return None
    return urlsplit(proxy if "://" in proxy else f"http://{proxy}")


def _covers(entry: str, host: str) -> bool:
    """Whether an entry of NO_PROXY names the host: as itself, by its domain, or by its network."""
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    return entry == "*" or f".{host}".endswith(f".{entry.lstrip('.').lower()}")


def proxy_login(proxy: SplitResult) -> dict[str, str]:
    """The header for the login in a proxy's URL, if it has one."""
    login, _, _ = proxy.netloc.rpartition("@")
    return {"proxy-authorization": basic_login(login)} if login else {}


def _parse_duration(duration: str | timedelta) -> float:
    """The seconds in a duration such as "2h 37min", which obstore has found valid."""
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    total = 0.0
    for count, unit in re.findall(r"([\d.]+)\s*([A-Za-z]+)", duration):
        total += float(count) * next((seconds for start, seconds in _UNITS.items() if unit.startswith(start)), 1e-9)
    return total


def _translate_error(subject: str, error: Exception) -> TransientError:
    if isinstance(error, TimeoutError):
        return TransientError(make_error(TimeoutError, subject, TIMED_OUT), is_unreachable=True)
    if isinstance(error, http.client.IncompleteRead | ConnectionResetError):
        return TransientError(make_error(ConnectionError, subject, KEEPS_BREAKING))
    reason = "the host's name is unknown" if isinstance(error, socket.gaierror) else type(error).__name__
    return TransientError(make_error(ConnectionError, subject, f"the request failed ({reason})"), is_unreachable=True)
