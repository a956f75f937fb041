"""The portable backend, `chunks`, with padding and global tokens, beside blocked SDPA."""

from typing import Any

from benchmarks.contenders import BLOCKED_SDPA, ours
from benchmarks.race import PASSES, Entry, entries, race
from benchmarks.workload import Workload
from lfattn.core.table import format_table


def measure(base: Workload, rounds: int) -> dict[str, Any]:
    """Blocked SDPA is spared the padding too."""
    results = {}
    for dtype in ("float32", "bfloat16") if base.device == "cpu" else (base.dtype,):
        plain = base.but(dtype=dtype)
        padded = Entry("chunks", ours("chunks"), plain.but(padding=6))
        results[dtype] = race([padded, *entries(plain, BLOCKED_SDPA)], rounds)
    return results


def report(results: dict[str, Any]) -> str:
    rows = [["", "forward", "over blocked SDPA's", "forward + backward", "over blocked SDPA's"]]
    for dtype, seconds in results.items():
        rows.append([dtype])
        for which in PASSES:
            own, peer = seconds[which]["chunks"], seconds[which]["blocked SDPA"]
            rows[-1] += [f"{1e3 * own:.4g} ms", f"{own / peer:.2f}x"]
    return format_table(rows)
