"""Book length: two layers of a patched BERT-base in inference, beside the same at 2048 tokens."""

import functools
from typing import Any

import torch

import lfattn
from benchmarks import encoders, memory, turns
from benchmarks.race import seconds_of
from benchmarks.workload import Workload
from lfattn.core.table import format_table

CALLS = 8  # in each turn at the shortest length, so that it lasts long enough to compare


@torch.no_grad()
def measure(base: Workload, rounds: int) -> dict[str, Any]:
    stock = encoders.build("bert", base, num_hidden_layers=2)
    model = lfattn.patch(stock, window=base.window, max_length="any")
    short, long = base.length // 2, 16 * base.length
    steps = {n: functools.partial(model, **encoders.text(base, n)) for n in (short, long)}

    def per_token(length: int, calls: int) -> float:
        seconds = sum(seconds_of(steps[length], base.device) for _ in range(calls))
        return seconds / (calls * length)

    one_token = base.heads * base.size * base.torch_dtype.itemsize
    copies = {str(n): memory.peak_of(x, base.device) / (n * one_token) for n, x in steps.items()}
    timers = {str(n): functools.partial(per_token, n, CALLS if n == short else 1) for n in steps}
    return {"seconds per token": turns.in_turn(timers, rounds), "copies": copies}


def report(results: dict[str, Any]) -> str:
    seconds = results["seconds per token"]
    shortest = next(iter(seconds.values()))
    rows = [
        [n, turns.ratio_cell(x, shortest), f"{results['copies'][n]:.1f}"]
        for n, x in seconds.items()
    ]
    return format_table([["tokens", "time for each token", "copies of the hidden states"], *rows])
