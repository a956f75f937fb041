"""Measure lfattn beside its peers. Run it on a machine that is doing nothing else."""

import argparse
import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks import (
    book,
    decoders,
    distributed,
    exported,
    features,
    gpu,
    headline,
    host,
    limits,
    models,
    padding,
    portable,
    rates,
    record,
    recordings,
    runtimes,
    scaling,
    shapes,
    short,
    unserved,
    windowed,
)
from benchmarks.race import progress
from benchmarks.workload import Workload

SUITES: dict[str, Any] = {
    "headline": headline,
    "features": features,
    "shapes": shapes,
    "rates": rates,
    "scaling": scaling,
    "limits": limits,
    "portable": portable,
    "decoders": decoders,
    "windowed": windowed,
    "unserved": unserved,
    "models": models,
    "runtimes": runtimes,
    "book": book,
    "recordings": recordings,
    "short": short,
    "padding": padding,
    "onnx": exported,
    "host": host,
    "distributed": distributed,
    "gpu": gpu,
}
# Whether glibc gives a peer's temporaries back, to be faulted in again, differs from run to run,
# and can triple its time. In these suites it keeps them.
_KEEP_MEMORY = ("headline", "shapes", "rates", "scaling", "portable", "decoders", "unserved")
_GLIBC_KEEPS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def _measure(name: str, base: Workload, rounds: int) -> Any:
    """In a new process, so that no suite inherits another's heap."""
    with (
        mock.patch.dict(os.environ, _GLIBC_KEEPS if name in _KEEP_MEMORY else {}),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(SUITES[name].measure, base, rounds).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="suite", help=f"{', '.join(SUITES)}; default: all"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is one")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"))
    parser.add_argument("--rounds", type=int, default=7, help="the least in any suite")
    parser.add_argument("--out", type=Path, default=record.DATA, help="the folder for the data")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)!r}; choose from {', '.join(SUITES)}")
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    base = Workload(device, options.dtype or ("float32" if device == "cpu" else "bfloat16"))
    can_run = {
        "gpu": device == "cuda",
        "host": importlib.util.find_spec("triton") is not None,
        "rates": device == "cpu",
        "runtimes": device == "cpu",
        "distributed": device == "cpu",
    }
    for name in options.suites or [x for x in SUITES if can_run.get(x, True)]:
        progress(f"{name}: {SUITES[name].__doc__}")
        results = _measure(name, base, options.rounds)
        path = options.out / f"{name}-{device}-{base.dtype}.json"
        record.write(path, device, results)
        if name == "scaling":
            scaling.draw(results, path.with_suffix(".png"))
        print(f"\n{SUITES[name].report(results)}\n", flush=True)


if __name__ == "__main__":
    main()
