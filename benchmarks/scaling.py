"""Time and peak memory against length, for every backend and peer: the paper's Figure 1."""

import dataclasses
from pathlib import Path
from typing import Any

import torch._dynamo

from benchmarks.contenders import BLOCKED_SDPA, DENSE_SDPA, FLEX, LONGFORMER, ours
from benchmarks.memory import peak_memory
from benchmarks.race import PASSES, Runner, checked, entries, fastest, progress
from benchmarks.workload import Workload
from lfattn.backends.selection import NAMES
from lfattn.core.table import format_table

LENGTHS = (512, 1024, 2048, 4096, 8192, 16384)
PATIENCE = 1.1  # seconds for a forward and backward, past which a contender tries no longer input


# FlexAttention is compiled for each length, and all of them stay in use.
@torch._dynamo.config.patch(recompile_limit=8 * len(LENGTHS))  # type: ignore[untyped-decorator]
def measure(base: Workload, rounds: int) -> list[dict[str, Any]]:
    """Each round takes every length, so that a slow minute of the machine bends no curve."""
    contenders = [*map(ours, NAMES), FLEX, DENSE_SDPA, LONGFORMER, *BLOCKED_SDPA]
    runners: list[Runner] = []
    results: list[dict[str, Any]] = []
    for length in LENGTHS:
        progress(f"{length} tokens")
        workload = base.but(length=length)
        field = entries(workload, contenders)
        passed = checked(field)
        runners += [x._replace(name=f"{x.name} at {length}") for x in passed]
        trial = fastest(passed, base.device, 1)
        field = [entry for entry in field if entry.name in trial["forward"]]
        peaks = peak_memory(field)
        results.append({"workload": dataclasses.asdict(workload), "seconds": trial, "bytes": peaks})
        contenders = [x.contender for x in field if trial["training"].get(x.name, 0) < PATIENCE]
    seconds = fastest(runners, base.device, rounds)
    for length, result in zip(LENGTHS, results, strict=True):
        result["seconds"] = {
            which: {name: seconds[which][f"{name} at {length}"] for name in names}
            for which, names in result["seconds"].items()
        }
    return results


def report(results: list[dict[str, Any]]) -> str:
    tables = []
    for which, title in zip(PASSES, ("forward", "forward + backward"), strict=True):
        rows = [[f"{title}: ms / MiB", *(str(x["workload"]["length"]) for x in results)]]
        for name in results[0]["seconds"][which]:
            cells = ((x["seconds"][which].get(name), x["bytes"][which].get(name)) for x in results)
            rows.append(
                [name, *(f"{1e3 * s:.1f} / {b / 2**20:.0f}" if s else "" for s, b in cells)]
            )
        tables.append(format_table(rows))
    return "\n\n".join(tables)


def draw(results: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.2), layout="constrained")
    panels = (
        ("seconds", "forward", 1e3, "Forward, ms"),
        ("seconds", "training", 1e3, "Forward + backward, ms"),
        ("bytes", "training", 2**-20, "Peak memory, forward + backward, MiB"),
    )
    names = list(results[0]["seconds"]["forward"])
    for axes, (kind, which, unit, title) in zip(figure.subplots(1, 3), panels, strict=True):
        for index, name in enumerate(names):
            found = [x for x in results if name in x[kind][which]]
            lengths = [x["workload"]["length"] for x in found]
            style = "o-" if name.startswith("lfattn") else "s--"
            values = [unit * x[kind][which][name] for x in found]
            width = 3 if index == 0 else 1.2
            axes.plot(lengths, values, style, color=f"C{index}", label=name, lw=width, ms=3)
        axes.set(title=title, xlabel="tokens", xscale="log", yscale="log")
        axes.set_xticks(LENGTHS, [str(x) for x in LENGTHS])
        axes.tick_params(which="minor", bottom=False, labelbottom=False)
        axes.grid(alpha=0.25)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100)
