"""The `triton` backend: fused kernels for NVIDIA and AMD GPUs."""

import functools
import importlib.util
import re
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lfattn.backends.common import gpus
from lfattn.core.call import QKV, Call, ContentBias, Gradients, Plan, Result, Upstream
from lfattn.core.checks import check_buckets
from lfattn.core.errors import BackendError, BrokenBackendError
from lfattn.core.first_use import shielded
from lfattn.kernels.triton.tiles import MAX_HEAD_DIM

_OTHERWISE = "or use LFATTN_BACKEND=chunks"


def prepare(call: Call, backward: bool) -> None:
    query = call.qkv.query
    gpus.check_capability("triton", query.device)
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
    return forward_and_plan(call)[0]


def backward(call: Call, upstream: Upstream) -> Gradients:
    return backward_and_plan(call, upstream)[0]


def forward_and_plan(call: Call) -> tuple[Result, Plan]:
    results, plan = _run(*_passes().forward(call).finish())
    return Result(*results), plan


def backward_and_plan(call: Call, upstream: Upstream) -> tuple[Gradients, Plan]:
    results, plan = _run(*_passes().backward(call, upstream).finish())
    take = iter(results).__next__  # they come in the order of the backward op's
    grads = Gradients(
        qkv=QKV(take(), take(), take()),
        global_qkv=call.global_qkv and QKV(take(), take(), take()),
        content=call.content and (take(), take()),
        bias=take() if upstream.wants_bias and call.bias is not None else None,
    )
    return grads, plan


@functools.cache
def is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def check_device(device: torch.device, dtype: torch.dtype) -> None:
    _passes()
    from lfattn.kernels.triton import forward

    if type(forward.forward_kernel).__name__ == "InterpretedFunction":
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


@functools.cache
def _passes() -> Any:
    """The kernels are imported on first use, since they import Triton, which may be broken."""
    try:
        return shielded(lambda: importlib.import_module("lfattn.kernels.triton.passes"))
    except Exception as error:
        raise _broken(error) from error


def _run(plan: Plan, inputs: list[Tensor]) -> tuple[list[Tensor], Plan]:
    """The plan's results, and the plan as it is to be kept: on its GPU, and with our errors."""
    gpu = inputs[0].get_device() if inputs[0].is_cuda else None
    # Triton's interpreter skips the kernel's assert on the buckets.
    checks_buckets = inputs[0].is_cpu and "bias_buckets" in plan.inputs

    def guarded(tensors: Sequence[Tensor]) -> list[Tensor]:
        if checks_buckets:
            named = dict(zip(plan.inputs, tensors, strict=True))
            check_buckets(ContentBias(*(named[f"bias_{x}"] for x in ContentBias._fields)))
        try:
            # Triton launches on the current device, and on that device's current stream.
            if gpu is None or gpu == torch.cuda.current_device():
                return plan.run(tensors)
            with torch.cuda.device(gpu):
                return plan.run(tensors)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:
            raise _broken(error) from error

    return guarded(inputs), Plan(plan.inputs, guarded)


def _broken(error: Exception) -> BrokenBackendError:
    return BrokenBackendError(
        f"The triton backend failed ({type(error).__name__}: {error}). {_fix(error)}, {_OTHERWISE}."
    )


def _fix(error: Exception) -> str:
    # By name and text, since Triton may not have been imported, and raises mostly plain errors.
    kind, text, version = type(error).__name__, str(error), _version()
    if version and [int(x) for x in re.findall(r"\d+", version)[:2]] < [3, 6]:
        return f"It needs Triton 3.6 or later, and this is {version}. Upgrade Triton"
    if kind == "OutOfResources":
        return "This GPU is too small for this call. Use half precision, or smaller heads"
    if "[CUDA]" in text or "[HIP]" in text:
        return "The GPU reported an error, which an earlier kernel may have caused. Mend that"
    if kind == "InterpreterError" and "0-dimensional" in text:
        return "Triton 3.6's interpreter fails with NumPy 2.4 or later. Upgrade Triton"
    if "Failed to find C" in text or kind == "CalledProcessError":
        return "Triton needs a C compiler and Python's headers. Install those"
    if any(clue in text for clue in ("libcuda.so", "libamdhip64.so", "active drivers")):
        return "Triton can't load the GPU's driver. Put its library on LD_LIBRARY_PATH"
    if isinstance(error, OSError):
        return "Triton could not use a file. If that is in its cache, set TRITON_CACHE_DIR"
    if isinstance(error, ImportError):
        return "Triton can't be imported. Install the release that your torch asks for"
    return "This is a bug in lfattn or in Triton. Please report it with the traceback"


def _version() -> str:
    """Empty if Triton could not be imported."""
    return str(getattr(sys.modules.get("triton"), "__version__", ""))
