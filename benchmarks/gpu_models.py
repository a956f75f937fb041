"""Whole models with random weights, patched beside stock: GPU time and host time apart."""

import copy
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import lfattn
from benchmarks import encoders, gpu, timing
from benchmarks.race import PASSES, progress, seconds_of
from benchmarks.workload import Workload
from lfattn.core.table import format_table
from lfattn.tools.selftest import TOLERANCE

# Stock RoBERTa and DeBERTa attend fully, so patching changes what they compute.
MODELS = {"Longformer": "longformer", "RoBERTa": "roberta", "DeBERTa-v3": "deberta-v2"}


def measure_one(name: str, w: Workload, rounds: int, layers: int = 12) -> dict[str, Any]:
    """`w` gives the input's shape, the heads and the window. Its defaults make a base model."""
    progress(name)
    sizes = {"num_hidden_layers": layers, "max_position_embeddings": w.length + 2}
    stock = encoders.build(MODELS[name], w, **sizes)
    patched = lfattn.patch(copy.deepcopy(stock), window=w.window)
    ids = torch.randint(5, 1000, (w.batch, w.length), device=w.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if name == "Longformer":
        inputs["global_attention_mask"] = (w.positions() == 0).long()

    forward = _steps(patched, inputs)["forward"]
    with lfattn.use_backend("chunks"):
        expected = forward().float()
    times: dict[str, dict[str, Any]] = {which: {} for which in PASSES}
    with lfattn.use_backend(gpu.LEAD.backend):
        error = float((forward().float() - expected).norm() / expected.norm())
        if not error <= 4 * TOLERANCE[w.torch_dtype]:
            raise AssertionError(f"Patched {name} is off by {error:.2g}, so it is not timed.")
        for label, model in {"patched": patched, "stock": stock}.items():
            for which, step in _steps(model, inputs).items():
                try:
                    step()
                    wall = statistics.median(seconds_of(step, w.device) for _ in range(rounds))
                    times[which][label] = timing.apart(step, w.device, wall)._asdict()
                except torch.OutOfMemoryError:
                    progress(f"  left out: {label}, {which}: out of memory")
    return {"model": name, "batch": w.batch, "length": w.length, "error": error, "times": times}


def report(results: list[dict[str, Any]]) -> str:
    table = [gpu.HEADER[:-1]]
    for result in results:
        for which, times in result["times"].items():
            label = "{model}, B={batch}, N={length}".format(**result)
            table += gpu.compared(f"{label}, {which}", times, "patched")
    return format_table(table)


def _steps(model: Any, inputs: dict[str, Tensor]) -> dict[str, Callable[[], Any]]:
    def forward() -> Any:
        if model.training:  # switching walks every module, which is no part of a step
            model.eval()
        with torch.no_grad():
            return model(**inputs)[0]

    def training() -> Any:
        if not model.training:
            model.train()
        loss = model(**inputs)[0].float().square().mean()
        return torch.autograd.grad(loss, weights, allow_unused=True)

    weights = [x for x in model.parameters() if x.requires_grad]
    return {"forward": forward, "training": training}
