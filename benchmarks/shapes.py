"""Other windows, head sizes and dtypes beside the best plain PyTorch, and full attention."""

from typing import Any

from benchmarks.contenders import BLOCKED_SDPA, PLAIN_SDPA, ours
from benchmarks.race import entries, progress, race
from benchmarks.workload import Workload
from lfattn.core.table import format_table


def measure(base: Workload, rounds: int) -> dict[str, Any]:
    shapes = {
        "window 32": base.but(window=32),
        "blocks of 256": base.but(window=512, block=256),
        "head size 32": base.but(size=32),
        "head size 128": base.but(size=128),
        "bfloat16": base.but(dtype="bfloat16"),
        "float16": base.but(dtype="float16"),
    }
    # Where `fast_paths.py` should change from SDPA to the kernel.
    for n in (base.length // x for x in (32, 16, 8, 4, 2)):
        shapes[f"full attention, {n} tokens"] = base.but(length=n, window=2 * n, globals=0)
    results = {}
    for name, workload in shapes.items():
        progress(name)
        peers = [PLAIN_SDPA] if workload.length <= workload.window // 2 else BLOCKED_SDPA
        results[name] = race(entries(workload, [ours("auto"), *peers]), 2 * rounds)
    return results


def report(results: dict[str, Any]) -> str:
    rows = [["", "peer", "forward", "peer's ratio", "forward + backward", "peer's ratio"]]
    for name, seconds in results.items():
        lead, peer = seconds["forward"]
        rows.append([name, peer])
        for times in seconds.values():
            ratio = times[peer] / times[lead]
            rows[-1] += [
                f"{1e3 * times[lead]:.3g} ms",
                f"{ratio:.2f}x" + " (it wins)" * (ratio < 1),
            ]
    return format_table(rows)
