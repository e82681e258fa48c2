"""A configuration's patterns pick what `re.match` would, however many there are."""

import random
import re

import pytest
import regex

from gpuload.layout.schemes import patterns
from gpuload.layout.schemes.layer import UnsupportedError
from gpuload.layout.schemes.patterns import PatternTable

STEPS = ["a", "b", "1", ".", ".*", r"\.", "_", "$", "^", "|", "*", "+", "?", "{2}", "(a|b)", "[a.]", r"\d", "(?i)", "A"]


def numbered(some):
    return PatternTable((pattern, number) for number, pattern in enumerate(some))


def random_pattern(rng):
    while True:
        pattern = "".join(rng.choices(STEPS, k=rng.randrange(6)))
        try:
            re.compile(pattern)
        except re.error:
            continue
        return pattern


@pytest.mark.parametrize("seed", range(4))
def test_the_first_match_is_that_of_re(seed):
    rng, outcomes = random.Random(seed), set()
    for _ in range(300):
        some = [random_pattern(rng) for _ in range(4)]
        table = numbered(some)
        for name in ("".join(rng.choices("ab1._A", k=rng.randrange(6))) for _ in range(20)):
            expected = next((number for number, pattern in enumerate(some) if re.match(pattern, name)), None)
            assert table.find(name) == expected, (some, name)
            outcomes.add(expected)
    assert outcomes == {None, 0, 1, 2, 3}


def test_a_pattern_for_each_of_thousands_of_layers_stays_within_the_time_limit():
    """Trying them in turn would take 12 million matches, and so be refused."""
    table = numbered([rf".*layers\.{n}\.mlp\.up_proj$" for n in range(5000)])
    assert [table.find(f"model.layers.{n}.mlp.up_proj") for n in range(5000)] == list(range(5000))


def test_the_first_pattern_wins_whichever_name_it_matches():
    assert numbered(["b", "a"]).find("a", "b") == 0


def test_a_pattern_that_backtracks_for_ever_is_refused(monkeypatch):
    monkeypatch.setattr(patterns, "SECONDS", 0.05)
    with pytest.raises(UnsupportedError, match="too long"):
        numbered(["(a|aa)+$"]).find("a" * 80 + "b")


@pytest.mark.parametrize(
    "pattern",
    [
        "(?:a{60000}){60000}",
        "((a{999}){999}){999}",
        "(" * 40 + "a" + ")+" * 40,
        "(?x)(a{60000}) {60000}",
        "a" * (patterns.MOST_CHARACTERS + 1),
    ],
    ids=range(5),
)
def test_a_pattern_that_would_not_fit_in_memory_is_never_compiled(pattern, monkeypatch):
    monkeypatch.setattr(regex, "compile", None)
    with pytest.raises(UnsupportedError, match="too long"):
        numbered([pattern]).find("a")


def test_a_long_list_of_layers_with_counted_digits_is_ordinary():
    pattern = "|".join(rf"layers\.{n}\.experts\.\d{{1,3}}\.(up|down)+_proj" for n in range(200))
    assert numbered([pattern]).find("layers.199.experts.12.up_proj") == 0


def test_a_flood_of_patterns_is_refused(monkeypatch):
    monkeypatch.setattr(patterns, "SECONDS", 0.01)
    with pytest.raises(UnsupportedError, match="too many"):
        numbered([f".*{n}.*" for n in range(10**6)])
