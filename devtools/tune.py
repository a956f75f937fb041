"""Time candidate tiles for the Triton kernels, and print this GPU's entry for `tiles.py`.

Compiling is the cost, so all cores compile candidates side by side into Triton's disk cache. Then
one process times them on a quiet GPU, each as a whole pass with one kernel's tiles changed.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, get_args
from unittest import mock

import torch

from benchmarks import race
from benchmarks.contenders import ours
from benchmarks.workload import Workload
from compile_tests.support import compiler
from compile_tests.support.plans import own_plans
from compile_tests.support.rehearsal import gpu_stand_ins
from lfattn import use_backend
from lfattn.core.errors import BackendError
from lfattn.core.table import format_table
from lfattn.kernels.triton import launch
from lfattn.kernels.triton.tiles import Kernel, Tiles, tiles_for

Arch = int | str
KERNELS = get_args(Kernel)
COMPILE_SECONDS, ALL_SECONDS = 200, 280
MARGIN = 1.02  # a candidate must win by more than noise to replace today's tiles
SHOWN = 5  # candidates for each kernel


class Candidate(NamedTuple):
    kernel: Kernel
    tiles: Tiles

    @property
    def which(self) -> str:
        return "forward" if self.kernel == "forward" else "training"

    @contextlib.contextmanager
    def in_use(self, arch: Arch) -> Iterator[None]:
        def choose(kernel: Kernel, *_: object) -> Tiles:
            return self.tiles if kernel == self.kernel else current(kernel, arch)

        with own_plans(), mock.patch.object(launch, "tiles_for", choose), use_backend("triton"):
            yield


def current(kernel: Kernel, arch: Arch) -> Tiles:
    """For half precision and head size 64, which `tiles.py` has a table for."""
    return tiles_for(kernel, arch, 2, 64)


def candidates(arch: Arch) -> list[Candidate]:
    """Today's tiles first, then those that differ least from them, in case time runs out."""
    # With 168 registers each, three programs of four warps fit on an NVIDIA multiprocessor.
    shapes: list[tuple[int, int, int | None]] = [(64, 4, None), (128, 4, None), (128, 8, None)]
    shapes += [] if isinstance(arch, str) else [(64, 4, 168)]
    ranked = []
    for kernel in KERNELS:
        today = current(kernel, arch)
        widths = (32, 64, 128) if kernel == "forward" else (16, 32, 64)
        others = [
            today._replace(
                tile_m=m, tile_n=n, num_warps=warps, num_stages=stages, max_registers=cap
            )
            for (m, warps, cap), n, stages in itertools.product(shapes, widths, (2, 3, 4))
        ]
        for tiles in dict.fromkeys([today, *others]):
            changes = sum(a != b for a, b in zip(tiles, today, strict=True))
            ranked.append((changes, Candidate(kernel, tiles)))
    return [candidate for _, candidate in sorted(ranked, key=lambda pair: pair[0])]


def compile_one(job: tuple[Candidate, Arch, Workload]) -> tuple[Candidate, Any]:
    """In a worker, with no GPU. Sizes are run-time values, so a small input gives the same code."""
    candidate, arch, workload = job
    small = workload.but(device="cpu", batch=1, length=4 * workload.window)
    try:
        with compiler.compile_only(arch) as kernels, candidate.in_use(arch):
            race.steps(ours("triton"), small)[candidate.which]()
        (kernel,) = kernels[f"{candidate.kernel.removeprefix('backward_')}_kernel"]
        return candidate, compiler.report(kernel)
    except Exception as error:  # Triton has no one type for tiles that it can't compile
        return candidate, f"{type(error).__name__}: {str(error)[:100]}"


def compile_all(
    field: list[Candidate], arch: Arch, workload: Workload, workers: int, deadline: float
) -> dict[Candidate, Any]:
    """Each candidate that compiled in time, and its report."""
    reports = {}
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        results = pool.imap_unordered(compile_one, [(x, arch, workload) for x in field])
        with contextlib.suppress(StopIteration, multiprocessing.TimeoutError):
            while True:
                candidate, report = results.next(max(deadline - time.monotonic(), 0))
                if isinstance(report, str):
                    race.progress(f"{candidate} did not compile: {report}")
                else:
                    reports[candidate] = report
    return {x: reports[x] for x in field if x in reports}


