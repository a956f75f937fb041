"""Finds and loads TVM, leaving the process as it was."""

import functools
import importlib
import importlib.metadata
import importlib.util
import os
import platform
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

RELEASE = "0.27"
INSTALL = "pip install 'apache-tvm>=0.27,<0.28' apache-tvm-ffi-orcjit"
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


def link(object_file: Path) -> Any:
    """As a module in this process. That takes neither TVM's compiler nor the system's linker."""
    # The kernels need no C++ runtime, so no compiler is named to be asked for one.
    return _linker().load_module(object_file.read_bytes(), keep_module_alive=True, cxx=os.devnull)


@functools.cache
def _linker() -> Any:
    from tvm_ffi_orcjit import ExecutionSession

    return ExecutionSession(orc_rt=None)
