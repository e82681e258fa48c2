"""How often a request that fails is made again, and how long to wait before it."""

import itertools
import random
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from gpuload.storage.remote.failures import TransientError
from gpuload.storage.waiting import Result, Waiter

_SETTINGS = ("max_retries", "retry_timeout", "init_backoff", "max_backoff", "base")
_MOST_SECONDS = 90  # outlasts an outage of a minute
_MOST_SECONDS_IF_ASKED = 11 * 60  # two of the Hub's windows, since other ranks may use up the next one
_RETRIES_IF_NEVER_REACHED = 2  # the address is more likely wrong than down


@dataclass
class Retrier:
    """Retries the requests to one service. Its settings are those of obstore's `retry_config`, in seconds."""

    max_retries: int = 100
    retry_timeout: float | None = None
    init_backoff: float = 0.1
    max_backoff: float = 5.0
    base: float = 2.0
    was_reached: bool = False

    def run(self, request: Callable[[int], Result], waiter: Waiter) -> Result:
        """Call `request(retries so far)` until it succeeds, fails for good, or has used up its retries."""
        began = time.monotonic()
        backoff = self.init_backoff
        for retries in itertools.count():
            try:
                result = request(retries)
                self.was_reached = True
                return result
            except TransientError as transient:
                error, retry_after = transient.error, transient.retry_after
                self.was_reached |= not transient.is_unreachable
            except BaseException as ending:
                traceback.clear_frames(ending.__traceback__)  # they hold the response, and so keep its connection open
                raise
            if not self._allows(retries, time.monotonic() - began, retry_after):
                break
            waiter.sleep(retry_after + random.uniform(backoff / 2, backoff))  # spread out, since all failed together
            backoff = min(backoff * self.base, self.max_backoff)
            waiter.retries += 1
        raise error

    def _allows(self, retries: int, elapsed: float, retry_after: float) -> bool:
        if retries >= self.max_retries or (retries >= _RETRIES_IF_NEVER_REACHED and not self.was_reached):
            return False
        if self.retry_timeout is not None:
            return elapsed + retry_after <= self.retry_timeout
        return elapsed + retry_after <= (_MOST_SECONDS_IF_ASKED if retry_after else _MOST_SECONDS)


def make_retrier(storage_options: Mapping[str, Any] | None) -> Retrier:
    """A retrier with the `retry_config` of the user's options."""
    settings = dict((storage_options or {}).get("retry_config") or {})
    settings |= settings.pop("backoff", None) or {}
    for name, value in settings.items():
        if isinstance(value, timedelta):
            settings[name] = value.total_seconds()
        if name not in _SETTINGS or not isinstance(settings[name], int | float):
            raise ValueError(f"storage_options: retry_config's '{name}' is unknown, or is no number or timedelta")
    return Retrier(**settings)
