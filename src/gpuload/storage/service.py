"""One bucket, web folder or Hub commit, with what has been learnt of it so far."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from gpuload.storage.messages import Listing, Request, Response
from gpuload.storage.retrying import Retrier
from gpuload.storage.waiting import Waiter

if TYPE_CHECKING:
    from gpuload.storage.remote import Pin


class Backend(Protocol):
    """How a service's requests are made. Each call is one try, and may raise TransientError."""

    def get(self, request: Request, waiter: Waiter) -> Response: ...

    def list(self, folder: str, location: str, waiter: Waiter) -> Listing:
        """One level of keys. May raise CannotListError."""

    def url(self, key: str) -> str:
        """What tells the object from all others, on any server. It may hold a secret."""


@dataclass(eq=False)
class Service:
    """What the folders of one root share. Secrets stay out of its repr."""

    label: str  # how messages name it
    backend: Backend = field(repr=False)
    retrier: Retrier = field(repr=False)
    # The files of a Hub commit. They cannot change, whatever ETags the servers behind its redirects give.
    commit_keys: frozenset[str] | None = field(default=None, repr=False)
    # Ends each of its locations, if another service has the same label.
    suffix: str = ""
    # By key. Each object is looked at once, and so keeps its first version.
    pins: dict[str, Pin] = field(default_factory=dict, repr=False)
    listings: dict[str, Listing] = field(default_factory=dict, repr=False)

    @property
    def is_immutable(self) -> bool:
        return self.commit_keys is not None

    def location(self, key: str) -> str:
        """How messages name an object or a folder."""
        path = f"{self.label}/{key}" if key else self.label
        return path + self.suffix

    def listing(self, folder: str) -> Listing:
        """One level of a bucket. It is requested only once."""
        if folder not in self.listings:
            waiter = Waiter()
            location = self.location(folder)
            self.listings[folder] = self.retrier.run(lambda _: self.backend.list(folder, location, waiter), waiter)
        return self.listings[folder]
