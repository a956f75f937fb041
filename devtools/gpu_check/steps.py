"""The steps of `make gpu-check`. Each runs in a process of its own, and tells what it finds."""

import contextlib
import dataclasses
import io
import multiprocessing
import os
import traceback
from collections.abc import Callable
from typing import Any

import pytest

import lfattn
from benchmarks import gpu, gpu_models, race, windowed
from benchmarks.contenders import FLEX, Contender
from benchmarks.workload import Workload
from compile_tests.support.rehearsal import gpu_stand_ins
from compile_tests.support.tools import ROOT
from devtools.gpu_check.ledger import FAILED, NOT_RUN, OK, UNFINISHED, Awaited, News, Outcome

Tell = Callable[[News], None]
Job = tuple[Any, ...]  # a function, and its arguments
WORKERS = min(os.cpu_count() or 1, 16)  # most of the time goes to compiling


class _Reporter:
    """A pytest plugin."""

    def __init__(self, tell: Tell) -> None:
        self._tell = tell

    @staticmethod
    def _name(node_id: str) -> str:
        file, _, test = node_id.partition("::")
        return f"{test}[{file.rpartition('/')[2]}]"

    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._tell(Awaited([self._name(x) for x in ids], UNFINISHED))

    def pytest_runtest_logreport(self, report: Any) -> None:
        name = self._name(report.nodeid)
        if report.failed:
            self._tell(Outcome(name, FAILED, f"\n{report.longreprtext[-3000:]}"))
        elif report.skipped:
            self._tell(Outcome(name, NOT_RUN, report.longrepr[2].removeprefix("Skipped: ")))
        elif report.when == "call":
            self._tell(Outcome(name, OK, f"{report.duration:.0f} s"))

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.pytest_runtest_logreport(report)


def tests(tell: Tell, paths: list[str], selection: str, mode: str) -> None:
    os.chdir(ROOT)
    # The tests compare each variant with `dense` anyway. One turns the trials on again.
    os.environ.update(LFATTN_TEST_MODE=mode, LFATTN_VERIFY="0", OMP_NUM_THREADS="1")
    options = ["--tb=short", "-n", str(WORKERS), "--dist=worksteal", "-k", selection]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        code = pytest.main([*options, *paths], [_Reporter(tell)])
    if code in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        tell(Outcome("pytest", OK))
    else:
        tell(Outcome("pytest", FAILED, printed.getvalue()[-3000:]))


@dataclasses.dataclass
class OpBenchmark:
    workload: Workload
    rounds: int
    part = "op"

    @property
    def name(self) -> str:
        w = self.workload
        return f"op benchmark[N={w.length}, {w.globals} globals, dilation {w.dilation}]"

    def warm_ups(self) -> list[Job]:
        compiled = [x for x in (gpu.LEAD, *gpu.RIVALS) if x.name in (gpu.LEAD.name, FLEX.name)]
        return [(_run_once, contender, self.workload) for contender in compiled]

    def measure(self) -> Outcome:
        result = gpu.measure_one(self.workload, self.rounds)
        absent = {x.name for x in gpu.RIVALS} - set(result["times"]["forward"])
        detail = f"{NOT_RUN}: {', '.join(sorted(absent))}" if absent else ""
        return Outcome(self.name, OK, detail, (self.part, result))


@dataclasses.dataclass
class ModelBenchmark:
    model: str
    workload: Workload
    rounds: int
    layers: int
    part = "models"

    @property
    def name(self) -> str:
        return f"models benchmark[{self.model}]"

    def warm_ups(self) -> list[Job]:
        return [(gpu_models.measure_one, self.model, self.workload, 1, 1)]

    def measure(self) -> Outcome:
        result = gpu_models.measure_one(self.model, self.workload, self.rounds, self.layers)
        return Outcome(self.name, OK, "", (self.part, result))


@dataclasses.dataclass
class BackendBenchmark:
    model: str
    workload: Workload
    rounds: int
    settings: dict[str, Any]  # for its config
    part = "backend"

    @property
    def name(self) -> str:
        return f"backend benchmark[{self.model}]"

    def warm_ups(self) -> list[Job]:
        return [(BackendBenchmark.measure, dataclasses.replace(self, rounds=1))]

    def measure(self) -> Outcome:
        w = self.workload
        with lfattn.use_backend(gpu.LEAD.backend):
            result = windowed.measure_one(self.model, w, self.rounds, [w.length], **self.settings)
        return Outcome(self.name, OK, "", (self.part, result))


Benchmark = OpBenchmark | ModelBenchmark | BackendBenchmark


def _run_once(contender: Contender, workload: Workload) -> None:
    with lfattn.use_backend(contender.backend):
        for step in race.steps(contender, workload).values():
            step()


def _warm_up(job: Job) -> None:
    # What fails here fails again in its benchmark, which reports it.
    with contextlib.suppress(Exception), contextlib.redirect_stderr(io.StringIO()):
        job[0](*job[1:])


def warm_ups(tell: Tell, benchmarks: list[Benchmark]) -> None:
    """Compiles side by side into the caches on disk, since the timings must run one at a time."""
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
    jobs = [job for benchmark in benchmarks for job in benchmark.warm_ups()]
    with multiprocessing.get_context("spawn").Pool(min(WORKERS, len(jobs))) as pool:
        pool.map(_warm_up, jobs, chunksize=1)


def timings(tell: Tell, benchmarks: list[Benchmark], rehearse: bool) -> None:
    for benchmark in benchmarks:
        try:
            with gpu_stand_ins(rehearse):
                tell(benchmark.measure())
        except Exception:  # the other results are still worth having
            tell(Outcome(benchmark.name, FAILED, f"\n{traceback.format_exc()[-3000:]}"))
