"""Writes a run's figures with the hardware and versions that they belong to."""

import contextlib
import datetime
import importlib.metadata
import json
import platform
from pathlib import Path
from typing import Any

import torch

DATA = Path(__file__).parent / "data"
PACKAGES = (
    "torch",
    "triton",
    "apache-tvm",
    "apache-tvm-ffi",
    "transformers",
    "onnxruntime",
    "openvino",
    "torchao",
    "nncf",
)


def machine(device: str) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return {
        "cpu": _cpu_name(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "versions": versions,
    }


def write(path: Path, device: str, results: Any) -> None:
    record = {
        "date": datetime.date.today().isoformat(),
        "machine": machine(device),
        "results": results,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(_rounded(record), indent=1) + "\n")


def _rounded(x: Any) -> Any:
    if isinstance(x, dict):
        return {key: _rounded(value) for key, value in x.items()}
    if isinstance(x, list):
        return [_rounded(value) for value in x]
    return float(f"{x:.4g}") if isinstance(x, float) else x


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
