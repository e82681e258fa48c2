"""The failures of a request, as OSErrors that say which it was.

They quote nothing of a request, of a response or of another library's error, since any of those may hold a secret.
"""

import re
from collections.abc import Iterator
from http import HTTPStatus

from gpuload.errors import printable

IGNORES_RANGE = "the server ignores Range requests; download the file, and load that"


class ChangedError(OSError):
    """The object is no longer the one that the request was for."""


class RangeIgnoredError(OSError):
    """The server answered with other bytes than those asked for."""


class TransientError(Exception):
    """A failure that may pass. `error` is what the user gets if it does not."""

    def __init__(self, error: OSError, retry_after: float = 0, is_unreachable: bool = False) -> None:
        self.error = error
        self.retry_after = retry_after  # the seconds that the server asked for
        self.is_unreachable = is_unreachable  # a wrong address would fail in the same way


def failure(kind: type[OSError], subject: object, cause: str) -> OSError:
    """An error that is safe to print. The subject is a name, which a listing may have supplied."""
    return kind(printable(f"{subject}: {cause}"))


def from_status(subject: str, status: int) -> OSError:
    """For an HTTP status that outlasted any retries."""
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        return failure(FileNotFoundError, subject, f"the server has no such object (HTTP {status})")
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        remedy = "check the credentials, and that they have not expired"
        return failure(PermissionError, subject, f"the server refused access (HTTP {status}); {remedy}")
    if status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.GATEWAY_TIMEOUT):
        return failure(TimeoutError, subject, f"the request timed out (HTTP {status}); try again later")
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return failure(OSError, subject, "the server is limiting the rate of requests (HTTP 429); try again later")
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return failure(OSError, subject, f"the server keeps failing (HTTP {status}); try again later")
    remedy = "check the URL, endpoint and region"
    return failure(OSError, subject, f"the server rejected the request (HTTP {status}); {remedy}")


# obstore has one class for most failures, and tells them apart only in its text.
_STATUS = re.compile(r"status code: (\d{3})")
_INSTANCE_METADATA = re.compile(r"/latest/(api/token|meta-data)|/computeMetadata/|/metadata/identity/")
_CONNECTION_FAILURE = re.compile(r"ConnectionRefused|ConnectionReset|dns error|InvalidCertificate|MissingContentLength")
_OTHER_FAILURES: dict[str, tuple[type[OSError], str]] = {
    "RangeNotSupported|NotPartial|UnexpectedRange|ContentRange": (RangeIgnoredError, IGNORES_RANGE),
    "kind: Timeout": (TimeoutError, "the request timed out; try again, or raise client_options' read_timeout"),
    "kind: Body": (ConnectionError, "the connection keeps breaking before the data ends; try again later"),
    "BareRedirect": (OSError, "the bucket is in another region; set AWS_REGION, or region in storage_options"),
    "Could not parse path": (FileNotFoundError, "this is not a valid name for an object"),
}


def is_transient(status: int) -> bool:
    return status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or status >= 500


def from_obstore(subject: str, error: BaseException) -> OSError | TransientError:
    """For whatever a request through obstore raised."""
    text = str(error)
    reported = _reported(subject, error)
    if status := _STATUS.search(text):
        return TransientError(reported) if is_transient(int(status.group(1))) else reported
    if isinstance(reported, ConnectionError | TimeoutError) or _INSTANCE_METADATA.search(text):
        return TransientError(reported, is_unreachable=not re.search("kind: Body|Reset|Incomplete", text))
    return reported


def _reported(subject: str, error: BaseException) -> OSError:
    text = str(error)
    if _INSTANCE_METADATA.search(text):  # the last place where a client looks for credentials
        remedy = "set the cloud's environment variables or storage_options, or skip_signature for a public bucket"
        return failure(PermissionError, subject, f"no credentials were found; {remedy}")

    if quoted_status := _STATUS.search(text):
        status = int(quoted_status.group(1))
        if status in (HTTPStatus.PRECONDITION_FAILED, HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE):
            return failure(ChangedError, subject, f"the object has changed (HTTP {status})")
        return from_status(subject, status)

    for pattern, (kind, cause) in _OTHER_FAILURES.items():
        if re.search(pattern, text):
            return failure(kind, subject, cause)

    known = _CONNECTION_FAILURE.search(text)
    reason = known.group() if known else type(error).__name__
    return failure(ConnectionError, subject, f"the request failed ({reason})")


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, then what led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
