"""Check the GPU backends on a GPU, then benchmark them. Needs no network and installs nothing."""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from benchmarks import gpu, gpu_models, record, windowed
from benchmarks.workload import Workload
from compile_tests.support.tools import ROOT
from devtools.gpu_check import steps
from devtools.gpu_check.child import news_of
from devtools.gpu_check.ledger import NOT_RUN, UNFINISHED, Awaited, Ledger
from lfattn.hf.attention.window_mask import SHORT

TESTS = {
    "sanitizer": ["compile_tests/gpu/test_sanitizer.py"],
    "tests": [
        "compile_tests/gpu/test_runtime.py",
        "compile_tests/gpu/test_models.py",
        "compile_tests/gpu/test_types.py",
        "compile_tests/semantics/test_properties.py",
        "compile_tests/semantics/test_diagonal_mm.py",
        "compile_tests/stress/test_edges.py",
    ],
}
PARTS = ("tests", "sanitizer", "op", "models", "backend")
# Of the time that is left when each starts, if timings are still to come.
TESTS_SHARE, WARM_UP_SHARE = 0.7, 0.4


def benchmarks(parts: Sequence[str], rehearse: bool) -> list[steps.Benchmark]:
    """The most telling first."""
    base, lengths, rounds, layers = Workload("cuda", "bfloat16"), [16384, 4096], 5, 12
    if rehearse:
        base = Workload("cpu", "bfloat16", heads=1, length=128, window=32)
        lengths, rounds, layers = [128], 1, 1
    workloads = gpu.workloads(base.but(batch=1 if rehearse else 4), lengths)
    op = [steps.OpBenchmark(workload, rounds) for workload in workloads]
    models = [steps.ModelBenchmark(name, base, rounds, layers) for name in gpu_models.MODELS]
    prompt = base.but(length=SHORT + 8 if rehearse else 8192)
    settings = (
        {"num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 16} if rehearse else {}
    )
    names = list(windowed.MODELS)[: 1 if rehearse else 4]
    backend = [steps.BackendBenchmark(name, prompt, rounds, settings) for name in names]
    in_order: list[steps.Benchmark] = [*op[:2], *backend, *models, *([] if rehearse else op[2:])]
    return [x for x in in_order if x.part in parts]


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at tiny sizes")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    parser.add_argument("--only", default="", help="a pytest -k for the tests")
    parser.add_argument("--minutes", type=float, default=9, help="it ends by then; default: 9")
    parser.add_argument("--out", type=Path, help="the folder for gpu-check.json")
    options = parser.parse_args(arguments)
    if not options.rehearse and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To try this script on the CPU: make gpu-check ARGS=--rehearse")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    deadline = time.monotonic() + 60 * options.minutes
    mode, device = ("rehearsal", "cpu") if options.rehearse else ("cuda", "cuda")
    # A rehearsal's timings mean nothing, so they stay out of the project's data.
    path = (options.out or (ROOT / "build" if options.rehearse else record.DATA)) / "gpu-check.json"
    ledger, timed = Ledger(path, device), benchmarks(options.parts, options.rehearse)

    def run(step: Callable[..., None], *arguments: object, share: float = 1.0) -> None:
        seconds = share * max(deadline - time.monotonic(), 0)
        print(
            f"Starting the {step.__name__.replace('_', '-')}: {seconds:.0f} s at most", flush=True
        )
        for news in news_of(step, *arguments, seconds=seconds):
            ledger.add(news)

    ledger.add(Awaited([x.name for x in timed], NOT_RUN))
    if paths := [x for part, files in TESTS.items() if part in options.parts for x in files]:
        ledger.add(Awaited(["pytest"], UNFINISHED))
        run(steps.tests, paths, options.only, mode, share=TESTS_SHARE if timed else 1.0)
    if timed:
        run(steps.warm_ups, timed, share=WARM_UP_SHARE)
        run(steps.timings, timed, options.rehearse)
    print(f"\n{ledger.summary()}")
    sys.exit(not ledger.passed)


if __name__ == "__main__":
    main()
