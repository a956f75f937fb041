"""Scores a corpus. Each document is given as its mentions, with the number of each one's entity."""

import collections
import itertools
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from scorch import scores

from examples.coreference.conll import Span

# Each metric, and what an entity of this many mentions adds to its denominators.
_METRICS: dict[str, tuple[Any, Callable[[int], int]]] = {
    "MUC": (scores.muc, lambda size: size - 1),
    "B³": (scores.b_cubed, lambda size: size),
    "CEAF-e": (scores.ceaf_e, lambda size: 1),
}
Counts = Sequence[float]  # recall's numerator and denominator, then precision's


def pairs(entities: list[dict[Span, int]], apart: int) -> set[tuple[int, Span, Span]]:
    """The pairs of mentions of one entity whose starts are at least this far apart."""
    return {
        (index, a, b)
        for index, found in enumerate(entities)
        for a, b in itertools.combinations(sorted(found), 2)
        if found[a] == found[b] and b[0] - a[0] >= apart
    }


def _clusters(mentions: dict[Span, int]) -> list[set[Span]]:
    """As in CoNLL-2012, a lone mention is no entity."""
    found = collections.defaultdict(set)
    for span, entity in mentions.items():
        found[entity].add(span)
    return [cluster for cluster in found.values() if len(cluster) > 1]


def counts(true: dict[Span, int], guessed: dict[Span, int]) -> dict[str, Counts]:
    """One document's, for each metric."""
    key, response = _clusters(true), _clusters(guessed)
    # scorch's CEAF raises if the sides have no mention in common.
    meet = any(a & b for a in key for b in response)
    found: dict[str, Counts] = {}
    for name, (metric, weight) in _METRICS.items():
        recall, precision, _ = map(float, metric(key, response) if meet else (0, 0, 0))
        wanted, given = (sum(weight(len(x)) for x in side) for side in (key, response))
        found[name] = recall * wanted, wanted, precision * given, given
    return found


def f1(documents: Iterable[Counts]) -> float:
    """Counts are summed over documents, as the official scorer does."""
    found, wanted, right, given = map(sum, zip(*documents, strict=True))
    return float(statistics.harmonic_mean([found / (wanted or 1), right / (given or 1)]))


def conll_f1(true: list[dict[Span, int]], guessed: list[dict[Span, int]]) -> dict[str, float]:
    each = [counts(*sides) for sides in zip(true, guessed, strict=True)]
    found = {name: f1(x[name] for x in each) for name in _METRICS}
    return found | {"their mean": statistics.fmean(found.values())}
