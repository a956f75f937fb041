"""The op at decoders' shapes: causal, with grouped and wide heads, beside SDPA at its best."""

import functools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

import lfattn
from benchmarks import encoders, turns
from benchmarks.race import PASSES, progress, seconds_of
from benchmarks.workload import Attention, Workload
from lfattn.core.table import format_table


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    size: int
    window: int | None  # keys, with the query's own


SHAPES = {
    "gpt-oss": Shape(16, 2, 64, 128),
    "Gemma 3 27B": Shape(8, 4, 128, 1024),
    "Gemma 3 270M": Shape(4, 1, 256, 512),
    "full, head size 128": Shape(8, 2, 128, None),
    "full, head size 256": Shape(4, 1, 256, None),
}
_BLOCKS = (128, 256, 512)  # of queries, for blocked SDPA


def measure(base: Workload, rounds: int) -> dict[str, Any]:
    results = {}
    for dtype in ("float32", "bfloat16") if base.device == "cpu" else (base.dtype,):
        for name, shape in SHAPES.items():
            progress(f"{name}, {dtype}")
            results[f"{name}, {dtype}"] = _race(shape, base.but(dtype=dtype), rounds)
    return results


def _race(shape: Shape, w: Workload, rounds: int) -> dict[str, dict[str, turns.Seconds]]:
    query, _, _, grad = w.but(heads=shape.heads, size=shape.size).tensors()
    _, key, value, _ = w.but(heads=shape.kv_heads, size=shape.size).tensors()
    window = (shape.window or w.length) - 1, 0
    ways: dict[str, Attention] = {
        "lfattn": functools.partial(lfattn.sliding_window, window=window, causal=True)
    }
    if shape.window is None:
        ways["SDPA"] = functools.partial(sdpa, is_causal=True, enable_gqa=True)
    else:
        ways |= {f"SDPA, blocks of {n}": _blocked(w, shape.window, n) for n in _BLOCKS}

    def step(attention: Attention, which: str) -> Tensor:
        with torch.set_grad_enabled(which == "training"):
            out = attention(query, key, value)
        return torch.autograd.grad(out, (query, key, value), grad)[1] if out.requires_grad else out

    found = {}
    for which in PASSES:
        steps = {name: functools.partial(step, x, which) for name, x in ways.items()}
        for name, each in steps.items():
            encoders.checked_difference(name, each(), steps["lfattn"]())
        timers: dict[str, Callable[[], float]] = {
            name: functools.partial(seconds_of, each, w.device) for name, each in steps.items()
        }
        found[which] = turns.in_turn(timers, rounds)
    return found


def _blocked(w: Workload, window: int, block: int) -> Attention:
    """Each block of queries against the keys that it can see. The masks are made ahead."""
    places, parts = torch.arange(w.length, device=w.device), []
    for start in range(0, w.length, block):
        rows, keys = slice(start, start + block), slice(max(start - window + 1, 0), start + block)
        behind = places[rows, None] - places[keys]
        parts.append((keys, ((behind >= 0) & (behind < window)).to(w.torch_dtype).log()))

    def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        outs = [
            sdpa(rows, key[:, :, keys], value[:, :, keys], mask, enable_gqa=True)
            for rows, (keys, mask) in zip(query.split(block, 2), parts, strict=True)
        ]
        return torch.cat(outs, 2)

    return attention


def report(results: dict[str, Any]) -> str:
    rows = [["", "forward", "SDPA's ratio", "forward + backward", "SDPA's ratio"]]
    for name, passes in results.items():
        rows.append([name])
        for seconds in passes.values():
            peers = (x for way, x in seconds.items() if way != "lfattn")
            ours, best = seconds["lfattn"], min(peers, key=statistics.median)
            rows[-1] += [turns.time_cell(ours), turns.ratio_cell(best, ours)]
    return format_table(rows)
