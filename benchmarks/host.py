"""The host's time for a call of `triton`, with the launch itself stubbed. Needs no GPU."""

import contextlib
import itertools
import math

from benchmarks.race import PASSES, progress
from benchmarks.workers import BASELINE, ROOT, baseline_tree, worker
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


def measure(base: Workload, rounds: int) -> dict[str, dict[str, float]]:
    """The best seconds by revision and case. The shapes are fixed, since they change nothing."""
    with contextlib.ExitStack() as stack:
        trees = {"lfattn": ROOT, BASELINE: stack.enter_context(baseline_tree())}
        timers = {
            name: stack.enter_context(worker("stubbed_launch.py", tree=tree))
            for name, tree in trees.items()
            if tree is not None
        }
        best = {name: dict.fromkeys(_CASES, math.inf) for name in timers}
        for index in range(rounds):
            progress(f"  timing, round {index + 1} of {rounds}")
            for case, name in itertools.product(_CASES, timers):
                best[name][case] = min(best[name][case], timers[name](_CASES[case]))
    return best


def report(results: dict[str, dict[str, float]]) -> str:
    rows = [["call", *(f"{name}, µs" for name in results)]]
    for case in results["lfattn"]:
        rows.append([case, *(f"{times[case] * 1e6:.0f}" for times in results.values())])
    if BASELINE in results:
        rows[0].append("ratio")
        for row in rows[1:]:
            row.append(f"{results['lfattn'][row[0]] / results[BASELINE][row[0]]:.2f}")
    return format_table(rows)
