"""One shape: the fastest backend beside every peer and beside the fastest matrix product."""

import dataclasses
from typing import Any

import torch

from benchmarks.contenders import BLOCKED_SDPA, DENSE_SDPA, FLEX, LONGFORMER, ours
from benchmarks.race import PASSES, Entry, Runner, entries, race
from benchmarks.workload import Workload
from lfattn.core.table import format_table

FORWARDS = {"forward": 1, "training": 3.5}  # a backward counts as 2.5 forwards


def products(base: Workload) -> tuple[int, list[Runner]]:
    """The FLOPs of a large matrix product, and torch's ways to compute it."""
    side = min(base.length, 2048 if base.device == "cpu" else 8192)
    square = torch.randn(side, side, device=base.device, dtype=base.torch_dtype)
    ways = [Runner("forward", "product", "auto", lambda: [square @ square])]
    if base.device == "cpu" and base.dtype == "float32" and torch.backends.mkldnn.is_available():
        # `torch.mm` is MKL's, which on AMD's CPUs is well below what they can do.
        packed = square.to_mkldnn()
        linear = torch.nn.functional.linear
        ways.append(Runner("forward", "product", "auto", lambda: [linear(packed, packed)]))
    return 2 * side**3, ways


def measure(base: Workload, rounds: int) -> dict[str, Any]:
    field = entries(base, [ours("auto"), FLEX, DENSE_SDPA, LONGFORMER, *BLOCKED_SDPA])
    field.append(Entry("lfattn auto, no globals", ours("auto"), base.but(globals=0)))
    flops, ways = products(base)
    seconds = race(field, 3 * rounds, ways)
    return {
        "workload": dataclasses.asdict(base),
        "product_flops_per_second": flops / seconds["forward"].pop("product"),
        "seconds": seconds,
    }


def report(results: dict[str, Any]) -> str:
    seconds, flops = results["seconds"], Workload(**results["workload"]).flops
    lead = {which: seconds[which]["lfattn auto"] for which in PASSES}
    rows = [["", "forward", "ratio", "forward + backward", "ratio"]]
    for name in sorted(seconds["forward"], key=seconds["forward"].get):
        rows.append([name])
        for which in PASSES:
            time = seconds[which].get(name)
            rows[-1] += [f"{1e3 * time:.4g} ms", f"{time / lead[which]:.2f}x"] if time else ["", ""]
    rate = results["product_flops_per_second"]
    shares = [f"{FORWARDS[which] * flops / lead[which] / rate:.0%}" for which in PASSES]
    return (
        f"{format_table(rows)}\n\nlfattn's useful FLOP rate is {shares[0]} of a matrix product's "
        f"{rate / 1e9:.0f} GFLOP/s in the forward, and {shares[1]} with the backward."
    )
