"""A server's failures as OSErrors. They quote nothing of a request or a response, since either may hold a secret."""

from collections.abc import Iterator


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, then what led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def for_status(subject: str, status: int) -> OSError:
    if status in (404, 410):
        return FileNotFoundError(f"{subject}: the server has no such object (HTTP {status})")
    if status in (401, 403):
        remedy = "check the credentials, and that they have not expired"
        return PermissionError(f"{subject}: the server refused access (HTTP {status}); {remedy}")
    if status in (408, 504):
        return TimeoutError(f"{subject}: the request timed out (HTTP {status}); try again later")
    if status == 429:
        return OSError(f"{subject}: the server is limiting the rate of requests (HTTP 429); try again later")
    if status >= 500:
        return OSError(f"{subject}: the server keeps failing (HTTP {status}); try again later")
    return OSError(f"{subject}: the server rejected the request (HTTP {status}); check the URL, endpoint and region")
