"""Time candidate tiles for the Triton kernels, and print this GPU's entries for `tiles.py`.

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
# Long enough that the GPU, not the host, sets the pace.
_ENCODER = Workload("cuda", "bfloat16", batch=4, length=16384)
_DECODER = _ENCODER.but(batch=2, heads=8, globals=0, padding=1)
WORKLOADS = {
    "half": _ENCODER,
    "dropout": _ENCODER.but(dropout_p=0.1),
    "float32": _ENCODER.but(dtype="float32", batch=2),
    "128": _DECODER.but(size=128, window=1024),
    "256": _DECODER.but(size=256),
}
COMPILING_SHARE = 0.75  # of the time
MARGIN = 1.02  # a candidate must win by more than noise to replace today's tiles
SHOWN = 5  # candidates for each kernel


class Candidate(NamedTuple):
    workload: Workload
    kernel: Kernel
    tiles: Tiles

    @property
    def which(self) -> str:
        return "forward" if self.kernel == "forward" else "training"

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        def choose(kernel: Kernel, *shape: Any) -> Tiles:
            return self.tiles if kernel == self.kernel else tiles_for(kernel, *shape)

        with own_plans(), mock.patch.object(launch, "tiles_for", choose), use_backend("triton"):
            yield


def key(arch: Arch, w: Workload) -> tuple[Arch, int, int, bool]:
    """What `tiles_for` goes by."""
    return arch, w.torch_dtype.itemsize, w.size, not w.dropout_p


def current(arch: Arch, workload: Workload, kernel: Kernel) -> Candidate:
    return Candidate(workload, kernel, tiles_for(kernel, *key(arch, workload)))


def candidates(arch: Arch, workloads: Iterable[Workload]) -> list[Candidate]:
    """Today's tiles first, then those that differ least from them, in case time runs out."""
    ranked: list[tuple[int, Candidate]] = []
    for workload, kernel in itertools.product(workloads, KERNELS):
        ranked += _variations(arch, current(arch, workload, kernel))
    return [candidate for _, candidate in sorted(ranked, key=lambda pair: pair[0])]


def _variations(arch: Arch, today: Candidate) -> Iterator[tuple[int, Candidate]]:
    """Each with its distance from today's tiles, which are among them."""
    old = today.tiles
    # Rows, warps and a cap on registers. On an NVIDIA multiprocessor, a cap of 168 makes room for
    # twelve warps, and one of 128 for sixteen.
    own = old.tile_m, old.num_warps, old.max_registers
    programs = [own, (64, 4, None), (128, 8, None)]
    programs += [(64, 8, None)] if today.workload.size > 128 else []
    programs += [] if isinstance(arch, str) else [(64, 4, 168), (64, 4, 128), (128, 8, 128)]
    widths = sorted({old.tile_n, 32, 64, 128 if today.kernel == "forward" else 16})
    for program, width, stages in itertools.product(dict.fromkeys(programs), widths, (1, 2, 3)):
        rows, warps, cap = program
        candidate = today._replace(tiles=Tiles(rows, width, warps, stages, old.tile_global, cap))
        distance = (program != own) + (width != old.tile_n)
        if stages != old.num_stages:
            distance += 2 if stages == 1 else 1  # one stage turns the pipelining off
        if candidate == today or _may_fit(candidate):
            yield distance, candidate


def _may_fit(candidate: Candidate) -> bool:
    """Whether its accumulators and scores leave a thread some registers for all else."""
    tiles, size = candidate.tiles, candidate.workload.size
    columns = size * (2 if candidate.kernel == "backward_key" else 1)
    columns += tiles.tile_n * (1 if candidate.kernel == "forward" else 2)
    return tiles.tile_m * columns // (32 * tiles.num_warps) + 56 <= (tiles.max_registers or 255)


def compile_one(job: tuple[Candidate, Arch]) -> tuple[Candidate, Any]:
    """In a worker, with no GPU. Sizes are run-time values, so a small input gives the same code."""
    candidate, arch = job
    small = candidate.workload.but(device="cpu", batch=1, length=4 * candidate.workload.window)
    try:
        with compiler.compile_only(arch) as kernels, candidate.in_use():
            race.steps(ours("triton"), small)[candidate.which]()
        (kernel,) = kernels[f"{candidate.kernel.removeprefix('backward_')}_kernel"]
        return candidate, compiler.report(kernel)
    except Exception as error:  # Triton has no one type for tiles that it can't compile
        return candidate, f"{type(error).__name__}: {str(error)[:100]}"


def compile_all(
    field: list[Candidate], arch: Arch, workers: int, deadline: float
) -> dict[Candidate, Any]:
    """Each candidate that compiled in time, and its report."""
    reports = {}
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        results = pool.imap_unordered(compile_one, [(x, arch) for x in field])
        with contextlib.suppress(StopIteration, multiprocessing.TimeoutError):
            while True:
                candidate, report = results.next(max(deadline - time.monotonic(), 0))
                if isinstance(report, str):
                    race.progress(f"{candidate.tiles} did not compile: {report}")
                else:
                    reports[candidate] = report
    return {x: reports[x] for x in field if x in reports}


