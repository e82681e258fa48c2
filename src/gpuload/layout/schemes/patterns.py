"""A configuration's regular expressions, matched against layer names.

A giant checkpoint may have a pattern for each of its layers, so trying them in turn would take minutes. Patterns begin
plainly, with letters, `.` and `.*`. Those beginnings share a trie, which leads a name to the few that it could match.
"""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gpuload.layout.schemes.layer import UnsupportedError

SECONDS = 5.0  # of CPU time for all the matching, since a pattern can backtrack for ever
_SECONDS_FOR_A_NAME = 0.001  # on top of that

_ANY = "any character"
_ANY_RUN = "any run of characters"
_WILDCARDS = {".": _ANY, ".*": _ANY_RUN}
_PLAIN_STEP = re.compile(r"(\.\*|\.|\\?[-_/]|\\\.|[A-Za-z0-9])(?![*+?{])")
_PLAIN_START = re.compile(rf"(?:\^(?![*+?{{]))?(?:{_PLAIN_STEP.pattern})*")
_ESCAPE_OR_SET = re.compile(r"\\.|\[\^?\]?(?:\\.|[^]\\])*\]", re.DOTALL)


@dataclass(eq=False, slots=True)
class _Node:
    """The patterns whose plain beginning ends here, and the steps that lead on."""

    repeats: bool = False  # it was reached by `.*`, so any character leads back to it
    steps: dict[str, _Node] = field(default_factory=dict)
    patterns: list[int] = field(default_factory=list)


def _plain_length(pattern: str) -> int:
    """How much of the pattern every match has to begin with."""
    structure = _ESCAPE_OR_SET.sub("", pattern)
    if re.search(r"\(\?[^:=!<P]", structure):  # a flag may change what the beginning means
        return 0
    depth = 0
    for mark in re.findall(r"[()|]", structure):
        depth += {"(": 1, ")": -1, "|": 0}[mark]
        if mark == "|" and depth <= 0:  # the beginning belongs to one alternative only
            return 0
    plain = _PLAIN_START.match(pattern)
    return plain.end() if plain else 0


class Patterns:
    """Finds the first of some patterns that `re.match` would match."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self._endings: list[str] = []  # what follows each one's plain beginning
        self._compiled: dict[int, Any] = {}
        self._seconds_left = SECONDS
        self._root = _Node()
        for number, pattern in enumerate(patterns):
            length = _plain_length(pattern)
            self._endings.append(pattern[length:])
            node = self._root
            for text in _PLAIN_STEP.findall(pattern[:length]):
                step = _WILDCARDS.get(text, text[-1])
                if step not in node.steps:
                    node.steps[step] = _Node(repeats=step == _ANY_RUN)
                node = node.steps[step]
            node.patterns.append(number)

    def first_match(self, name: str) -> int | None:
        if not self._patterns:
            return None
        deadline = time.thread_time() + self._seconds_left + _SECONDS_FOR_A_NAME
        passed, at_end = self._walk(name)
        found = None
        for number in sorted(number for node in passed for number in node.patterns):
            ending = self._endings[number]
            if ending == "$":
                matches = any(number in node.patterns for node in at_end)
            else:
                matches = not ending or self._matches_in_full(number, name, deadline)
            if matches:
                found = number
                break
        self._seconds_left = deadline - time.thread_time()
        if self._seconds_left < 0:
            raise UnsupportedError("the configured patterns take too long to match; simplify them")
        return found

    def _walk(self, name: str) -> tuple[set[_Node], set[_Node]]:
        """The nodes that some beginning of the name leads to, and those that all of it leads to."""
        active: set[_Node] = set()
        _enter(self._root, active)
        passed = set(active)
        for character in name:
            following: set[_Node] = set()
            for node in active:
                if node.repeats:
                    _enter(node, following)
                _enter(node.steps.get(character), following)
                _enter(node.steps.get(_ANY), following)
            active = following
            if not active:
                break
            passed |= active
        return passed, active

    def _matches_in_full(self, number: int, name: str, deadline: float) -> bool:
        import regex  # as `re`, but it can time out; slow to import

        pattern = self._patterns[number]
        try:
            if number not in self._compiled:
                re.compile(pattern)  # the writers use `re`, so it says what is valid
                self._compiled[number] = regex.compile(pattern)
            return bool(self._compiled[number].match(name, timeout=max(deadline - time.thread_time(), 0)))
        except (re.error, regex.error, OverflowError, RecursionError) as error:
            raise UnsupportedError(f"the configured pattern {pattern!r} is not valid: {error}") from None
        except TimeoutError:
            raise UnsupportedError(f"the configured pattern {pattern!r} takes too long to match; simplify it") from None


def _enter(node: _Node | None, active: set[_Node]) -> None:
    while node is not None and node not in active:
        active.add(node)
        node = node.steps.get(_ANY_RUN)  # which may be a run of none
