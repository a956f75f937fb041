"""How sure a difference between two scores is."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from scipy import stats

Gap = Callable[[Sequence[int]], float]  # scores two methods on the same sample of the items


def interval(gap: Gap, count: int) -> dict[str, float]:
    """The 95% bootstrap interval, in points."""
    low, high = map(float, _bootstrap(gap, count).confidence_interval)
    return {"gap from": 100 * low, "gap to": 100 * high}


def standard_error(gap: Gap, count: int) -> float:
    return float(_bootstrap(gap, count).standard_error)


def margin(error: float, *seeds: Sequence[float]) -> float:
    """Half of the 95% interval, from the items' standard error and each method's scores by seed.

    This is Welch's, since a bootstrap of a few seeds would be too narrow.
    """
    parts = [(statistics.variance(x) / len(x), len(x) - 1) for x in seeds if len(x) > 1]
    variance = error**2 + sum(x for x, _ in parts)
    doubt = sum(x**2 / freedom for x, freedom in parts)
    return float(stats.t.ppf(0.975, variance**2 / doubt if doubt else math.inf) * variance**0.5)


def _bootstrap(gap: Gap, count: int) -> Any:
    options = {"n_resamples": 1000, "method": "percentile", "random_state": 0}
    # It refuses a single item, of which every sample is the same anyway.
    items = [at % count for at in range(max(count, 2))]
    return stats.bootstrap([items], lambda sample: gap(sample.tolist()), **options)
