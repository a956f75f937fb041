"""Compiles CUDA source with NVRTC and launches it, through NVIDIA's Python bindings.

CUDA builds of torch bring those, and NVRTC.
"""

import contextlib
import importlib.util
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from lfattn.core.errors import BackendError
from lfattn.kernels import cache

Start = Callable[[int, int, int], None]  # blocks, threads, and the address of the parameter list


def load(source: str, name: str, device: torch.device) -> Start:
    major, minor = torch.cuda.get_device_capability(device)
    cubin = compile_cubin(source, 10 * major + minor)
    from cuda.bindings import driver

    context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device.index))))

    @contextlib.contextmanager
    def in_context() -> Iterator[None]:
        """The thread may have another device's context, another library's, or as yet none."""
        _checked(driver.cuCtxPushCurrent(context))
        try:
            yield
        finally:
            _checked(driver.cuCtxPopCurrent())

    with in_context():
        module = _checked(driver.cuModuleLoadData(cubin))
        function = _checked(driver.cuModuleGetFunction(module, name.encode()))

    def start(blocks: int, threads: int, parameters: int) -> None:
        stream = driver.CUstream(torch.cuda.current_stream(device).cuda_stream)
        grid, block = (blocks, 1, 1), (threads, 1, 1)
        with in_context():
            _checked(driver.cuLaunchKernel(function, *grid, *block, 0, stream, parameters, 0))

    return start


def compile_cubin(source: str, arch: int) -> bytes:
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        raise BackendError(
            "The tvm backend needs NVIDIA's Python bindings on CUDA. Run pip install "
            "cuda-bindings, or use LFATTN_BACKEND=chunks."
        )
    from cuda.bindings import nvrtc

    stem = cache.stem(f"cuda-sm_{arch}", [], source, nvrtc.nvrtcVersion()[1:])
    if path := cache.find(stem, ".cubin"):
        return path.read_bytes()
    if not any((folder / "crt" / "mma.h").exists() for folder in _header_folders()):
        raise BackendError(
            "The tvm backend needs CUDA's header crt/mma.h. Run pip install nvidia-cuda-crt, or "
            "set CUDA_HOME to a CUDA toolkit."
        )
    options = [f"--gpu-architecture=sm_{arch}", *(f"-I{folder}" for folder in _header_folders())]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"diagonal_mm.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [x.encode() for x in options])
        if status != 0:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"NVRTC failed: {log.decode(errors='replace').strip(chr(0))}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    cache.try_save(stem, ".cubin", bytes(cubin))
    return bytes(cubin)


def _header_folders() -> list[Path]:
    """Those of NVIDIA's wheels, then those of a CUDA toolkit if there is one."""
    wheels = importlib.util.find_spec("nvidia")
    roots = [Path(x) for x in (wheels and wheels.submodule_search_locations) or ()]
    # CUDA 12's wheels have a folder each, and must come before the `cu13` of a newer header.
    folders = [
        x
        for root in roots
        for name in ("cuda_runtime", "cu1*")
        for x in root.glob(f"{name}/include")
    ]
    nvcc = shutil.which("nvcc")
    toolkits = [
        os.environ.get("CUDA_HOME"),
        nvcc and Path(nvcc).resolve().parents[1],
        "/usr/local/cuda",
    ]
    return [
        x for x in (*folders, *(Path(home, "include") for home in toolkits if home)) if x.is_dir()
    ]


def _checked(returned: tuple[Any, ...]) -> Any:
    status, *results = returned
    if status != 0:
        raise RuntimeError(f"CUDA reports {status!r}.")
    return results[0] if results else None
