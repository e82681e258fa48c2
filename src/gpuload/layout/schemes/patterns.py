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
# Compiling a pattern cannot be timed out, so its size is bounded, with every repeat written out as the compiler does.
MOST_CHARACTERS = 100_000
_MANY_NODES = 64  # a walk through fewer is too quick to be worth timing
_TOO_SLOW = "the configured patterns take too long to match; simplify them"

_ANY = "any character"
_ANY_RUN = "any run of characters"
_WILDCARDS = {".": _ANY, ".*": _ANY_RUN}
_PLAIN_STEP = re.compile(r"(\.\*|\.|\\?[-_/]|\\\.|[A-Za-z0-9])(?![*+?{])")
_PLAIN_START = re.compile(rf"(?:\^(?![*+?{{]))?(?:{_PLAIN_STEP.pattern})*")
_ESCAPE_OR_SET = re.compile(r"\\.|\[\^?\]?(?:\\.|[^]\\])*\]?", re.DOTALL)
_REPEAT_OR_CHARACTER = re.compile(r"\{(\d{1,20})[,\d]{0,21}\}|.", re.DOTALL)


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


def _unrolled_length(pattern: str) -> int:
    """About how long the pattern is once its repeats are written out, or else some length over the limit."""
    if re.search(r"\(\?(#|[a-zA-Z]*x)", pattern):  # a comment could hide a repeat
        return MOST_CHARACTERS + 1
    lengths = [0]  # of each group that is open, so far
    repeated = 0  # the length of what a repeat would apply to
    for token in _REPEAT_OR_CHARACTER.finditer(_ESCAPE_OR_SET.sub("x", pattern)):
        if token[0] == "(":
            lengths.append(0)
            continue
        if token[0] == ")" and len(lengths) > 1:
            repeated = lengths.pop()
        elif token[1] or token[0] == "+":
            repeated *= int(token[1] or 1)
        else:
            repeated = 1
        lengths[-1] += repeated
        if lengths[-1] > MOST_CHARACTERS:
            break
    return sum(lengths)


class Patterns:
    """Finds the first of some patterns that `re.match` would match."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self._endings: list[str] = []  # what follows each one's plain beginning
        self._compiled: dict[int, Any] = {}
        self._seconds_left = SECONDS
        self._root = _Node()
        deadline = time.thread_time() + SECONDS
        for number, pattern in enumerate(patterns):
            if len(pattern) > MOST_CHARACTERS or time.thread_time() > deadline:
                raise UnsupportedError("the configured patterns are too long or too many; simplify them")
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
        passed, at_end = self._walk(name, deadline)
        found = None
        ended = {number for node in at_end for number in node.patterns}
        for number in sorted(number for node in passed for number in node.patterns):
            ending = self._endings[number]
            if ending == "$" and number not in ended:
                continue
            if ending in ("", "$") or self._matches_in_full(number, name, deadline):
                found = number
                break
        self._seconds_left = deadline - time.thread_time()
        if self._seconds_left < 0:
            raise UnsupportedError(_TOO_SLOW)
        return found

    def _walk(self, name: str, deadline: float) -> tuple[set[_Node], set[_Node]]:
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
            if len(active) > _MANY_NODES and time.thread_time() > deadline:
                raise UnsupportedError(_TOO_SLOW)
            passed |= active
        return passed, active

    def _matches_in_full(self, number: int, name: str, deadline: float) -> bool:
        import regex  # as `re`, but it can time out; slow to import

        pattern = self._patterns[number]
        try:
            if number not in self._compiled:
                if _unrolled_length(pattern) > MOST_CHARACTERS or time.thread_time() > deadline:
                    raise TimeoutError
                re.compile(pattern)  # the writers use `re`, so it says what is valid
                self._compiled[number] = regex.compile(pattern)
            return bool(self._compiled[number].match(name, timeout=max(deadline - time.thread_time(), 0)))
        except (re.error, regex.error, OverflowError, RecursionError) as error:
            raise UnsupportedError(f"the configured pattern {pattern[:200]!r} is not valid: {error}") from None
        except TimeoutError:
            cause = f"the configured pattern {pattern[:200]!r} takes too long to match"
            raise UnsupportedError(f"{cause}; simplify it") from None


def _enter(node: _Node | None, active: set[_Node]) -> None:
    while node is not None and node not in active:
        active.add(node)
        node = node.steps.get(_ANY_RUN)  # which may be a run of none
