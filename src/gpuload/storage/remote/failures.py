"""The failures of a request, as OSErrors that say which it was.

They quote nothing of a request, of a response or of another library's error, since any of those may hold a secret.
"""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus

from gpuload.errors import printable

IGNORES_RANGE = "the server ignores Range requests; download the file, and load that"
TIMED_OUT = "the request timed out; try again, or raise client_options' read_timeout"
KEEPS_BREAKING = "the connection keeps breaking before the data ends; try again later"

# The statuses with which `gate` answers a plain HTTP request itself. No standard has them.
GATE_REFUSES, GATE_CANNOT_CONNECT = 597, 598

_GATED = "the repository is gated; ask for access on its page on the Hub, and pass token= or set HF_TOKEN"


class ChangedError(OSError):
    """The object is no longer the one that the request was for."""


class RangeIgnoredError(OSError):
    """The server answered with other bytes than those asked for."""


class RedirectedError(OSError):
    """The server redirects to another origin, where obstore would have taken a secret."""


class TransientError(Exception):
    """A failure that may pass. `error` is what the user gets if it does not."""

    def __init__(self, error: OSError, retry_after: float = 0, is_unreachable: bool = False) -> None:
        self.error = error
        self.retry_after = retry_after  # the seconds that the server asked for
        self.is_unreachable = is_unreachable  # a wrong address would fail in the same way


def make_error(kind: type[OSError], subject: object, cause: str) -> OSError:
    """An error whose message is safe to print, though the subject may be a name from a listing."""
    return kind(printable(f"{subject}: {cause}"))


def error_for_status(subject: str, status: int, headers: Mapping[str, str]) -> OSError | TransientError:
    """The error for an HTTP status other than success. Headers are looked up in lower case."""
    kind, cause = _meaning(status)
    if headers.get("x-error-code") == "GatedRepo":
        kind, cause = PermissionError, _GATED
    error = make_error(kind, subject, cause.format(f"HTTP {status}"))
    vars(error)["status"] = status
    if status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or status >= 500:
        return TransientError(error, _seconds_asked_for(status, headers))
    return error


def status_of(error: BaseException) -> int | None:
    """The HTTP status of an error from `error_for_status`."""
    return vars(error).get("status")


def _meaning(status: int) -> tuple[type[OSError], str]:
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        return FileNotFoundError, "the server has no such object ({})"
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return PermissionError, "the server refused access ({}); check the credentials, and that they have not expired"
    if status in (HTTPStatus.PRECONDITION_FAILED, HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE):
        return ChangedError, "the object has changed ({})"
    if status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.GATEWAY_TIMEOUT):
        return TimeoutError, "the request timed out ({}); try again later"
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return OSError, "the server is limiting the rate of requests ({}); try again later"
    if status == HTTPStatus.MOVED_PERMANENTLY:
        return OSError, "the bucket is in another region ({}); set AWS_REGION, or region in storage_options"
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return OSError, "the server keeps failing ({}); try again later"
    return OSError, "the server rejected the request ({}); check the URL, endpoint and region"


def _seconds_asked_for(status: int, headers: Mapping[str, str]) -> float:
    """The wait in `Retry-After`, as a count or a date, or in the Hub's `RateLimit: "resolvers";r=0;t=SECONDS`."""
    reset = re.search(r"\bt=(\d{1,9})", headers.get("ratelimit", ""))
    if reset and status == HTTPStatus.TOO_MANY_REQUESTS:  # the Hub sends it with other statuses too
        return int(reset[1])
    retry_after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", retry_after):
        return float(retry_after)
    return max(parse_date(retry_after) - time.time(), 0)


def parse_date(http_date: str) -> float:
    """The timestamp of an HTTP date, or 0 if the text is no date."""
    from email.utils import parsedate_to_datetime  # slow to import

    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(http_date).timestamp()
    return 0
