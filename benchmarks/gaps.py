"""How sure a difference between two scores is.

A `gap` scores two methods on one sample of each kind of item, such as documents and seeds.
`counts` says how many items there are of each kind.
"""

from collections.abc import Callable
from typing import Any

from scipy import stats


def interval(gap: Callable[..., float], *counts: int) -> dict[str, float]:
    """The 95% bootstrap interval, in points."""
    low, high = map(float, _bootstrap(gap, counts).confidence_interval)
    return {"gap from": 100 * low, "gap to": 100 * high}


def standard_error(gap: Callable[..., float], *counts: int) -> float:
    return float(_bootstrap(gap, counts).standard_error)


def _bootstrap(gap: Callable[..., float], counts: tuple[int, ...]) -> Any:
    options = {"n_resamples": 1000, "method": "percentile", "random_state": 0}
    # It refuses a single item, of which every sample is the same anyway.
    items = [[at % count for at in range(max(count, 2))] for count in counts]
    return stats.bootstrap(items, lambda *samples: gap(*(x.tolist() for x in samples)), **options)
