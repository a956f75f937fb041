"""Real speech recognisers, patched, in their pipeline: memory and time on one long recording."""

import time
from typing import Any

import torch
from transformers import pipeline

import lfattn
from benchmarks.memory import peak_of
from benchmarks.race import progress
from benchmarks.workload import Workload
from lfattn.core.table import format_table

MINUTES = {"facebook/wav2vec2-base-960h": (10, 60), "nvidia/parakeet-ctc-0.6b": (10,)}
_RATE = 16_000


def measure(base: Workload, rounds: int) -> list[dict[str, Any]]:
    """Each runs once, on noise: neither time nor memory depends on what is said."""
    results = []
    for name, lengths in MINUTES.items():
        options: dict[str, Any] = {"device": base.device, "dtype": base.torch_dtype}
        transcribe = lfattn.patch(pipeline("automatic-speech-recognition", name, **options))
        transcribe(_noise(1))  # builds the kernels
        for minutes in lengths:
            progress(f"{name}, {minutes} minutes")
            results.append({"model": name, "minutes": minutes} | _run(transcribe, minutes, base))
    return results


def _noise(minutes: float) -> Any:
    return torch.randn(int(60 * minutes * _RATE)).numpy()


def _run(transcribe: Any, minutes: float, base: Workload) -> dict[str, float]:
    sound, seconds = _noise(minutes), []

    def step() -> None:
        start = time.perf_counter()
        transcribe(sound)
        seconds.append(time.perf_counter() - start)

    return {"bytes": peak_of(step, base.device), "seconds": seconds[0]}


def report(results: list[dict[str, Any]]) -> str:
    rows = [
        [x["model"], str(x["minutes"]), f"{x['seconds']:.0f}", f"{x['bytes'] >> 20:,}"]
        for x in results
    ]
    return format_table([["", "minutes", "seconds", "MiB beyond the weights"], *rows])