def time_all(
    field: Iterable[Candidate], arch: Arch, workload: Workload, rounds: int, deadline: float
) -> tuple[dict[Candidate, float], list[Candidate]]:
    """The best seconds of each candidate that fits the GPU and is right, and the wrong ones."""
    steps = race.steps(ours("triton"), workload)
    with use_backend("chunks"):
        expected = steps["training"]()
    seconds, wrong = {}, []
    for candidate in field:
        if time.monotonic() > deadline:
            break
        try:
            with candidate.in_use(arch):
                race.check(str(candidate), workload, steps[candidate.which](), expected)
            seconds[candidate] = float("inf")
        except (AssertionError, BackendError) as error:
            race.progress(f"{candidate} is left out: {error}")
            wrong += [candidate] if isinstance(error, AssertionError) else []
    # In turn, since a GPU's clock drifts as it warms.
    for index, candidate in itertools.product(range(rounds), seconds):
        if index == 0 or time.monotonic() < deadline:
            with candidate.in_use(arch):
                steps[candidate.which]()
                found = race.seconds_of(steps[candidate.which], workload.device)
            seconds[candidate] = min(seconds[candidate], found)
    return seconds, wrong


def winner(kernel: Kernel, arch: Arch, seconds: dict[Candidate, float]) -> Tiles:
    today = Candidate(kernel, current(kernel, arch))
    own = [x for x in seconds if x.kernel == kernel]
    return min(own, key=lambda x: seconds[x] / (MARGIN if x == today else 1), default=today).tiles


def entry(arch: Arch, seconds: dict[Candidate, float]) -> str:
    """Python source, for `_MOST_USED`."""

    def source(tiles: Tiles) -> str:
        cap = f", max_registers={tiles.max_registers}" if tiles.max_registers else ""
        return f"Tiles({', '.join(map(str, tiles[:-1]))}{cap})"

    lines = [f'        "{x}": {source(winner(x, arch, seconds))},' for x in KERNELS]
    return "\n".join([f"    {arch!r}: {{".replace("'", '"'), *lines, "    },"])


def table(arch: Arch, seconds: dict[Candidate, float], reports: dict[Candidate, Any]) -> str:
    rows = [["kernel", *Tiles._fields, "registers", "spilled", "shared", "us for the pass", ""]]
    for kernel in KERNELS:
        ranked = sorted((x for x in seconds if x.kernel == kernel), key=seconds.__getitem__)
        for rank, x in enumerate(ranked):
            is_current, report = x.tiles == current(kernel, arch), reports[x]
            if rank < SHOWN or is_current:
                cells = (*x.tiles, report.registers, report.spilled, report.shared)
                timed = f"{1e6 * seconds[x]:,.0f}"
                rows.append([kernel, *map(str, cells), timed, "today's" * is_current])
    return format_table(rows)


def main() -> None:
    start = time.monotonic()
    os.environ["LFATTN_VERIFY"] = "0"  # a verdict must not come from a candidate's tiles
    parser = argparse.ArgumentParser(prog="make gpu-tune ARGS=", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with six candidates")
    parser.add_argument("--globals", type=int, default=8, help="global tokens; default: 8")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 16))
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To try this script on the CPU: make gpu-tune ARGS=--rehearse")
    # Long enough that the GPU, not the host, sets the pace.
    workload = Workload("cuda", "bfloat16", batch=4, length=16384, globals=options.globals)
    if options.rehearse:
        workload = workload.but(device="cpu", batch=1, heads=1, length=200, window=32)
    arch = launch.architecture(workload.positions().device)
    field = candidates(arch)
    if options.rehearse:
        field = [x for kernel in KERNELS for x in [y for y in field if y.kernel == kernel][:2]]

    race.progress(f"Compiling {len(field)} candidates for {arch} on {options.workers} cores")
    reports = compile_all(field, arch, workload, options.workers, start + COMPILE_SECONDS)
    race.progress(f"Timing the {len(reports)} that compiled within {COMPILE_SECONDS} s")
    with gpu_stand_ins(options.rehearse):
        rounds = 1 if options.rehearse else 5
        seconds, wrong = time_all(reports, arch, workload, rounds, start + ALL_SECONDS)

    print(f"\nTimed {len(seconds)} of {len(field)} in {time.monotonic() - start:.0f} s: {workload}")
    print(f"\n{table(arch, seconds, reports)}\n")
    if wrong:
        sys.exit(f"Mend the kernels first. These tiles gave wrong results: {wrong}")
    if untimed := [x for x in KERNELS if Candidate(x, current(x, arch)) not in seconds]:
        sys.exit(
            f"Today's tiles for {untimed} were not timed, so nothing can be said to beat them."
        )
    print("In a rehearsal these times mean nothing." * options.rehearse)
    print(f"For _MOST_USED in kernels/triton/tiles.py:\n\n{entry(arch, seconds)}")


if __name__ == "__main__":
    main()
