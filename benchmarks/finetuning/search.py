"""Chooses a method's options on the development split, by one rule for all methods."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from benchmarks import gaps
from benchmarks.finetuning.study import RATE, Options, Setting

Outcomes = Sequence[Any]


class Trial(NamedTuple):
    change: Options  # to the best setting so far
    score: float
    is_kept: bool


def best(
    start: Setting,
    changes: Sequence[Options],
    run: Callable[[Setting], Outcomes],
    score: Callable[[Outcomes], float],
) -> tuple[Setting, list[Trial]]:
    """Tries each change in turn, and then moves the learning rate until no neighbour is better."""
    kept, outcomes = start, run(start)
    trials = [Trial(start.options, score(outcomes), True)]
    for change in changes:
        found = run(kept.changed(change))
        trials.append(Trial(change, score(found), _is_ahead(found, outcomes, score)))
        if trials[-1].is_kept:
            kept, outcomes = kept.changed(change), found

    rate = kept.options[RATE]
    by_rate = {rate: score(outcomes)}
    while untried := [x for x in _neighbours(rate) if x not in by_rate]:
        by_rate |= {x: score(run(kept.changed({RATE: x}))) for x in untried}
        rate = max(by_rate, key=by_rate.__getitem__)
    trials += [Trial({RATE: x}, by_rate[x], x == rate) for x in sorted(by_rate)]
    return kept.changed({RATE: rate}), trials


def _is_ahead(new: Outcomes, old: Outcomes, score: Callable[[Outcomes], float]) -> bool:
    """By more than a standard error, so that a default doesn't change for a document or two."""

    def lead(sample: Sequence[int]) -> float:
        return score([new[at] for at in sample]) - score([old[at] for at in sample])

    return score(new) - score(old) > gaps.standard_error(lead, len(old))


def _neighbours(rate: float) -> list[float]:
    """In the series 1, 3, 10, 30 and so on."""
    step = round(2 * math.log10(rate))
    return [float(f"{10 ** (x / 2):.0e}") for x in (step - 1, step + 1)]
