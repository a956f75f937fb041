"""Times contenders in turn, round after round, once each has shown that it is right."""

import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import lfattn
from benchmarks.contenders import Contender, ours
from benchmarks.timing import wait_for
from benchmarks.workload import Workload
from lfattn.core.errors import BrokenBackendError
from lfattn.tools.selftest import TOLERANCE

PASSES = ("forward", "training")  # training is forward and backward
CANNOT = (NotImplementedError, lfattn.BackendError, torch.OutOfMemoryError)
Step = Callable[[], Sequence[Tensor]]
# A quick step is the more easily disturbed, so it gets several turns in a round.
SECONDS_PER_ROUND, MOST_TURNS = 0.5, 20


class Entry(NamedTuple):
    name: str
    contender: Contender
    workload: Workload


class Runner(NamedTuple):
    """One pass of a contender that has shown that it is right."""

    which: str
    name: str
    backend: str
    step: Step


def entries(workload: Workload, contenders: Sequence[Contender]) -> list[Entry]:
    return [Entry(contender.name, contender, workload) for contender in contenders]


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def steps(contender: Contender, workload: Workload) -> dict[str, Step]:
    attend = contender.build(workload)
    query, key, value, grad = workload.tensors()
    detached = [x.detach() for x in (query, key, value)]

    def forward() -> Sequence[Tensor]:
        with torch.no_grad():
            return [attend(*detached)]

    def training() -> Sequence[Tensor]:
        out = attend(query, key, value)
        return [out.detach(), *torch.autograd.grad(out, (query, key, value), grad)]

    if workload.device == "cpu" and not contender.trains_on_cpu:
        return {"forward": forward}
    return {"forward": forward, "training": training}


def race(
    field: Sequence[Entry], rounds: int, extras: Sequence[Runner] = ()
) -> dict[str, dict[str, float]]:
    torch.compiler.reset()  # or many races would reach Dynamo's limit on recompiles
    return fastest([*extras, *checked(field)], field[0].workload.device, rounds)


def fastest(runners: Sequence[Runner], device: str, rounds: int) -> dict[str, dict[str, float]]:
    """The median seconds by pass and name; of several variants, the fastest one's."""
    found: dict[str, dict[str, float]] = {which: {} for which in PASSES}
    times = median_times(runners, device, rounds)
    for runner, seconds in zip(runners, times, strict=True):
        named = found[runner.which]
        named[runner.name] = min(named.get(runner.name, seconds), seconds)
    return found


def checked(field: Sequence[Entry]) -> list[Runner]:
    """What can't run is left out, and said."""
    runners = []
    expected: dict[Workload, Sequence[Tensor]] = {}
    for name, contender, workload in field:
        progress(f"  checking {name}")
        task = contender.task(workload)
        if task not in expected:
            torch.manual_seed(0)
            expected = {task: run_seeded("chunks", steps(ours("chunks"), task)["training"])}
        try:
            torch.manual_seed(0)
            for which, step in steps(contender, task).items():
                check(name, task, run_seeded(contender.backend, step), expected[task])
                runners.append(Runner(which, name, contender.backend, step))
        except Exception as error:
            if contender.name.startswith("lfattn") and not _declined(error):
                raise
            progress(f"    left out: {type(error).__name__}: {str(error).splitlines()[0][:200]}")
    return runners


def median_times(runners: Sequence[Runner], device: str, rounds: int) -> list[float]:
    times: list[list[float]] = [[] for _ in runners]

    def take(turns: list[int], order: random.Random) -> None:
        # A step inherits the caches and the heap of the one before, so the order changes.
        for at in order.sample(turns, len(turns)):
            with lfattn.use_backend(runners[at].backend):
                times[at].append(seconds_of(runners[at].step, device))

    for index in range(rounds):
        progress(f"  timing, round {index + 1} of {rounds}")
        order = random.Random(index)
        take(list(range(len(runners))), order)
        if device == "cpu":
            take(_further_turns(runners, [*map(statistics.median, times)]), order)
    return [*map(statistics.median, times)]


def _further_turns(runners: Sequence[Runner], seconds: Sequence[float]) -> list[int]:
    """Indices of runners. Of a peer's variants, the fastest so far gets them."""
    variants = defaultdict(list)
    for at, runner in enumerate(runners):
        variants[runner.which, runner.name].append(at)
    best = [min(group, key=seconds.__getitem__) for group in variants.values()]
    turns = {at: min(round(SECONDS_PER_ROUND / seconds[at]), MOST_TURNS) for at in best}
    return [at for at, count in turns.items() for _ in range(1, count)]


def _declined(error: Exception) -> bool:
    return isinstance(error, CANNOT) and not isinstance(error, BrokenBackendError)


def run_seeded(backend: str, step: Step) -> Sequence[Tensor]:
    torch.manual_seed(1)
    with lfattn.use_backend(backend):
        return step()


def check(name: str, task: Workload, found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for x, truth in zip(found, expected, strict=False):
        error = float((x.float() - truth.float()).abs().max() / truth.abs().max().clamp(min=1))
        # Both sides round, and some peers do their softmax in half precision.
        if not error <= 4 * TOLERANCE[task.torch_dtype]:
            raise AssertionError(f"{name} is off by {error:.2g} on {task}, so it is not timed.")


def seconds_of(step: Callable[[], object], device: str) -> float:
    """Short steps are repeated back to back, as a model's layers would run them."""

    def mean_of(count: int) -> float:
        wait_for(device)
        start = time.perf_counter()
        for _ in range(count):
            step()
        wait_for(device)
        return (time.perf_counter() - start) / count

    once = mean_of(1)
    return once if once > 0.01 else mean_of(min(int(0.02 / once), 100))
