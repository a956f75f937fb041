"""GPU kernels are trusted by effect: each variant is tried once, and its verdict is kept."""

import functools
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lfattn.backends import trials
from lfattn.backends.common import capture
from lfattn.backends.common.samples import TOLERANCE
from lfattn.core import first_use
from lfattn.core.errors import WrongKernelError
from lfattn.kernels import cache

DEVICES = capture.DEVICES
_COMPILED = ("triton", "tvm")  # the others are plain PyTorch
Trial = trials.Attention | trials.BandedProduct


class Verdict(NamedTuple):
    backend: str
    setting: str  # the GPU, and the versions that built the kernel
    variant: str
    wrong: dict[str, float]  # the results whose errors are too large


_known: dict[tuple[object, ...], Verdict] = {}


def applies(name: str, device: torch.device) -> bool:
    return name in _COMPILED and device.type in DEVICES and is_on()


def is_on() -> bool:
    return os.environ.get("LFATTN_VERIFY", "").strip() != "0"


def verify(name: str, backend: object, trial: Trial, device: torch.device) -> bool:
    """Raises if the variant is wrong. False if its trial must wait for a capture to end."""
    is_tf32 = trial.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    key = name, trial, device, is_tf32
    if key not in _known:
        gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        setting = f"{gpu}, torch {torch.__version__}, {_compiler(name)}"
        stem = cache.stem(_label(), [], name, setting, trial, is_tf32)
        if path := cache.find(stem, ".json"):
            _known[key] = Verdict(*json.loads(path.read_bytes()))
        elif torch.cuda.is_current_stream_capturing():
            return False
        else:
            wrong = first_use.shielded(lambda: _wrong(backend, trial, device, is_tf32))
            _known[key] = Verdict(name, setting, str(trial), wrong)
            cache.try_save(stem, ".json", json.dumps(_known[key]).encode())
    if (verdict := _known[key]).wrong:
        raise WrongKernelError(
            f"The {name} backend gave wrong results when it was first tried ({verdict.variant}; "
            f"{verdict.setting}). Its errors were {verdict.wrong}. Please report this, and use "
            f"LFATTN_BACKEND=auto. To try it again, delete verdict-* in {cache.folder()}."
        )
    return True


def verdicts() -> Iterator[Verdict]:
    """Those in the cache that are about this source of the kernels."""
    for file in sorted(cache.folder().glob(f"{_label()}-*.json")):
        if cache.find(file.name.partition(".")[0], ".json") == file:
            yield Verdict(*json.loads(file.read_bytes()))


def _compiler(name: str) -> str:
    """The backend has loaded it by now."""
    if name == "chunks":
        return "its own fused attention"
    if name == "tvm":
        nvrtc = sys.modules.get("cuda.bindings.nvrtc")
        return "NVRTC {}.{}".format(*nvrtc.nvrtcVersion()[1:]) if nvrtc else "no NVRTC"
    is_interpreted = os.environ.get("TRITON_INTERPRET", "0") != "0"
    return f"Triton {sys.modules['triton'].__version__}{', interpreted' * is_interpreted}"


def _wrong(backend: Any, trial: Trial, device: torch.device, is_tf32: bool) -> dict[str, float]:
    # This looks for broken kernels, and must not drop one for how its GPU rounds float32.
    limit = max(TOLERANCE[trial.dtype], TOLERANCE[torch.bfloat16 if is_tf32 else torch.float16])
    with torch.cuda.device(device if device.type == "cuda" else -1):
        errors = trial.errors(backend, device)
    return {name: float(f"{x:.2g}") for name, x in errors.items() if x > limit}


@functools.cache
def _label() -> str:
    folders = [Path(x).parent for x in (cache.__file__, first_use.__file__, __file__)]
    return cache.stem("verdict", [file for folder in folders for file in folder.rglob("*.py")])
