"""Times whole models in turn, and words the result."""

import statistics
from collections.abc import Callable, Mapping

from benchmarks.race import progress

Seconds = list[float]  # one for each round


def in_turn(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Seconds]:
    """A step inherits the caches and the heap of the one before, so the order alternates."""
    found: dict[str, Seconds] = {name: [] for name in timers}
    for index in range(rounds):
        progress(f"  timing, round {index + 1} of {rounds}")
        for name in reversed(list(timers)) if index % 2 else timers:
            found[name].append(timers[name]())
    return found


def time_cell(seconds: Seconds) -> str:
    return f"{statistics.median(seconds):.3g} s"


def ratio_cell(other: Seconds, ours: Seconds) -> str:
    """The ratio of the medians, with the lowest and the highest of a single round."""
    ratios = [a / b for a, b in zip(other, ours, strict=True)]
    ratio = statistics.median(other) / statistics.median(ours)
    return f"{ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
