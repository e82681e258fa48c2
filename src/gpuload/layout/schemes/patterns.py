"""A configuration's regular expressions, matched against layer names.

A giant checkpoint may have a pattern for each of its layers, so trying them in turn would take minutes. But patterns
have a *plain prefix*, of letters, `.` and `.*`. Those prefixes share a trie, which leads a name to the few patterns
that it could match. Only those go to a regular expression engine, and with a timeout, since one can backtrack for ever.
"""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpuload.layout.schemes.layer import UnsupportedError

SECONDS = 5.0  # of CPU time for all the matching
_SECONDS_FOR_A_NAME = 0.001  # on top of that
# Compiling a pattern cannot be timed out, so its size is bounded, with every repeat written out as the compiler does.
MOST_CHARACTERS = 100_000
_MANY_NODES = 64  # a walk through fewer is too quick to be worth timing
_MOST_QUOTED = 200  # characters of a pattern, in a message
_TOO_SLOW = "the configured patterns take too long to match; simplify them"

# A step of the trie is one character, or one of these two.
_ANY = "any character"
_ANY_RUN = "any run of characters"
_WILDCARDS = {".": _ANY, ".*": _ANY_RUN}

# Patterns that take a pattern apart.
_NOT_REPEATED = r"(?![*+?{])"
_PLAIN_STEP = re.compile(rf"(\.\*|\.|\\?[-_/]|\\\.|[A-Za-z0-9]){_NOT_REPEATED}")  # a wildcard, or one literal character
_PLAIN_PREFIX = re.compile(rf"(?:\^{_NOT_REPEATED})?(?:{_PLAIN_STEP.pattern})*")
_ESCAPE_OR_SET = re.compile(r"\\.|\[\^?\]?(?:\\.|[^]\\])*\]?", re.DOTALL)  # in these, "(" and "|" mean themselves
_INLINE_FLAG = re.compile(r"\(\?[^:=!<P]")
_COMMENT_OR_VERBOSE_FLAG = re.compile(r"\(\?(#|[a-zA-Z]*x)")
_REPEAT_OR_CHARACTER = re.compile(r"\{(?P<least>\d{1,20})[,\d]{0,21}\}|.", re.DOTALL)


@dataclass(eq=False, slots=True)
class _Node:
    """The patterns whose plain prefix ends here, and the steps that lead on."""

    repeats: bool = False  # it was reached by `.*`, so any character leads back to it
    steps: dict[str, _Node] = field(default_factory=dict)
    patterns: list[int] = field(default_factory=list)  # by number


class _Candidates(NamedTuple):
    """The numbers of the patterns whose plain prefix matches a name."""

    at_the_start: list[int]  # in order
    of_the_whole: set[int]  # those whose prefix matches all of it


