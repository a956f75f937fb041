"""Three layers of base-size models with random weights, patched beside stock: one forward."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import lfattn
from benchmarks import encoders, memory, turns
from benchmarks.race import progress, seconds_of
from benchmarks.workload import Workload
from lfattn.core.table import format_table


@torch.no_grad()
def measure(base: Workload, rounds: int, **settings: Any) -> dict[str, Any]:
    """`settings` go into each model's config."""
    settings = {"num_hidden_layers": 3} | settings
    return {
        "Longformer, 2 global tokens": _longformer(base, rounds, settings),
        "ModernBERT": _beside_stock(
            encoders.build("modernbert", base, **settings),
            encoders.text(base, 2 * base.length),
            rounds,
        ),
        "DeBERTa-v3": _deberta(base, rounds, settings),
    }


def report(results: dict[str, Any]) -> str:
    rows, notes = [["", "tokens", "patched", "stock", "ratio"]], [""]
    for name, x in results.items():
        ours, stock = x["seconds"]["patched"], x["seconds"]["stock"]
        times = [*map(turns.time_cell, (ours, stock)), turns.ratio_cell(stock, ours)]
        rows.append([name, str(x["length"]), *times])
        if "flops" in x:
            notes.append(f"{name}: {x['flops']:.3f} times the FLOPs of a patched RoBERTa.")
        if "bytes" in x:
            peaks = [f"{x['bytes'][key] / 2**20:,.0f}" for key in ("patched", "stock")]
            notes.append(f"{name}: {peaks[0]} MiB beyond its weights, and stock {peaks[1]}.")
    return "\n".join([format_table(rows), *notes])


def _beside_stock(stock: nn.Module, inputs: dict[str, Tensor], rounds: int) -> dict[str, Any]:
    """For models whose function a patch keeps."""
    name, patched = type(stock).__name__, lfattn.patch(copy.deepcopy(stock))
    progress(name)
    difference = encoders.checked_difference(name, patched(**inputs)[0], stock(**inputs)[0])
    timers = {"patched": timer(patched, inputs), "stock": timer(stock, inputs)}
    length = inputs["input_ids"].shape[1]
    return {"length": length, "difference": difference, "seconds": turns.in_turn(timers, rounds)}


def timer(model: nn.Module, inputs: dict[str, Tensor]) -> Callable[[], float]:
    step = functools.partial(model, **inputs)
    return functools.partial(seconds_of, step, inputs["input_ids"].device.type)


def _longformer(base: Workload, rounds: int, settings: dict[str, Any]) -> dict[str, Any]:
    settings = settings | {"max_position_embeddings": base.length + 2}
    stock, inputs = encoders.build("longformer", base, **settings), encoders.text(base, base.length)
    inputs["global_attention_mask"] = (torch.arange(base.length, device=base.device)[None] < 2) * 1
    result = _beside_stock(stock, inputs, rounds)
    flops = []
    for model in (stock, encoders.build("roberta", base, **settings)):
        lfattn.patch(model, window=base.window)
        with FlopCounterMode(display=False) as counter:
            model(**inputs)
        flops.append(counter.get_total_flops())
    return result | {"flops": flops[0] / flops[1]}


def _deberta(base: Workload, rounds: int, settings: dict[str, Any]) -> dict[str, Any]:
    """Stock attends fully, so the patched model is checked against itself on `chunks`."""
    progress("DeBERTa-v3")
    stock, inputs = encoders.build("deberta-v2", base, **settings), encoders.text(base, base.length)
    both = {"patched": lfattn.patch(copy.deepcopy(stock)), "stock": stock}
    with lfattn.use_backend("chunks"):
        expected = both["patched"](**inputs)[0]
    difference = encoders.checked_difference("DeBERTa", both["patched"](**inputs)[0], expected)
    steps = {name: functools.partial(model, **inputs) for name, model in both.items()}
    return {
        "length": base.length,
        "difference": difference,
        "bytes": {name: memory.peak_of(step, base.device) for name, step in steps.items()},
        "seconds": turns.in_turn({name: timer(x, inputs) for name, x in both.items()}, rounds),
    }
