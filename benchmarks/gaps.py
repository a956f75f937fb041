"""How sure a difference between two scores is."""

import random
import statistics
from collections.abc import Callable, Sequence

_RESAMPLINGS = 1000


def interval(gap: Callable[[Sequence[int]], float], count: int) -> dict[str, float]:
    """The 95% bootstrap interval, in points. `gap` scores two methods on the same items."""
    chance = random.Random(0)
    gaps = (gap(chance.choices(range(count), k=count)) for _ in range(_RESAMPLINGS))
    low, *_, high = statistics.quantiles(gaps, n=40)
    return {"gap from": 100 * low, "gap to": 100 * high}
