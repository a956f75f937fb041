"""The host's time for a call of `triton`, with the launch itself stubbed. Needs no GPU."""

import functools
import itertools
import statistics

from benchmarks import turns
from benchmarks.race import PASSES
from benchmarks.workers import worker
from benchmarks.workload import Workload
from lfattn.core.table import format_table

_CASES = {
    f"{which}, {'masks' if masked else 'no masks'}, {'repeated' if repeated else 'new length'}": (
        which == "training",
        masked,
        repeated,
    )
    for repeated, masked, which in itertools.product((True, False), (True, False), PASSES)
}


def measure(base: Workload, rounds: int) -> dict[str, float]:
    """The median seconds by case. The shapes are fixed, since they change nothing."""
    with worker("stubbed_launch.py") as ask:
        timers = {name: functools.partial(ask, case) for name, case in _CASES.items()}
        return {name: statistics.median(x) for name, x in turns.in_turn(timers, rounds).items()}


def report(results: dict[str, float]) -> str:
    return format_table([["call", "µs"], *([x, f"{s * 1e6:.0f}"] for x, s in results.items())])
