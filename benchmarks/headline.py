"""One shape: the fastest backend beside every peer and beside `torch.mm`'s rate."""

import dataclasses
from typing import Any

import torch

from benchmarks.contenders import BLOCKED_SDPA, DENSE_SDPA, FLEX, LONGFORMER, ours
from benchmarks.race import PASSES, Entry, entries, only, timings
from benchmarks.workload import Workload
from lfattn.core.table import format_table

FORWARDS = {"forward": 1, "training": 3.5}  # a backward counts as 2.5 forwards


def measure(base: Workload, rounds: int) -> dict[str, Any]:
    side = min(base.length, 2048 if base.device == "cpu" else 8192)
    square = torch.randn(side, side, device=base.device, dtype=base.torch_dtype)
    field = entries(
        base, [ours("auto"), ours("chunks"), FLEX, DENSE_SDPA, LONGFORMER, *BLOCKED_SDPA]
    )
    field.append(Entry("lfattn auto, no globals", ours("auto"), base.but(globals=0)))
    found = timings(field, rounds, {"torch.mm": lambda: [square @ square]})
    return {
        "workload": dataclasses.asdict(base),
        "mm_flops_per_second": 2 * side**3 / found["forward"].pop("torch.mm").best,
        "seconds": only("best", found),
        "median_seconds": only("median", found),
        "turns": only("turns", found),
    }


def report(results: dict[str, Any]) -> str:
    seconds, flops = results["seconds"], Workload(**results["workload"]).flops
    lead = {which: seconds[which]["lfattn auto"] for which in PASSES}
    rows = [["", "forward", "spread", "ratio", "forward + backward", "spread", "ratio"]]
    for name in sorted(seconds["forward"], key=seconds["forward"].get):
        rows.append([name])
        for which in PASSES:
            if time := seconds[which].get(name):
                spread = results["median_seconds"][which][name] / time - 1
                rows[-1] += [f"{1e3 * time:.4g} ms", f"+{spread:.0%}", f"{time / lead[which]:.2f}x"]
            else:
                rows[-1] += ["can't", "", ""]
    rate = results["mm_flops_per_second"]
    shares = [f"{FORWARDS[which] * flops / lead[which] / rate:.0%}" for which in PASSES]
    return (
        f"{format_table(rows)}\n\nlfattn's useful FLOP rate is {shares[0]} of torch.mm's "
        f"{rate / 1e9:.0f} GFLOP/s in the forward, and {shares[1]} with the backward."
    )