def time_all(
    field: list[Candidate], rounds: int, deadline: float
) -> tuple[dict[Candidate, float], list[Candidate]]:
    """The best seconds of each candidate that fits the GPU and is right, and the wrong ones."""
    steps = {w: race.steps(ours("triton"), w) for w in {x.workload for x in field}}
    expected = {w: race.run_seeded("chunks", passes["training"]) for w, passes in steps.items()}
    seconds, wrong = {}, []
    for x in itertools.takewhile(lambda _: time.monotonic() < deadline, field):
        try:
            with x.in_use():
                found = race.run_seeded("triton", steps[x.workload][x.which])
            race.check(str(x.tiles), x.workload, found, expected[x.workload])
            seconds[x] = float("inf")
        except (AssertionError, BackendError) as error:
            race.progress(f"{x.tiles} is left out: {error}")
            wrong += [x] if isinstance(error, AssertionError) else []
    # In turn, since a GPU's clock drifts as it warms.
    for index, x in itertools.product(range(rounds), seconds):
        if index == 0 or time.monotonic() < deadline:
            with x.in_use():
                step = steps[x.workload][x.which]
                step()
                seconds[x] = min(seconds[x], race.seconds_of(step, x.workload.device))
    return seconds, wrong


def ranking(today: Candidate, seconds: dict[Candidate, float]) -> list[Candidate]:
    """Of the candidates for one workload's kernel, the best first."""
    rivals = [x for x in seconds if (x.workload, x.kernel) == (today.workload, today.kernel)]
    return sorted(rivals, key=lambda x: seconds[x] / (MARGIN if x == today else 1))


def entry(arch: Arch, workload: Workload, seconds: dict[Candidate, float]) -> str:
    """Python source, for `_TABLE`."""

    def source(kernel: Kernel) -> str:
        tiles = ranking(current(arch, workload, kernel), seconds)[0].tiles
        cap = f", max_registers={tiles.max_registers}" if tiles.max_registers else ""
        return f'        "{kernel}": Tiles({", ".join(map(str, tiles[:-1]))}{cap}),'

    head = f"    {key(arch, workload)}: {{".replace("'", '"')
    return "\n".join([head, *map(source, KERNELS), "    },"])


def table(
    arch: Arch, workload: Workload, seconds: dict[Candidate, float], reports: dict[Candidate, Any]
) -> str:
    rows = [["kernel", *Tiles._fields, "registers", "reloads", "shared", "us for the pass", ""]]
    for kernel in KERNELS:
        today = current(arch, workload, kernel)
        for rank, x in enumerate(ranking(today, seconds)):
            if rank < SHOWN or x == today:
                report = reports[x]
                cells = (*x.tiles, report.registers, sum(report.reloads), report.shared)
                timed = f"{1e6 * seconds[x]:,.0f}"
                rows.append([kernel, *map(str, cells), timed, "today's" * (x == today)])
    return format_table(rows)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make gpu-tune ARGS=", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with six candidates")
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all"
    )
    parser.add_argument("--minutes", type=float, default=5, help="default: 5")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 16))
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To try this script on the CPU: make gpu-tune ARGS=--rehearse")
    return options


def main() -> None:
    start, options = time.monotonic(), parse()
    # A verdict must not come from a candidate's tiles.
    os.environ.update(LFATTN_VERIFY="0", OMP_NUM_THREADS="1")
    workloads = [WORKLOADS[name] for name in options.workloads]
    if options.rehearse:
        workloads = [workloads[0].but(device="cpu", batch=1, heads=1, length=200, window=32)]
    arch = launch.architecture(workloads[0].positions().device)
    field = candidates(arch, workloads)
    if options.rehearse:
        field = [x for kernel in KERNELS for x in [y for y in field if y.kernel == kernel][:2]]

    race.progress(f"Compiling {len(field)} candidates for {arch} on {options.workers} cores")
    limit = 60 * options.minutes
    reports = compile_all(field, arch, options.workers, start + COMPILING_SHARE * limit)
    race.progress(f"Timing the {len(reports)} that compiled in time")
    with gpu_stand_ins(options.rehearse):
        seconds, wrong = time_all(list(reports), 1 if options.rehearse else 5, start + limit)

    print(f"\nTimed {len(seconds)} of {len(field)} in {time.monotonic() - start:.0f} s")
    for workload in workloads:
        print(f"\n{workload}\n\n{table(arch, workload, seconds, reports)}\n")
    if wrong:
        sys.exit(f"Mend the kernels first. These tiles gave wrong results: {wrong}")
    if any(current(arch, *x) not in seconds for x in itertools.product(workloads, KERNELS)):
        sys.exit("Today's tiles were not all timed, so nothing can be said to beat them.")
    print("In a rehearsal these times mean nothing." * options.rehearse)
    print("For _TABLE in kernels/triton/tiles.py:\n")
    print("\n".join(entry(arch, workload, seconds) for workload in workloads))


if __name__ == "__main__":
    main()
