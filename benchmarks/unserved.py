"""What attn_implementation="lfattn" leaves to stock, beside SDPA: it must cost nothing."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

from benchmarks import encoders, turns, windowed
from benchmarks.race import progress, seconds_of
from benchmarks.workload import Workload
from lfattn.core.table import format_table
from lfattn.hf.attention.window_mask import SHORT

_NO_WINDOW = {  # SmolLM2-135M's width
    "model_type": "llama",
    "num_hidden_layers": 6,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}


@torch.no_grad()
def measure(base: Workload, rounds: int, **settings: Any) -> dict[str, Any]:
    """`settings` go into each model's config. The longest inputs are the first on the op."""
    results = {}
    prompt = base.length // 2
    for name, config, lengths in (
        ("Gemma 3", windowed.MODELS["Gemma 3 270M"], (16, 128, SHORT, SHORT + 8)),
        ("ModernBERT", windowed.MODELS["ModernBERT-base"], (16, 128, SHORT, SHORT + 8)),
        ("Llama, no window", _NO_WINDOW, (16, prompt)),
    ):
        progress(name)
        models = {"sdpa": windowed.build(base, **config | settings).eval()}
        models["lfattn"] = copy.deepcopy(models["sdpa"])
        for way, model in models.items():
            model.set_attn_implementation(way)
        for length in lengths:
            inputs = encoders.text(base, length)
            steps = {way: functools.partial(model, **inputs) for way, model in models.items()}
            results[f"{name}, {length} tokens"] = _race(steps, base.device, rounds)
        if name != "ModernBERT":
            ids = encoders.text(base, prompt)["input_ids"]
            decoding = {way: _decoding(model, ids) for way, model in models.items()}
            results[f"{name}, a step of decoding"] = _race(decoding, base.device, rounds)
    return results


def _decoding(model: PreTrainedModel, ids: torch.Tensor) -> Callable[[], Any]:
    """Each call adds a token."""
    cache = model(ids).past_key_values
    return functools.partial(model, ids[:, -1:], past_key_values=cache)


def _race(steps: dict[str, Any], device: str, rounds: int) -> dict[str, turns.Seconds]:
    encoders.checked_difference("lfattn", steps["lfattn"]()[0], steps["sdpa"]()[0])
    timers = {way: functools.partial(seconds_of, step, device) for way, step in steps.items()}
    return turns.in_turn(timers, 9 * rounds)


def report(results: dict[str, Any]) -> str:
    rows = [["", "lfattn", "SDPA's ratio"]]
    for name, x in results.items():
        rows.append([name, turns.time_cell(x["lfattn"]), turns.ratio_cell(x["sdpa"], x["lfattn"])])
    return format_table(rows)
