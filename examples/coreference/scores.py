"""Scores a corpus. Each document is given as its mentions, with the number of each one's entity."""

import collections
import itertools
import statistics

from scorch import scores

from examples.coreference.conll import Span

_METRICS = {"MUC": scores.muc, "B³": scores.b_cubed, "CEAF-e": scores.ceaf_e}


def pairs(entities: list[dict[Span, int]], apart: int) -> set[tuple[int, Span, Span]]:
    """The pairs of mentions of one entity whose starts are at least this many words apart."""
    return {
        (index, a, b)
        for index, found in enumerate(entities)
        for a, b in itertools.combinations(sorted(found), 2)
        if found[a] == found[b] and b[0] - a[0] >= apart
    }


def _clusters(entities: list[dict[Span, int]]) -> list[set[tuple[int, Span]]]:
    found = collections.defaultdict(set)
    for index, mentions in enumerate(entities):
        for span, entity in mentions.items():
            found[index, entity].add((index, span))
    return [cluster for cluster in found.values() if len(cluster) > 1]


def conll_f1(true: list[dict[Span, int]], guessed: list[dict[Span, int]]) -> dict[str, float]:
    """As in CoNLL-2012, counts are summed over documents, and a lone mention is no entity."""
    key, response = _clusters(true), _clusters(guessed)
    found = {name: float(metric(key, response)[2]) for name, metric in _METRICS.items()}
    return found | {"their mean": statistics.fmean(found.values())}