class Patterns:
    """Finds the first of some patterns that `re.match` would match."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self._endings: list[str] = []  # what follows each one's plain prefix
        self._compiled: dict[int, Any] = {}
        self._seconds_left = SECONDS
        self._root = _Node()
        deadline = time.thread_time() + SECONDS
        for number, pattern in enumerate(patterns):
            if len(pattern) > MOST_CHARACTERS or time.thread_time() > deadline:
                raise UnsupportedError("the configured patterns are too long or too many; simplify them")
            prefix = _plain_prefix(pattern)
            self._endings.append(pattern.removeprefix(prefix))
            self._node_for(prefix).patterns.append(number)

    def _node_for(self, prefix: str) -> _Node:
        """The node at the end of a plain prefix. The way to it is added to the trie."""
        node = self._root
        for text in _PLAIN_STEP.findall(prefix):
            character = text[-1]  # without its backslash
            step = _WILDCARDS.get(text, character)
            if step not in node.steps:
                node.steps[step] = _Node(repeats=step == _ANY_RUN)
            node = node.steps[step]
        return node

    def first_match(self, name: str) -> int | None:
        """The number of the first pattern that matches the start of the name."""
        if not self._patterns:
            return None
        deadline = time.thread_time() + self._seconds_left + _SECONDS_FOR_A_NAME
        number = self._first_match(name, deadline)
        self._seconds_left = deadline - time.thread_time()
        if self._seconds_left < 0:
            raise UnsupportedError(_TOO_SLOW)
        return number

    def _first_match(self, name: str, deadline: float) -> int | None:
        candidates = self._candidates(name, deadline)
        for number in candidates.at_the_start:
            ending = self._endings[number]
            if ending == "":
                is_match = True
            elif ending == "$":
                is_match = number in candidates.of_the_whole
            else:
                is_match = self._matches_in_full(number, name, deadline)
            if is_match:
                return number
        return None

    def _candidates(self, name: str, deadline: float) -> _Candidates:
        """Walk the trie. A wildcard and a letter may both lead on, so the walk is at several nodes at once."""
        current: set[_Node] = set()
        _enter(self._root, current)
        visited = set(current)
        for character in name:
            following: set[_Node] = set()
            for node in current:
                if node.repeats:
                    _enter(node, following)
                _enter(node.steps.get(character), following)
                _enter(node.steps.get(_ANY), following)
            current = following
            if not current:
                break
            if len(current) > _MANY_NODES and time.thread_time() > deadline:
                raise UnsupportedError(_TOO_SLOW)
            visited |= current
        return _Candidates(sorted(_patterns_at(visited)), _patterns_at(current))

    def _matches_in_full(self, number: int, name: str, deadline: float) -> bool:
        import regex  # as `re`, but it can time out; slow to import

        pattern = self._patterns[number]
        try:
            if number not in self._compiled:
                if _unrolled_length(pattern) > MOST_CHARACTERS or time.thread_time() > deadline:
                    raise TimeoutError
                re.compile(pattern)  # the writers use `re`, so it says what is valid
                self._compiled[number] = regex.compile(pattern)
            seconds = max(deadline - time.thread_time(), 0)
            return self._compiled[number].match(name, timeout=seconds) is not None
        except (re.error, regex.error, OverflowError, RecursionError) as error:
            cause = f"is not valid: {error}"
        except TimeoutError:
            cause = "takes too long to match; simplify it"
        raise UnsupportedError(f"the configured pattern {pattern[:_MOST_QUOTED]!r} {cause}")


def _enter(node: _Node | None, nodes: set[_Node]) -> None:
    """Add a node, and those that follow it by `.*`, which may match nothing."""
    while node is not None and node not in nodes:
        nodes.add(node)
        node = node.steps.get(_ANY_RUN)


def _patterns_at(nodes: set[_Node]) -> set[int]:
    numbers = set()
    for node in nodes:
        if node.patterns:
            numbers.update(node.patterns)
    return numbers


def _plain_prefix(pattern: str) -> str:
    """The plain steps with which every match of the pattern has to begin."""
    structure = _ESCAPE_OR_SET.sub("", pattern)
    if _INLINE_FLAG.search(structure):  # it may change what the prefix means
        return ""
    depth = 0
    for mark in re.findall(r"[()|]", structure):
        if mark == "(":
            depth += 1
        elif mark == ")":
            depth -= 1
        elif depth <= 0:  # a "|" outside all groups, so the prefix would belong to one alternative only
            return ""
    prefix = _PLAIN_PREFIX.match(pattern)
    return prefix.group() if prefix else ""


def _unrolled_length(pattern: str) -> int:
    """About how long the pattern is once its repeats are written out, or else some length over the limit."""
    if _COMMENT_OR_VERBOSE_FLAG.search(pattern):  # a comment could hide a repeat
        return MOST_CHARACTERS + 1
    open_groups = [0]  # the length of each so far, outermost first
    last_item = 0  # the length of what a repeat would apply to
    for token in _REPEAT_OR_CHARACTER.finditer(_ESCAPE_OR_SET.sub("x", pattern)):
        text = token.group()
        if text == "(":
            open_groups.append(0)
            continue
        if text == ")" and len(open_groups) > 1:
            last_item = open_groups.pop()
        elif token["least"]:
            last_item *= int(token["least"])
        elif text != "+":  # which writes the last item out once more
            last_item = 1
        open_groups[-1] += last_item
        if open_groups[-1] > MOST_CHARACTERS:
            break
    return sum(open_groups)
