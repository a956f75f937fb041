"""No cliffs: what each feature costs."""

import dataclasses
from typing import Any

from benchmarks.contenders import ours
from benchmarks.race import PASSES, Entry, race
from benchmarks.workload import Workload
from lfattn.core.table import format_table


def measure(base: Workload, rounds: int) -> dict[str, Any]:
    length = base.length
    features = {
        "plain": base,
        "no globals": base.but(globals=0),
        "64 globals": base.but(globals=64),
        "dilation 4": base.but(dilation=4),
        "dropout": base.but(dropout_p=0.1),
        "bias": base.but(bias=True),
        "bfloat16": base.but(dtype="bfloat16"),
        "half padding": base.but(padding=length // 2),
        "packed, 512 each": base.but(document=512),
        "one head, as many tokens": base.but(heads=1, length=length * base.heads),
    }
    field = [Entry(name, ours("auto"), workload) for name, workload in features.items()]
    return {
        "workload": dataclasses.asdict(base),
        "features": race(field, 2 * rounds),
        "content": _content_bias(base, 2 * rounds),
        "added_flops": features["64 globals"].flops / base.flops,
    }


def _content_bias(base: Workload, rounds: int) -> dict[str, Any]:
    """Beside the plain case alone, so that steps follow each other as in a training loop.

    Its gradients are large, and a virtual machine may take back memory that was idle for a while.
    """
    results = {}
    for dtype in dict.fromkeys((base.dtype, "bfloat16")):
        plain = base.but(dtype=dtype)
        pair = {"plain": plain, "content": plain.but(content_bias=True)}
        results[dtype] = race([Entry(name, ours("auto"), x) for name, x in pair.items()], rounds)
    return results


def report(results: dict[str, Any]) -> str:
    seconds = results["features"]
    costs = [["time against the plain case", "forward", "forward + backward"]]
    for name in list(seconds["forward"])[1:]:
        costs.append([name, *(f"{seconds[x][name] / seconds[x]['plain']:.2f}x" for x in PASSES)])
    for dtype, pair in results["content"].items():
        ratios = (f"{pair[x]['content'] / pair[x]['plain']:.2f}x" for x in PASSES)
        costs.append([f"ContentBias, {dtype}", *ratios])
    added = f"64 globals have {results['added_flops']:.2f}x the FLOPs of the plain case."
    return f"{format_table(costs)}\n\n{added}"
