"""The steps of `make gpu-check`. Each runs in a process of its own, and tells what it finds."""

import contextlib
import io
import multiprocessing
import os
import traceback
from typing import NamedTuple

import pytest

import lfattn
from benchmarks import gpu, gpu_models, race, windowed
from benchmarks.contenders import FLEX
from benchmarks.workload import Workload
from compile_tests.gpu.ledger import FAILED, NOT_RUN, OK, UNFINISHED, Awaited, Outcome
from compile_tests.support.rehearsal import gpu_stand_ins
from compile_tests.support.tools import ROOT

WORKERS = min(os.cpu_count() or 1, 16)  # most of the time goes to compiling


class _Reporter:
    """A pytest plugin."""

    def __init__(self, tell):
        self._tell = tell

    @staticmethod
    def _name(node_id):
        file, _, test = node_id.partition("::")
        return f"{test}[{file.rpartition('/')[2]}]"

    def pytest_xdist_node_collection_finished(self, ids):
        self._tell(Awaited([self._name(x) for x in ids], UNFINISHED))

    def pytest_runtest_logreport(self, report):
        name = self._name(report.nodeid)
        if report.failed:
            self._tell(Outcome(name, FAILED, f"\n{report.longreprtext[-3000:]}"))
        elif report.skipped:
            self._tell(Outcome(name, NOT_RUN, report.longrepr[2].removeprefix("Skipped: ")))
        elif report.when == "call":
            self._tell(Outcome(name, OK, f"{report.duration:.0f} s"))

    def pytest_collectreport(self, report):
        if report.failed:
            self.pytest_runtest_logreport(report)


def tests(tell, paths, selection, mode):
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


class OpBenchmark(NamedTuple):
    workload: Workload
    rounds: int
    part = "op"

    @property
    def name(self):
        w = self.workload
        return f"op benchmark[N={w.length}, {w.globals} globals, dilation {w.dilation}]"

    def warm_ups(self):
        compiled = [x for x in (gpu.LEAD, *gpu.RIVALS) if x.name in (gpu.LEAD.name, FLEX.name)]
        return [(_run_once, contender, self.workload) for contender in compiled]

    def measure(self):
        result = gpu.measure_one(self.workload, self.rounds)
        absent = {x.name for x in gpu.RIVALS} - set(result["times"]["forward"])
        detail = f"{NOT_RUN}: {', '.join(sorted(absent))}" if absent else ""
        return Outcome(self.name, OK, detail, (self.part, result))


class ModelBenchmark(NamedTuple):
    model: str
    workload: Workload
    rounds: int
    layers: int
    part = "models"

    @property
    def name(self):
        return f"models benchmark[{self.model}]"

    def warm_ups(self):
        return [(gpu_models.measure_one, self.model, self.workload, 1, 1)]

    def measure(self):
        result = gpu_models.measure_one(self.model, self.workload, self.rounds, self.layers)
        return Outcome(self.name, OK, "", (self.part, result))


class BackendBenchmark(NamedTuple):
    model: str
    workload: Workload
    rounds: int
    settings: dict  # for its config
    part = "backend"

    @property
    def name(self):
        return f"backend benchmark[{self.model}]"

    def warm_ups(self):
        return [(BackendBenchmark.measure, self._replace(rounds=1))]

    def measure(self):
        w = self.workload
        with lfattn.use_backend(gpu.LEAD.backend):
            result = windowed.measure_one(self.model, w, self.rounds, [w.length], **self.settings)
        return Outcome(self.name, OK, "", (self.part, result))


def _run_once(contender, workload):
    with lfattn.use_backend(contender.backend):
        for step in race.steps(contender, workload).values():
            step()


def _warm_up(job):
    # What fails here fails again in its benchmark, which reports it.
    with contextlib.suppress(Exception), contextlib.redirect_stderr(io.StringIO()):
        job[0](*job[1:])


def warm_ups(tell, benchmarks):
    """Compiles side by side into the caches on disk, since the timings must run one at a time."""
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
    jobs = [job for benchmark in benchmarks for job in benchmark.warm_ups()]
    with multiprocessing.get_context("spawn").Pool(min(WORKERS, len(jobs))) as pool:
        pool.map(_warm_up, jobs, chunksize=1)


def timings(tell, benchmarks, rehearse):
    for benchmark in benchmarks:
        try:
            with gpu_stand_ins(rehearse):
                tell(benchmark.measure())
        except Exception:  # the other results are still worth having
            tell(Outcome(benchmark.name, FAILED, f"\n{traceback.format_exc()[-3000:]}"))
