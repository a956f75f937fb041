"""Check the GPU backends on a GPU, then benchmark them. Needs no network and installs nothing."""

import argparse
import collections
import functools
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks import gpu, gpu_models, record
from benchmarks.workload import Workload
from compile_tests.gpu import sanitizer
from compile_tests.support.rehearsal import gpu_stand_ins
from compile_tests.support.tools import ROOT, time_limit
from lfattn.core.table import format_table

TESTS = (
    "compile_tests/semantics/test_properties.py",
    "compile_tests/semantics/test_diagonal_mm.py",
    "compile_tests/gpu",
)
PARTS = ("tests", "sanitizer", "op", "models")
TEST_SECONDS, SANITIZER_SECONDS = 240, 120


def run_tests(mode, selection):
    """Each test's name and whether it passed. Most of the time goes to compiling, hence xdist."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.xml"
        workers = str(min(os.cpu_count() or 1, 14))
        options = ["-q", "--tb=short", "-n", workers, "--dist=worksteal", f"--junitxml={report}"]
        pytest = [sys.executable, "-m", "pytest", *options, "-k", selection, *TESTS]
        # Interrupted, pytest still reports the tests that it finished.
        command = [*time_limit(TEST_SECONDS), *pytest]
        # The tests compare each variant with `dense` anyway. One turns the trials on again.
        environment = os.environ | {"LFATTN_TEST_MODE": mode, "LFATTN_VERIFY": "0"}
        code = subprocess.call(command, cwd=ROOT, env=environment)
        cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
        outcomes = {f"{x.get('name')}[{x.get('classname')}]": len(x) == 0 for x in cases}
    if code not in (0, 1):
        outcomes["all_tests_ran_in_time" if code in (124, 137) else "pytest_ran"] = False
    return outcomes


def benchmarks(parts, rehearse):
    """(part, function) pairs, the most telling first."""
    base, lengths, rounds, layers = Workload("cuda", "bfloat16"), (16384, 4096), 5, 12
    if rehearse:
        base = Workload("cpu", "bfloat16", heads=1, length=128, window=32)
        lengths, rounds, layers = (128,), 1, 1
    workloads = gpu.workloads(base.but(batch=1 if rehearse else 4), lengths)
    op = [("op", functools.partial(gpu.measure_one, x, rounds)) for x in workloads]
    models = [
        ("models", functools.partial(gpu_models.measure_one, name, base, rounds, layers))
        for name in gpu_models.MODELS
    ]
    jobs = [*op[:3], *models, *([] if rehearse else op[3:])]
    return [(part, job) for part, job in jobs if part in parts]


def measure(job, rehearse):
    try:
        with gpu_stand_ins(rehearse):
            return job()
    except Exception:  # the other results are still worth having
        traceback.print_exc()
        return None


def verdicts(outcomes):
    tally = collections.defaultdict(list)
    for name, passed in sorted(outcomes.items()):
        tally[name.partition("[")[0].removeprefix("test_").replace("_", " ")].append(passed)
    rows = [
        [name, f"{'ok' if all(x) else 'FAILED'} {sum(x)}/{len(x)}"] for name, x in tally.items()
    ]
    return format_table([["check", "result"], *rows])


def parse():
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at tiny sizes")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    parser.add_argument(
        "--only", default="", help="a pytest -k for the tests; none only benchmarks"
    )
    parser.add_argument("--minutes", type=float, default=15, help="no benchmark starts later")
    parser.add_argument("--out", type=Path, help="the folder for gpu-check.json")
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To try this script on the CPU: make gpu-check ARGS=--rehearse")
    if options.only == "none":
        options.parts = set(options.parts) - {"tests", "sanitizer"}
    return options


def main():
    options = parse()
    deadline = time.monotonic() + 60 * options.minutes
    mode, device = ("rehearsal", "cpu") if options.rehearse else ("cuda", "cuda")
    # A rehearsal's timings mean nothing, so they stay out of the project's data.
    path = (options.out or (ROOT / "build" if options.rehearse else record.DATA)) / "gpu-check.json"
    outcomes, timings, notes = {}, {"op": [], "models": []}, []

    def save():
        failed = sorted(name for name, passed in outcomes.items() if not passed)
        results = {"passed": len(outcomes) - len(failed), "failed": failed, "notes": notes}
        record.write(path, device, results | timings)

    if "tests" in options.parts:
        outcomes |= run_tests(mode, options.only)
        save()
    if "sanitizer" in options.parts:
        tool = None if options.rehearse else sanitizer.find()
        if tool:
            outcomes |= sanitizer.run(tool, mode, SANITIZER_SECONDS)
        elif options.rehearse:
            ran = sanitizer.run(None, mode, TEST_SECONDS)
            outcomes["the sanitizer's programs, unwatched"] = all(ran.values())
        else:
            notes.append("compute-sanitizer is not on PATH or in CUDA_HOME, so it did not run.")
    for index, (part, job) in enumerate(benchmarks(options.parts, options.rehearse)):
        save()
        in_time = time.monotonic() < deadline
        result = measure(job, options.rehearse) if in_time else None
        outcomes[f"{part}_benchmark[{index}]"] = result is not None
        timings[part] += [result] if result else []
        if not in_time:
            notes.append(f"No time was left for {job.args[0]}. Run again with --parts {part}.")
    save()

    tables = [
        x.report(timings[part])
        for part, x in (("op", gpu), ("models", gpu_models))
        if timings[part]
    ]
    print("", f"Wrote {path}", *tables, verdicts(outcomes), *notes, sep="\n\n")
    sys.exit(not all(outcomes.values()))


if __name__ == "__main__":
    main()
