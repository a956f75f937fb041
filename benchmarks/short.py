"""A bare patch beside stock on inputs that fit the stock model: two base-size layers, eager."""

import copy
import itertools
from typing import Any

import torch

import lfattn
from benchmarks import encoders, turns
from benchmarks.models import timer
from benchmarks.workload import Workload
from lfattn.core.table import format_table

_POSITIONS = {"bert": 512, "mpnet": 514, "deberta-v2": 512}
_TURNS = {12: 64, 128: 16, 512: 8}  # in each round, by tokens


@torch.no_grad()
def measure(base: Workload, rounds: int) -> dict[str, Any]:
    results = {}
    for (model_type, size), (length, each) in itertools.product(_POSITIONS.items(), _TURNS.items()):
        stock = encoders.build(model_type, base, num_hidden_layers=2, max_position_embeddings=size)
        patched, inputs = lfattn.patch(copy.deepcopy(stock)), encoders.text(base, length)
        encoders.checked_difference(model_type, patched(**inputs)[0], stock(**inputs)[0])
        timers = {"patched": timer(patched, inputs), "stock": timer(stock, inputs)}
        results[f"{model_type}, {length} tokens"] = turns.in_turn(timers, each * rounds)
    return results


def report(results: dict[str, Any]) -> str:
    rows = [
        [name, turns.time_cell(x["patched"]), turns.ratio_cell(x["stock"], x["patched"])]
        for name, x in results.items()
    ]
    return format_table([["", "patched", "stock's ratio"], *rows])
