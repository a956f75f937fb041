"""The CPU kernel at real models' shapes: its useful arithmetic, beside a matrix product's."""

import functools
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch

from benchmarks import turns
from benchmarks.contenders import ours
from benchmarks.headline import FORWARDS, products
from benchmarks.race import checked, entries, seconds_of
from benchmarks.workload import Workload
from lfattn.core.table import format_table

SHAPES = {"Longformer": (64, 512), "ModernBERT": (64, 128), "MiniLM": (32, 256)}  # size, window
_AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}


def measure(base: Workload, rounds: int) -> dict[str, Any]:
    """A CPU with AVX-512 is also measured without it."""
    level = torch.backends.cpu.get_cpu_capability()
    results = {level: shares(base, rounds)}
    if level == "AVX512":
        with (
            mock.patch.dict(os.environ, _AVX2),
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            results["AVX2"] = process.submit(shares, base, rounds).result()
    return results


def shares(base: Workload, rounds: int) -> dict[str, dict[str, float]]:
    """Of the fastest product's rate, by shape and pass."""
    flops, peers = products(base)
    found: dict[str, dict[str, float]] = {}
    for name, (size, window) in SHAPES.items():
        workload = base.but(size=size, window=window, globals=0)
        steps = {x.which: x.step for x in checked(entries(workload, [ours("auto")]))}
        steps |= {f"product {at}": x.step for at, x in enumerate(peers)}
        timers = {x: functools.partial(seconds_of, step, "cpu") for x, step in steps.items()}
        times = {x: statistics.median(y) for x, y in turns.in_turn(timers, 3 * rounds).items()}
        rate = flops / min(times[f"product {at}"] for at in range(len(peers)))
        found[name] = {x: count * workload.flops / times[x] / rate for x, count in FORWARDS.items()}
    return found


def report(results: dict[str, Any]) -> str:
    rows = [
        [level, name, *(f"{share:.0%}" for share in passes.values())]
        for level, shapes in results.items()
        for name, passes in shapes.items()
    ]
    return format_table([["", "", "forward", "forward + backward"], *rows])
