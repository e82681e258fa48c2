"""The names that patterns pick, in a time that does not grow with patterns times names."""

import bisect
import fnmatch
import functools
import re
from collections.abc import Callable, Collection

Pattern = str | Callable[[str], object]

_BEFORE_WILDCARDS = re.compile(r"[^*?[]*")


class Names:
    """A checkpoint's tensor names, ready to be searched by many patterns."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    @functools.cached_property
    def _sorted(self) -> list[str]:
        return sorted(self._names)

    def matching(self, pattern: Pattern) -> list[str]:
        """A pattern is a whole name, a glob over whole names, or a function. One that matches nothing raises."""
        if callable(pattern):
            names = [name for name in self._names if pattern(name)]
            if not names:
                raise ValueError(f"the function {pattern!r} is true of no tensor's name")
            return names
        if not isinstance(pattern, str):
            raise TypeError(f"a pattern is a string or a function, not {type(pattern).__name__}; unpack a list with *")
        names = self._matching_glob(pattern)
        if not names:
            hint = "it must match a whole name, as '*.q_proj.*' does"
            raise ValueError(f"the pattern {pattern!r} matches no tensor; {hint}")
        return names

    def _matching_glob(self, glob: str) -> list[str]:
        prefix = _BEFORE_WILDCARDS.findall(glob)[0]
        if prefix == glob:
            return [glob] if glob in self._names else []
        # Names with the same prefix are neighbours when sorted.
        start = bisect.bisect_left(self._sorted, prefix)
        stop = bisect.bisect_right(self._sorted, prefix, key=lambda name: name[: len(prefix)])
        matches = re.compile(fnmatch.translate(glob)).match
        # A name may itself hold a wildcard, such as "[".
        return [name for name in self._sorted[start:stop] if name == glob or matches(name)]
