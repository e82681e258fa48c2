"""The options of `open` that say how to reach a source."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Access:
    """How to reach a source on the Hub or at a URL. `gpuload.open` describes each field. The repr has no secret."""

    revision: str | None = None
    subfolder: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)


DEFAULT_ACCESS = Access()
