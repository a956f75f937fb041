"""The far ends: ten times the length, a million tokens, scratch memory, and start-up."""

import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
from typing import Any

from benchmarks.contenders import ours
from benchmarks.memory import peak_memory
from benchmarks.race import PASSES, Entry, progress, race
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


def measure(base: Workload, rounds: int) -> dict[str, Any]:
    lead = ours("auto")
    lengths = {"base": base.length, "long": 10 * base.length}
    field = [Entry(name, lead, base.but(length=x)) for name, x in lengths.items()]
    results: dict[str, Any] = {
        "workload": dataclasses.asdict(base),
        "growth": race(field, rounds),
        "seconds": race([Entry("million", lead, base.but(heads=1, length=10**6))], rounds),
        "bytes": peak_memory([Entry("base", lead, base)]),
    }
    progress("  starting new processes")
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"LFATTN_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        command = [sys.executable, "-c", _FIRST_CALL.format(dtype=base.dtype, device=base.device)]
        for name, count in (("cold", 1), ("warm", rounds)):
            runs = [subprocess.check_output(command, env=environment).split() for _ in range(count)]
            results[name] = [statistics.median(map(float, x)) for x in zip(*runs, strict=True)]
    return results


def report(results: dict[str, Any]) -> str:
    base, seconds = Workload(**results["workload"]), results["seconds"]
    query = base.batch * base.heads * base.length * base.size * base.torch_dtype.itemsize
    kept = {"forward": 1, "training": 4}  # the output, and three gradients
    rows = [
        ["", "forward", "forward + backward"],
        [
            "ten times the length, as a multiple",
            *(f"{x['long'] / x['base']:.1f}x" for x in results["growth"].values()),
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
                f"{forward:.2g} s",
                f"{forward + backward:.2g} s",
            ]
        )
    return format_table(rows)
