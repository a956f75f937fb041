"""How sure a difference between two scores is."""

from collections.abc import Callable, Sequence

from scipy import stats


def interval(gap: Callable[[Sequence[int]], float], count: int) -> dict[str, float]:
    """The 95% bootstrap interval, in points. `gap` scores two methods on the same items."""
    options = {"n_resamples": 1000, "method": "percentile", "random_state": 0}
    # It refuses a single item, of which every sample is the same anyway.
    items = [at % count for at in range(max(count, 2))]
    found = stats.bootstrap([items], lambda sample: gap(sample.tolist()), **options)
    low, high = map(float, found.confidence_interval)
    return {"gap from": 100 * low, "gap to": 100 * high}
