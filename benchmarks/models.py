"""Whole models with random weights, patched beside stock: one forward of one input."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import torch
from transformers import AutoConfig, AutoModel

import lfattn
from benchmarks.race import progress, seconds_of
from benchmarks.workload import Workload
from lfattn.table import format_table

_LONGFORMER = {"max_position_embeddings": 4098, "vocab_size": 50265, "type_vocab_size": 1}
Table = Mapping[str, tuple[str, Mapping[str, Any], int]]  # type, settings and length
MODELS: Table = {
    "Longformer-base, first token global": ("longformer", _LONGFORMER, 4096),
    "ModernBERT-base": ("modernbert", {}, 8192),
}


@torch.no_grad()
def measure(base: Workload, rounds: int, table: Table = MODELS) -> dict[str, Any]:
    results = {}
    for name, (model_type, settings, length) in table.items():
        progress(name)
        torch.manual_seed(0)
        config = AutoConfig.for_model(model_type, **settings)
        stock = AutoModel.from_config(config).to(base.device, base.torch_dtype).eval()
        ids = torch.randint(5, 1000, (1, length), device=base.device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if model_type == "longformer":
            inputs["global_attention_mask"] = (torch.arange(length)[None] == 0).to(ids)
        both = {"stock": stock, "patched": lfattn.patch(copy.deepcopy(stock))}
        steps = {key: functools.partial(model, **inputs) for key, model in both.items()}

        expected, found = (step()[0].float() for step in steps.values())
        difference = float((found - expected).norm() / expected.norm())
        if not difference < max(1e-4, 8 * torch.finfo(base.torch_dtype).eps):
            raise AssertionError(f"{name} changes by {difference:.2g} when patched.")
        count = 10 * rounds if length < 1000 else max(rounds // 3, 1)
        times = [[seconds_of(step, base.device) for step in steps.values()] for _ in range(count)]
        best = dict(zip(steps, map(min, zip(*times, strict=True)), strict=True))
        results[name] = {"length": length, "difference": difference, "rounds": count, **best}
    return results


def report(results: dict[str, Any]) -> str:
    rows = [["", "tokens", "stock", "patched", "ratio", "outputs differ by"]]
    for name, x in results.items():
        times = (
            f"{x['stock']:.3g} s",
            f"{x['patched']:.3g} s",
            f"{x['stock'] / x['patched']:.2f}x",
        )
        rows.append([name, str(x["length"]), *times, f"{x['difference']:.0e}"])
    return format_table(rows)
