"""Real models at full depth, with lfattn and without, in the runtimes that users choose from."""

import contextlib
import copy
import functools
import math
import pydoc_data.topics
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer, PreTrainedModel

import lfattn
from benchmarks import turns
from benchmarks.race import progress, seconds_of
from benchmarks.runtimes import engines, llama_cpp
from benchmarks.runtimes.job import Engine, Job, Unavailable
from benchmarks.workload import Workload
from lfattn.core.table import format_table

MODELS = ("answerdotai/ModernBERT-base", "dslim/bert-base-NER")
MOST_ROUNDS = 3  # A round takes minutes.
ENGINES: dict[str, tuple[Engine, list[str]]] = {
    "torch": (engines.in_torch, ["float32", "bfloat16", "int8"]),
    "ONNX Runtime": (engines.in_onnx_runtime, ["float32", "int8"]),
    "OpenVINO": (engines.in_openvino, ["float32", "bfloat16", "int8"]),
}
STOCK_ONLY = {"llama.cpp": (llama_cpp.serve, ["float32", "int8"])}
# In float32, a route that is further than this from torch computes something else.
FLOAT32_BOUNDS = dict.fromkeys(ENGINES, 1e-4) | {"llama.cpp": 2e-2}


def measure(base: Workload, rounds: int) -> dict[str, Any]:
    results = {}
    for name in MODELS:
        progress(name)
        tokenizer, topics = AutoTokenizer.from_pretrained(name), pydoc_data.topics.topics
        document, other = (
            tokenizer(" ".join(text.split()), truncation=True, max_length=base.length).input_ids
            for text in (topics["specialnames"], topics["compound"])
        )
        stock = AutoModel.from_pretrained(name)
        patched = lfattn.patch(copy.deepcopy(stock), tokenizer=tokenizer)
        texts = torch.tensor(document), torch.tensor(other)
        results[name] = race(stock, patched, *texts, min(rounds, MOST_ROUNDS))
    return results


@torch.no_grad()
def race(
    stock: PreTrainedModel, patched: PreTrainedModel, document: Tensor, other: Tensor, rounds: int
) -> dict[str, Any]:
    """`other` is a text to calibrate int8 on."""
    rows: dict[str, dict[str, Any]] = {}
    limit, timers = stock.config.max_position_embeddings, {}
    calibration = chunks_of(other, min(limit, 512))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        jobs = {
            "lfattn": Job(patched, document[None], calibration, folder / "lfattn"),
            "stock": Job(stock, chunks_of(document, limit), calibration, folder / "stock"),
        }
        for whose, job in jobs.items():
            expected = torch.cat([job.model(x[None])[0] for x in job.chunks])
            runtimes = ENGINES | STOCK_ONLY if whose == "stock" else ENGINES
            for runtime, (engine, precisions) in runtimes.items():
                for precision in precisions:
                    progress(name := f"{whose}, {runtime}, {precision}")
                    try:
                        found, step = stack.enter_context(engine(job, precision))
                    except Unavailable as reason:
                        rows[name] = {"not run": str(reason)}
                        continue
                    distance = _distance(found, expected)
                    if precision == "float32" and not distance < FLOAT32_BOUNDS[runtime]:
                        raise AssertionError(f"{name} is off by {distance:.2g}.")
                    rows[name] = {"distance": distance}
                    timers[name] = functools.partial(seconds_of, step, "cpu")
        for name, seconds in turns.in_turn(timers, rounds).items():
            rows[name]["seconds"] = seconds
    return {"length": len(document), "stock's chunks": len(jobs["stock"].chunks), "routes": rows}


def chunks_of(ids: Tensor, size: int) -> Tensor:
    """Rows that overlap by at least a quarter. Each has the text's first and last token."""
    if len(ids) <= size:
        return ids[None]
    count = 1 + math.ceil((len(ids) - size) / (size - 2 - size // 4))
    starts = torch.linspace(0, len(ids) - size, count).long()
    chunks = ids[starts[:, None] + torch.arange(size)]
    chunks[:, 0], chunks[:, -1] = ids[0], ids[-1]
    return chunks


def _distance(found: Tensor, expected: Tensor) -> float:
    """The mean over tokens of the distance between their vectors, relative to the expected one."""
    return float(((found - expected).norm(dim=2) / expected.norm(dim=2)).mean())


def report(results: dict[str, Any]) -> str:
    tables = []
    for model, result in results.items():
        rows = [[f"{model}, {result['length']} tokens", "time", "spread", "distance"]]
        for name, x in result["routes"].items():
            if "not run" in x:
                rows.append([name, x["not run"], "", ""])
                continue
            spread = (max(x["seconds"]) - min(x["seconds"])) / statistics.median(x["seconds"])
            cells = turns.time_cell(x["seconds"]), f"{spread:.0%}", f"{x['distance']:.2g}"
            rows.append([name, *cells])
        tables.append(format_table(rows))
    return "\n\n".join(tables)
