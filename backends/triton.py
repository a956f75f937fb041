"""The `triton` backend: fused kernels for NVIDIA and AMD GPUs."""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from lfattn.backends.refusals import decline_content
from lfattn.call import Call, Gradients, Result, Upstream
from lfattn.errors import BackendError, BrokenBackendError
from lfattn.kernels.triton.tiles import MAX_HEAD_DIM

_Returned = TypeVar("_Returned")
_OTHERWISE = "or use LFATTN_BACKEND=chunks"


def prepare(call: Call, backward: bool) -> None:
    query = call.qkv.query
    decline_content("triton", call)
    if not is_installed():
        raise BackendError(
            f"The triton backend needs Triton, which is not installed. Run pip install triton, "
            f"{_OTHERWISE}."
        )
    if query.dtype == torch.float64:
        raise BackendError(f"The triton backend has no float64 kernels. Use float32, {_OTHERWISE}.")
    size = max(query.shape[3], call.qkv.value.shape[3])
    if size > MAX_HEAD_DIM:
        raise BackendError(
            f"The triton backend takes head sizes up to {MAX_HEAD_DIM}, got {size}. "
            f"Use more heads, {_OTHERWISE}."
        )
    check_device(query.device, query.dtype)


def forward(call: Call) -> Result:
    result: Result = _guarded(call, lambda: _kernels("forward").forward(call))
    return result


def backward(call: Call, upstream: Upstream) -> Gradients:
    grads: Gradients = _guarded(call, lambda: _kernels("backward").backward(call, upstream))
    return grads


@functools.cache
def is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def check_device(device: torch.device, dtype: torch.dtype) -> None:
    if _is_interpreted():
        if dtype == torch.bfloat16:
            raise BackendError(
                "Triton's interpreter computes bfloat16 wrongly. Use float16 or float32, or "
                "unset TRITON_INTERPRET."
            )
    elif device.type != "cuda":
        raise BackendError(
            f"The triton backend needs a GPU, got tensors on {device}. Use LFATTN_BACKEND=auto, "
            "or to debug its kernels start Python with TRITON_INTERPRET=1."
        )
    elif not torch.version.hip and (arch := _kernels("launch").architecture(device)) < 80:
        raise BackendError(
            f"The triton backend needs compute capability 8.0 or later, got {arch / 10}. "
            "Use LFATTN_BACKEND=auto."
        )


def _is_interpreted() -> bool:
    return type(_kernels("forward").forward_kernel).__name__ == "InterpretedFunction"


@functools.cache
def _kernels(name: str) -> Any:
    try:
        return importlib.import_module(f"lfattn.kernels.triton.{name}")
    except Exception as error:
        raise _broken(error) from error


def _guarded(call: Call, launch: Callable[[], _Returned]) -> _Returned:
    query = call.qkv.query
    # Triton launches on the current device, and on that device's current stream.
    with torch.cuda.device(query.get_device()) if query.is_cuda else contextlib.nullcontext():
        try:
            return launch()
        except (BackendError, torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:
            raise _broken(error) from error


def _broken(error: Exception) -> BrokenBackendError:
    fix = "It needs Triton 3.6 or later and a C compiler. Install those"
    if type(error).__name__ == "OutOfResources":
        fix = "This GPU is too small for these features at this head size. Use float16 or bfloat16"
    if type(error).__name__ == "InterpreterError" and "0-dimensional" in str(error):
        fix = "Triton 3.6's interpreter fails with NumPy 2.4 or later. Upgrade Triton"
    return BrokenBackendError(
        f"The triton backend failed ({type(error).__name__}: {error}). {fix}, {_OTHERWISE}."
    )
