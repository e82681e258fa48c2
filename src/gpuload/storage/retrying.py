"""Which failures are worth another request, and how long to wait before it."""

import itertools
import random
import time
import traceback
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

from gpuload.storage.failures import TransientError
from gpuload.storage.waiting import Result, Waiter

_RETRIES_IF_NEVER_REACHED = 3  # the address is more likely wrong than down
_MOST_SECONDS_IF_TOLD = 11 * 60  # two of the Hub's windows, since other ranks may use up the next one


class Policy(NamedTuple):
    """obstore's `retry_config`, in seconds. The defaults outlast an outage of a minute."""

    max_retries: int = 100
    retry_timeout: float | None = None  # by default 90, or longer if the server says how long to wait
    init_backoff: float = 0.1
    max_backoff: float = 5.0
    base: float = 2.0


def read_policy(retry_config: Mapping[str, Any] | None) -> Policy:
    settings = dict(retry_config or {})
    settings |= settings.pop("backoff", None) or {}
    for name, value in settings.items():
        if isinstance(value, timedelta):
            settings[name] = value.total_seconds()
        if name not in Policy._fields or not isinstance(settings[name], int | float):
            raise ValueError(f"storage_options: retry_config's '{name}' is unknown, or is no number or timedelta")
    return Policy(**settings)


def retry(request: Callable[[], Result], policy: Policy, waiter: Waiter, was_reached: Callable[[], bool]) -> Result:
    """Make the request until it succeeds, fails for good, or has used up the policy."""
    began = time.monotonic()
    backoff = policy.init_backoff
    for retries in itertools.count():
        try:
            return request()
        except TransientError as transient:
            error, retry_after, is_unreachable = transient.error, transient.retry_after, transient.is_unreachable
        except BaseException as ending:
            traceback.clear_frames(ending.__traceback__)  # they hold the response, and so keep its connection open
            raise

        max_retries = policy.max_retries
        if is_unreachable and not was_reached():
            max_retries = min(max_retries, _RETRIES_IF_NEVER_REACHED)
        timeout = policy.retry_timeout
        if timeout is None:
            timeout = _MOST_SECONDS_IF_TOLD if retry_after else 90
        if retries >= max_retries or time.monotonic() - began + retry_after > timeout:
            break

        waiter.sleep(retry_after + random.uniform(backoff / 2, backoff))  # spread out, since all failed together
        backoff = min(backoff * policy.base, policy.max_backoff)
        waiter.retries += 1
    raise error
