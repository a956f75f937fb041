"""Show which backends work on this machine, or what a saved model's folder holds."""

import argparse
import contextlib
import importlib.metadata
import os
import platform
import shutil
import sys
from pathlib import Path

import torch

from lfattn.backends import selection, verification
from lfattn.core.call import QKV, Call
from lfattn.core.errors import BackendError, BrokenBackendError
from lfattn.core.pattern import Pattern
from lfattn.core.table import format_table
from lfattn.kernels import cache

_PACKAGES = ("lfattn", "torch", "transformers", "triton", "apache-tvm", "apache-tvm-ffi-orcjit")


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, nargs="?", help="a saved model or adapter")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the folder's own model code"
    )


def run(options: argparse.Namespace) -> None:
    if options.folder is None:
        _show_backends()
    else:
        from lfattn.tools import checkpoint  # which is slow, as it imports transformers

        print(checkpoint.describe(options.folder, options.trust_remote_code))


def _show_backends() -> None:
    print(f"Python {platform.python_version()}", *map(version, _PACKAGES), sep=", ")
    print(f"cpu: {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}")
    devices = [torch.device("cpu")]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        devices.append(accelerator)
        if accelerator.type == "cuda":
            print(f"cuda: {torch.cuda.get_device_name()}")
    print(f"Kernel cache: {cache.folder()}")
    print(f"torch.compile on the CPU: {_compiler()}\n")
    print("Trying each backend. The first time, that builds kernels.", file=sys.stderr)
    rows, reasons, ready = [["backend", *map(str, devices)]], [], set()
    for name in selection.NAMES:
        rows.append([name])
        for device in devices:
            if (name, device.type) == ("triton", "cpu") and selection.requested() != name:
                rows[-1].append("for GPUs")  # so nothing about it needs mending
                continue
            try:
                _try(name, device)
            except BackendError as error:
                broken = isinstance(error, BrokenBackendError)
                rows[-1].append("broken" if broken else "not available")
                reasons.append(f"{name} on {device}: {error}")
            else:
                rows[-1].append("ready")
                ready.add((name, device))
    print(format_table(rows), *reasons, sep="\n", end="\n\n")
    for device in devices:
        usable = (x for x in selection.order(device) if (x, device) in ready)
        chosen = next(usable, "no backend, so each call raises an error")
        print(f"With LFATTN_BACKEND={selection.requested()}, the {device} uses {chosen}.")
    tried = [
        [x.backend, x.setting, x.variant, f"WRONG: {x.wrong}" if x.wrong else "right"]
        for x in verification.verdicts()
    ]
    if tried:
        print("\nGPU kernels that were tested at their first use:")
        print(format_table([["backend", "on", "variant", "verdict"], *sorted(tried)]))


def _try(name: str, device: torch.device) -> None:
    """A real call, since Triton looks for its C compiler only at the first launch."""
    x = torch.zeros(1, 1, 16, 64, dtype=torch.float16, device=device)
    with selection.use_backend(name):
        selection.forward(Call(QKV(x, x, x), Pattern(2, 2)))


def version(package: str) -> str:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return f"{package} {importlib.metadata.version(package)}"
    return f"{package} (not installed)"


def _compiler() -> str:
    usual = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")  # Inductor's choice
    if shutil.which(name := os.environ.get("CXX", usual)):
        return f"uses {name}"
    return "needs a C++ compiler, and found none. Eager use needs none."
