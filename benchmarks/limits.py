"""The far ends: ten times the length, a million tokens, scratch memory, and start-up."""

import dataclasses
import os
import subprocess
import sys
import tempfile
from typing import Any

from benchmarks.contenders import ours
from benchmarks.memory import peak_memory
from benchmarks.race import PASSES, Entry, only, progress, race, timings
from benchmarks.workload import Workload
from lfattn.core.table import format_table

_FIRST_CALL = """
import time, torch
x = torch.randn(1, 12, 512, 64, dtype=torch.{dtype}, device="{device}", requires_grad=True)
start = time.perf_counter()
import lfattn
out = lfattn.sliding_window(x, x, x, 128)
out.sum().item()
middle = time.perf_counter()
out.sum().backward()
x.grad.sum().item()
print(middle - start, time.perf_counter() - middle)
"""


def growth(base: Workload, rounds: int) -> dict[str, dict[str, float]]:
    """Medians: a short step's best turn escapes a shared CPU's noise, which a long one's can't."""
    lengths = {"base": base.length, "long": 10 * base.length}
    field = [Entry(name, ours("auto"), base.but(length=x)) for name, x in lengths.items()]
    return only("median", timings(field, 3 * rounds))


def measure(base: Workload, rounds: int) -> dict[str, Any]:
    lead = ours("auto")
    results: dict[str, Any] = {
        "workload": dataclasses.asdict(base),
        "median_seconds": growth(base, rounds),
        "seconds": race([Entry("million", lead, base.but(heads=1, length=10**6))], rounds),
        "bytes": peak_memory([Entry("base", lead, base)]),
    }
    progress("  starting new processes")
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"LFATTN_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        command = [sys.executable, "-c", _FIRST_CALL.format(dtype=base.dtype, device=base.device)]
        for name in ("cold", "warm"):
            results[name] = [
                float(x) for x in subprocess.check_output(command, env=environment).split()
            ]
    return results


def report(results: dict[str, Any]) -> str:
    base, seconds = Workload(**results["workload"]), results["seconds"]
    query = base.batch * base.heads * base.length * base.size * base.torch_dtype.itemsize
    kept = {"forward": 1, "training": 4}  # the output, and three gradients
    rows = [
        ["", "forward", "forward + backward"],
        [
            "ten times the length, as a multiple",
            *(f"{x['long'] / x['base']:.1f}x" for x in results["median_seconds"].values()),
        ],
        ["a million tokens on one head", *(f"{seconds[x]['million']:.2f} s" for x in PASSES)],
        [
            "memory beyond results, in copies of the query",
            *(f"{results['bytes'][x]['base'] / query - kept[x]:.2f}" for x in PASSES),
        ],
    ]
    for name in ("cold", "warm"):
        forward, backward = results[name]
        rows.append(
            [
                f"import and first call, {name} cache",
                f"{forward:.1f} s",
                f"{forward + backward:.1f} s",
            ]
        )
    return format_table(rows)
