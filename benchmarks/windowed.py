"""Models with a window, at their real width: attn_implementation="lfattn" beside stock's best."""

import contextlib
import functools
import os
import resource
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, PreTrainedModel

from benchmarks import encoders, memory, turns
from benchmarks.race import PASSES, progress, seconds_of
from benchmarks.timing import wait_for
from benchmarks.workload import Workload
from lfattn.core.table import format_table

# Each has one period of its kinds of layer. Fewer experts leave each token's work as it is.
_GPT_OSS = {"model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": 8}
MODELS: dict[str, dict[str, Any]] = {
    "Gemma 3 270M": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 6,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "sliding_window": 512,
    },
    "ModernBERT-base": {"model_type": "modernbert", "num_hidden_layers": 3},
    "privacy filter": {"model_type": "openai_privacy_filter", "num_hidden_layers": 1},
    "gpt-oss-20b": _GPT_OSS,
    # Stock's scores at the real width need more memory than most machines have.
    "gpt-oss, a quarter as wide": _GPT_OSS
    | {
        "hidden_size": 720,
        "intermediate_size": 720,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
    },
}
OURS, FLEX = "lfattn", "flex_attention"
PEERS = ("sdpa", "eager", FLEX)
_SECONDS_PER_CASE = 40  # after the first run of each. A case that takes longer is run once
_BEATEN = 1.5  # a dense peer so far behind the best one is not run at greater lengths
_VOCABULARY = {"vocab_size": 1000, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
Step = Callable[[], Tensor]


def measure(base: Workload, rounds: int) -> list[dict[str, Any]]:
    lengths = [base.length // 2, 2 * base.length, 8 * base.length]
    return [measure_one(name, base, rounds, lengths) for name in MODELS]


def measure_one(
    name: str, base: Workload, rounds: int, lengths: list[int], **settings: Any
) -> dict[str, Any]:
    """`settings` go into the model's config."""
    torch.compiler.reset()  # or FlexAttention would reach Dynamo's limit on recompiles
    model, cases = build(base, **MODELS[name] | settings), []
    for which in PASSES:
        ways = [OURS, *(x for x in PEERS if _takes(model, x))]
        for length in lengths:
            progress(f"{name}, {which}, {length} tokens")
            ids = encoders.text(base, length)["input_ids"]
            steps = {way: functools.partial(_step, model, way, which, ids) for way in ways}
            case = _race(steps, base.device, rounds, length == lengths[0])
            cases.append({"pass": which, "length": length} | case)
            times = {way: statistics.median(x) for way, x in case["seconds"].items()}
            best = min((x for way, x in times.items() if way != OURS), default=0)
            ways = [way for way, x in times.items() if way in (OURS, FLEX) or x < _BEATEN * best]
    return {"model": name, "cases": cases}


def build(base: Workload, model_type: str, **settings: Any) -> PreTrainedModel:
    config = AutoConfig.for_model(model_type, **_VOCABULARY | settings)
    torch.manual_seed(0)
    with torch.device(base.device):
        model: PreTrainedModel = AutoModel.from_config(config, dtype=base.torch_dtype)
    return model


def _takes(model: PreTrainedModel, way: str) -> bool:
    try:
        model.set_attn_implementation(way)
    except ValueError:
        return False
    return True


def _step(model: PreTrainedModel, way: str, which: str, ids: Tensor) -> Tensor:
    """Reading a prompt, with a decoder's cache, or the forward and backward of a training step."""
    is_training = which == "training"
    if model.training != is_training or model.config._attn_implementation != way:
        model.train(is_training).set_attn_implementation(way)
    with torch.set_grad_enabled(is_training):
        out: Tensor = model(ids, **{"use_cache": False} if is_training else {})[0]
    if is_training:
        torch.autograd.grad(out[..., 0].float().mean(), list(model.parameters()))
    return out.detach()


def _race(steps: Mapping[str, Step], device: str, rounds: int, is_first: bool) -> dict[str, Any]:
    """The first run of each gives its memory and its outputs, and if it is slow also its time."""
    peaks, seconds, outs, left_out = {}, {}, {}, {}
    for way, step in steps.items():
        try:
            with _within_memory(device):
                if is_first or way == FLEX:  # which compiles for each length
                    step()
                outs[way], peaks[way], once = _watched(step, device)
                seconds[way] = [once]
        except Exception as error:
            is_memory = isinstance(error, torch.OutOfMemoryError) or "can't allocate" in str(error)
            if way == OURS and not is_memory:
                raise
            left_out[way] = "out of memory" if is_memory else str(error).partition("\n")[0][:200]
            progress(f"  left out: {way}: {left_out[way]}")
    for way in outs.keys() - {OURS} if OURS in outs else ():
        _check(way, outs[way], outs[OURS])
    if turn := sum(x[0] for x in seconds.values()):
        timers = {way: functools.partial(seconds_of, steps[way], device) for way in seconds}
        if count := min(rounds, int(_SECONDS_PER_CASE / turn)):
            seconds = turns.in_turn(timers, count)
    return {"seconds": seconds, "bytes": peaks, "left out": left_out}


def _watched(step: Step, device: str) -> tuple[Tensor, int, float]:
    found = []

    def timed() -> None:
        start, out = time.perf_counter(), step()
        wait_for(device)
        found.append((out, time.perf_counter() - start))

    peak = memory.peak_of(timed, device)
    return found[0][0], peak, found[0][1]


def _check(way: str, found: Tensor, expected: Tensor) -> None:
    """By the median token, since rounding sends a few to other experts."""
    errors = (found.float() - expected.float()).norm(dim=-1)[0]
    middle = int(errors.median(0).indices)
    encoders.checked_difference(way, found[0, middle], expected[0, middle])


@contextlib.contextmanager
def _within_memory(device: str) -> Iterator[None]:
    """So that torch raises, where the system would end the process."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if device == "cpu":
        most = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") * 9 // 10
        resource.setrlimit(resource.RLIMIT_DATA, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def report(results: list[dict[str, Any]]) -> str:
    rows = [["", "tokens", "lfattn", "MiB", "stock's best", "its ratio", "its MiB"]]
    for result in results:
        for case in result["cases"]:
            seconds, mebibytes = case["seconds"], {k: x >> 20 for k, x in case["bytes"].items()}
            row = [f"{result['model']}, {case['pass']}", str(case["length"])]
            if OURS not in seconds:
                rows.append([*row, "out of memory", "", "", "", ""])
                continue
            row += [turns.time_cell(seconds[OURS]), f"{mebibytes[OURS]:,}"]
            if peers := [way for way in seconds if way != OURS]:
                best = min(peers, key=lambda way: statistics.median(seconds[way]))
                row += [
                    best,
                    turns.ratio_cell(seconds[best], seconds[OURS]),
                    f"{mebibytes[best]:,}",
                ]
            rows.append(row if peers else [*row, "none could run", "", ""])
    return format_table(rows)
