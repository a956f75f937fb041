"""An uneven batch beside its texts one at a time: two layers of RoBERTa-base, eager."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn

import lfattn
from benchmarks import encoders, turns
from benchmarks.race import PASSES, progress, seconds_of
from benchmarks.workload import Workload
from lfattn.core.table import format_table

_SHARES = {"half padding": (1, 1 / 2, 3 / 8, 1 / 8), "no padding": (1, 1)}  # of the longest
_ALONE = "one at a time"


def measure(base: Workload, rounds: int) -> dict[str, Any]:
    stock = encoders.build("roberta", base, num_hidden_layers=2, max_position_embeddings=514)
    both = {
        name: lfattn.patch(copy.deepcopy(stock), window=base.window, unpad=name == "unpad=True")
        for name in ("default", "unpad=True")
    }
    results = {}
    for case, shares in _SHARES.items():
        inputs = encoders.text(base, *(int(share * base.length / 4) for share in shares))
        real = inputs["attention_mask"].bool()
        encoders.checked_difference(case, *(_step(x, inputs, False)[real] for x in both.values()))
        rows = [
            {name: x[at : at + 1, : int(real[at].sum())] for name, x in inputs.items()}
            for at in range(len(real))
        ]
        for which in PASSES:
            progress(f"{case}, {which}")
            steps = {
                name: functools.partial(_step, model, inputs, which == "training")
                for name, model in both.items()
            }
            steps[_ALONE] = functools.partial(_each, both["default"], rows, which == "training")
            timers = {k: functools.partial(seconds_of, x, base.device) for k, x in steps.items()}
            results[f"{case}, {which}"] = turns.in_turn(timers, 2 * rounds)
    return results


def _each(model: nn.Module, rows: list[dict[str, Tensor]], training: bool) -> Tensor:
    return [_step(model, inputs, training) for inputs in rows][-1]


def _step(model: nn.Module, inputs: dict[str, Tensor], training: bool) -> Tensor:
    with torch.set_grad_enabled(training):
        out: Tensor = model.train(training)(**inputs)[0]
        if training:
            torch.autograd.grad(out[:, 0].sum(), list(model.parameters()), allow_unused=True)
    return out


def report(results: dict[str, Any]) -> str:
    ways = ("default", "unpad=True")
    rows = [
        [name, turns.time_cell(x[_ALONE]), *(turns.ratio_cell(x[way], x[_ALONE]) for way in ways)]
        for name, x in results.items()
    ]
    return format_table([["", _ALONE, *(f"ratio of {way}" for way in ways)], *rows])
