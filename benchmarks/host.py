"""The host's time for a call of `triton`, with the launch itself stubbed. Needs no GPU."""

import contextlib
import io
import itertools
import json
import math
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.race import PASSES, progress
from benchmarks.workload import Workload
from lfattn.table import format_table

BASELINE = "ad31d17"  # the last revision that sent every call through Triton's own launcher
_ROOT = Path(__file__).parents[1]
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
        trees = {"lfattn": _ROOT}
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if _check_out(BASELINE, folder):
            trees[BASELINE] = folder
        timers = {name: stack.enter_context(_timer(tree)) for name, tree in trees.items()}
        best = {name: dict.fromkeys(_CASES, math.inf) for name in timers}
        for index in range(rounds):
            progress(f"  timing, round {index + 1} of {rounds}")
            for case, name in itertools.product(_CASES, timers):
                best[name][case] = min(best[name][case], timers[name](case))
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


def _check_out(revision: str, folder: Path) -> bool:
    try:
        command = ["git", "archive", revision, "lfattn", "backends", "kernels"]
        archive = subprocess.run(command, cwd=_ROOT, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        progress(f"  left out: {revision}, which needs git and this repository's history")
        return False
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return True


@contextlib.contextmanager
def _timer(tree: Path) -> Iterator[Callable[[str], float]]:
    """Each revision has a process of its own, and they take turns."""
    path = os.pathsep.join(filter(None, [str(tree), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name("stubbed_launch.py")],
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def seconds(case: str) -> float:
            assert process.stdin and process.stdout
            print(json.dumps(_CASES[case]), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise RuntimeError(f"The process that times {tree} failed, as printed above.")
            return float(answer)

        yield seconds
