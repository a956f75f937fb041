"""The GPU kernels beside cuDNN, FlexAttention, torch's flash kernel and stock Longformer."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

import lfattn
from benchmarks import timing
from benchmarks.contenders import CUDNN, FLASH, FLEX, FLEX_64, LONGFORMER, ours
from benchmarks.memory import peak_memory
from benchmarks.race import PASSES, checked, entries, median_times, progress
from benchmarks.workload import Workload
from lfattn.core.table import format_table

LEAD = ours("triton")
RIVALS = (CUDNN, FLEX, FLEX_64, FLASH, LONGFORMER, ours("tvm"))
HEADER = ["", "contender", "us", "GPU us", "host us", "ratio", "GPU ratio", "peak MiB"]


def measure(base: Workload, rounds: int) -> list[dict[str, Any]]:
    return [measure_one(workload, rounds) for workload in workloads(base.but(batch=4))]


def workloads(base: Workload, lengths: Sequence[int] = (16384, 4096)) -> list[Workload]:
    """The most telling first, in case time runs out."""
    changes = ({"globals": 8}, {"globals": 0}, {"globals": 8, "dilation": 4}, {"globals": 64})
    return [
        base.but(length=length, **change)
        for pair in (changes[:2], changes[2:])
        for length in lengths
        for change in pair
    ]


def measure_one(workload: Workload, rounds: int) -> dict[str, Any]:
    progress(_label(dataclasses.asdict(workload)))
    field = entries(workload, (LEAD, *RIVALS))
    torch.compiler.reset()  # or many workloads would reach Dynamo's limit on recompiles
    runners = checked(field)
    walls = median_times(runners, workload.device, rounds)
    times: dict[str, dict[str, Any]] = {which: {} for which in PASSES}
    # Slowest first, so that of the variants that share a name the fastest stays.
    for runner, wall in sorted(zip(runners, walls, strict=True), key=lambda pair: -pair[1]):
        with lfattn.use_backend(runner.backend):
            found = timing.apart(runner.step, workload.device, wall)
        times[runner.which][runner.name] = found._asdict()
    result = {"workload": dataclasses.asdict(workload), "times": times}
    if (workload.globals, workload.dilation) == (8, 1):
        ran = set(times["training"]) - {FLEX.name}  # which would compile again
        result["bytes"] = peak_memory([x for x in field if x.name in ran])
    return result


def compared(label: str, times: dict[str, Any], lead: str) -> list[list[str]]:
    """A row for each contender, with its times as multiples of the lead's."""

    def ratio(name: str, kind: str) -> str:
        theirs, own = times[name][kind], times.get(lead, {}).get(kind)
        return f"{theirs / own:.2f}x" if theirs and own else ""

    names = sorted(times, key=lambda name: (name != lead, times[name]["wall"]))
    return [
        [label * (at == 0), x, *timing.cells(times[x]), ratio(x, "wall"), ratio(x, "gpu")]
        for at, x in enumerate(names)
    ]


def report(results: list[dict[str, Any]]) -> str:
    table = [HEADER]
    for result in results:
        for which, times in result["times"].items():
            peaks = result.get("bytes", {}).get(which, {})
            for row in compared(f"{_label(result['workload'])}, {which}", times, LEAD.name):
                table.append([*row, f"{peaks[row[1]] / 2**20:.0f}" if row[1] in peaks else ""])
    return format_table(table)


def _label(workload: dict[str, Any]) -> str:
    return "N={length}, {globals} globals, dilation {dilation}".format(**workload)
