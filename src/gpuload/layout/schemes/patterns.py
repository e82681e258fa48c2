"""A configuration's regular expressions, matched against layer names.

A giant checkpoint may have a pattern for each of its layers, so trying them in turn would take minutes. But patterns
have a *plain prefix*, of letters, `.`, `.*` and a last `$`. The prefixes share a trie, which leads a name to the few
patterns that it could match. Only those are compiled, and they run with a timeout, since one can backtrack for ever.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from gpuload.layout.schemes.layer import UnsupportedError

SECONDS = 5.0  # of CPU time for all the matching
_SECONDS_FOR_A_NAME = 0.001  # on top of that
# Compiling a pattern cannot be timed out, so its size is bounded, with every repeat written out as the compiler does.
MOST_CHARACTERS = 100_000
_MANY_NODES = 64  # a walk through fewer is too quick to be worth timing
_MOST_QUOTED = 200  # characters of a pattern, in a message
_TOO_SLOW = "the configured patterns take too long to match; simplify them"

# A step of the trie is one character, or one of these three.
_ANY = "any character"
_ANY_RUN = "any run of characters"
_END = "the end of the name"
_SPECIAL_STEPS = {".": _ANY, ".*": _ANY_RUN, "$": _END}

# PatternTable that take a pattern apart.
_NOT_REPEATED = r"(?![*+?{])"
_PLAIN_STEP = re.compile(rf"(\.\*|\.|\\?[-_/]|\\\.|[A-Za-z0-9]|\$\Z){_NOT_REPEATED}")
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


class PatternTable:
    """A mapping from regular expressions to values. A name gets the value of the first pattern that `re.match` takes.

    PatternTable([(r".*down_proj", 8), (r".*mlp", 4)]).find("layers.0.mlp.up_proj")  # 4
    """

    def __init__(self, entries: Iterable[tuple[str, Any]]) -> None:
        self._entries = list(entries)
        self._plain: set[int] = set()  # the patterns that are all prefix, so that the trie alone decides
        self._compiled: dict[int, Any] = {}
        self._seconds_left = SECONDS
        self._root = _Node()
        deadline = time.thread_time() + SECONDS
        for number, (pattern, _) in enumerate(self._entries):
            if len(pattern) > MOST_CHARACTERS or time.thread_time() > deadline:
                raise UnsupportedError("the configured patterns are too long or too many; simplify them")
            prefix = _plain_prefix(pattern)
            if prefix == pattern:
                self._plain.add(number)
            node = self._root
            for text in _PLAIN_STEP.findall(prefix):
                step = _SPECIAL_STEPS.get(text, text[-1])  # a literal character loses its backslash
                if step not in node.steps:
                    node.steps[step] = _Node(repeats=step == _ANY_RUN)
                node = node.steps[step]
            node.patterns.append(number)

    def find(self, *names: str, default: Any = None) -> Any:
        """Return the value of the first pattern that matches the start of any of the names, or else `default`."""
        if not self._entries:
            return default
        deadline = time.thread_time() + self._seconds_left + _SECONDS_FOR_A_NAME * len(names)
        candidates = sorted((number, name) for name in names for number in self._find_candidates(name, deadline))
        value = default
        for number, name in candidates:
            if number in self._plain or self._matches(number, name, deadline):
                _, value = self._entries[number]
                break
        self._seconds_left = deadline - time.thread_time()
        if self._seconds_left < 0:
            raise UnsupportedError(_TOO_SLOW)
        return value

    def _find_candidates(self, name: str, deadline: float) -> list[int]:
        """Return the numbers of the patterns whose plain prefix matches the start of the name."""
        current: set[_Node] = set()  # a wildcard and a letter may both lead on, so the walk is at several nodes at once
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
        for node in current:
            _enter(node.steps.get(_END), visited)
        return [number for node in visited for number in node.patterns]

    def _matches(self, number: int, name: str, deadline: float) -> bool:
        import regex  # as `re`, but it can time out; slow to import

        pattern, _ = self._entries[number]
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


def _plain_prefix(pattern: str) -> str:
    """Return the plain steps with which every match of the pattern has to begin."""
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
    """Estimate the pattern's length with its repeats written out. The count stops once it is over the limit."""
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
