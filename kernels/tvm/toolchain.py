"""Finds and loads TVM, leaving the process as it was."""

import functools
import importlib
import importlib.metadata
import importlib.util
import platform
import sys
from pathlib import Path
from types import ModuleType

RELEASE = "0.27"
INSTALL = "pip install 'apache-tvm>=0.27,<0.28'"
_PLATFORMS = {("linux", "x86_64"), ("linux", "aarch64"), ("darwin", "arm64")}


@functools.cache
def has_compiler() -> bool:
    return importlib.util.find_spec("tvm") is not None


def is_supported_platform() -> bool:
    """Whether TVM has a wheel here that our CPU kernels can use, as in pyproject.toml."""
    return (sys.platform, platform.machine()) in _PLATFORMS


def compiler_version() -> str:
    version = importlib.metadata.version("apache-tvm")
    if not version.startswith(f"{RELEASE}."):
        raise ImportError(f"apache-tvm {version} is installed, and the kernels are for {RELEASE}")
    return version


def import_generator(name: str) -> ModuleType:
    """Import a module of ours that imports `tvm`."""
    compiler_version()
    hook = sys.excepthook
    try:
        return importlib.import_module(name)
    finally:
        sys.excepthook = hook  # TVM's would end the user's child processes on any error


@functools.cache
def load_llvm() -> None:
    """Load TVM's libraries alone: enough to run saved LLVM IR, a second sooner than its package."""
    from tvm_ffi.libinfo import load_lib_ctypes

    spec = importlib.util.find_spec("tvm")
    if spec is None or spec.origin is None:
        raise ImportError("apache-tvm is not installed")
    folders = [Path(spec.origin).parent / "lib"]
    load_lib_ctypes("tvm", "tvm_runtime", "RTLD_GLOBAL", extra_lib_paths=folders)
    load_lib_ctypes("tvm", "tvm_compiler", "RTLD_LOCAL", extra_lib_paths=folders)
