"""The failures of a request, as OSErrors that say which it was.

They quote nothing of a request, of a response or of another library's error, since any of those may hold a secret.
"""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from http import HTTPStatus

from gpuload.errors import printable
from gpuload.storage.store import CannotListError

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


def failure(kind: type[OSError], subject: object, cause: str) -> OSError:
    """An error that is safe to print. The subject is a name, which a listing may have supplied."""
    return kind(printable(f"{subject}: {cause}"))


def from_status(subject: str, status: int, headers: Mapping[str, str]) -> OSError | TransientError:
    """For an HTTP status other than success. The headers are asked for in lower case."""
    kind, cause = _meaning(status)
    if headers.get("x-error-code") == "GatedRepo":
        kind, cause = PermissionError, _GATED
    error = failure(kind, subject, cause.format(f"HTTP {status}"))
    vars(error)["status"] = status
    if status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or status >= 500:
        return TransientError(error, _seconds_asked_for(status, headers))
    return error


def status_of(error: BaseException) -> int | None:
    """The HTTP status that one of these errors stands for."""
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
    """By `Retry-After`, which is a count or a date, or by the Hub's `RateLimit: "resolvers";r=0;t=SECONDS`."""
    reset = re.search(r"\bt=(\d{1,9})", headers.get("ratelimit", ""))
    if reset and status == HTTPStatus.TOO_MANY_REQUESTS:  # the Hub sends it with other statuses too
        return int(reset[1])
    retry_after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", retry_after):
        return float(retry_after)
    return max(timestamp(retry_after) - time.time(), 0)


def timestamp(http_date: str) -> float:
    """0 if it is no date."""
    from email.utils import parsedate_to_datetime  # slow to import

    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(http_date).timestamp()
    return 0


# obstore has one class for most failures, and tells them apart only in its text.
_STATUS = re.compile(r"status code: (\d{3})")
_INSTANCE_METADATA = re.compile(r"/latest/(api/token|meta-data)|/computeMetadata/|/metadata/identity/")
_CONNECTION_FAILURE = re.compile(r"ConnectionRefused|ConnectionReset|dns error|InvalidCertificate|MissingContentLength")
_PROVIDER_FAILURE = re.compile(r"External \w+ credential provider: (\w+)")
_LASTING_FAILURES: dict[str, tuple[type[OSError], str]] = {
    "RangeNotSupported|NotPartial|UnexpectedRange|ContentRange": (RangeIgnoredError, IGNORES_RANGE),
    f"ProxyAuthRequired|status code: {GATE_REFUSES}": (
        RedirectedError,
        "the server redirects to another host or port, which must not see the credentials; make that the endpoint",
    ),
    r"InvalidPath \{|EmptySegment|BadSegment": (
        CannotListError,
        "a key below it holds '//', '/./' or a control character, so it cannot be listed; name a file or an index",
    ),
}


def from_obstore(subject: str, error: BaseException) -> OSError | TransientError:
    """For whatever a request through obstore raised."""
    text = str(error)
    if _INSTANCE_METADATA.search(text):  # the last place where a client looks for credentials
        remedy = "set the cloud's environment variables or storage_options, or skip_signature for a public bucket"
        reported = failure(PermissionError, subject, f"no credentials were found; {remedy}")
        return TransientError(reported, is_unreachable=True)
    if provider := _PROVIDER_FAILURE.search(text):
        reported = failure(PermissionError, subject, f"fetching the credentials failed ({provider[1]}); log in again")
        return TransientError(reported, is_unreachable=True)

    if re.search(f"TunnelUnsuccessful|status code: {GATE_CANNOT_CONNECT}", text):
        cause = "no connection could be made; check the URL or endpoint, and any proxy and its login"
        return TransientError(failure(ConnectionError, subject, cause), is_unreachable=True)
    if (status := _STATUS.search(text)) and int(status[1]) != GATE_REFUSES:
        return from_status(subject, int(status[1]), {})
    if "BareRedirect" in text:
        return from_status(subject, HTTPStatus.MOVED_PERMANENTLY, {})
    if isinstance(error, ValueError) and "Could not parse path" in text:
        return failure(FileNotFoundError, subject, "this is not a valid name for an object")
    for pattern, (kind, cause) in _LASTING_FAILURES.items():
        if re.search(pattern, text):
            return failure(kind, subject, cause)

    if "kind: Timeout" in text:
        return TransientError(failure(TimeoutError, subject, TIMED_OUT), is_unreachable=True)
    if "kind: Body" in text:
        return TransientError(failure(ConnectionError, subject, KEEPS_BREAKING))
    known = _CONNECTION_FAILURE.search(text)
    reported = failure(ConnectionError, subject, f"the request failed ({known[0] if known else type(error).__name__})")
    return TransientError(reported, is_unreachable=not re.search("ConnectionReset|IncompleteMessage", text))


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, then what led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
