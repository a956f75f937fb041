"""The `tvm` backend: fused kernels on the CPU, and the `diagonal_mm` kernel on CUDA."""

import functools
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from lfattn.backends import Backend, BandedBackend
from lfattn.band import Product
from lfattn.call import Call, Gradients, Result, Upstream
from lfattn.errors import BackendError, BrokenBackendError
from lfattn.kernels.tvm import toolchain


class _ForDevice(Backend, BandedBackend, Protocol):
    """This backend on one kind of device."""


def prepare(call: Call, backward: bool) -> None:
    _prepare(call.qkv.query, lambda module: module.prepare(call, backward))


def prepare_product(product: Product) -> None:
    _prepare(product.a, lambda module: module.prepare_product(product))


def forward(call: Call) -> Result:
    return for_device(call.qkv.query.device.type).forward(call)


def backward(call: Call, upstream: Upstream) -> Gradients:
    return for_device(call.qkv.query.device.type).backward(call, upstream)


def multiply(product: Product) -> None:
    for_device(product.a.device.type).multiply(product)


@functools.cache
def for_device(kind: str) -> _ForDevice:
    """Imported on first use, since each needs libraries that may be missing."""
    if kind == "cuda":
        from lfattn.backends import tvm_cuda

        return tvm_cuda
    from lfattn.backends import tvm_cpu

    return tvm_cpu


def _prepare(like: Tensor, load: Callable[[_ForDevice], None]) -> None:
    if not (like.is_cpu or (like.is_cuda and not torch.version.hip)):
        raise BackendError(
            f"The tvm backend runs on CPUs and NVIDIA GPUs, got tensors on {like.device}. "
            "Use LFATTN_BACKEND=auto."
        )
    if like.dtype == torch.float64:
        raise BackendError(
            "The tvm backend has no float64 kernels. Use float32, or LFATTN_BACKEND=chunks."
        )
    if like.is_cpu and not toolchain.is_supported_platform():
        raise BackendError(
            "The tvm backend's CPU kernels run on Linux (x86-64 and ARM) and on Apple silicon "
            "only. Use LFATTN_BACKEND=chunks, which is what auto picks here."
        )
    if like.is_cpu and not toolchain.has_compiler():
        raise BackendError(
            f"The tvm backend needs TVM, which is not installed. Run {toolchain.INSTALL}, "
            "or use LFATTN_BACKEND=chunks."
        )
    try:
        load(for_device(like.device.type))
    except BackendError:
        raise
    except Exception as error:
        raise BrokenBackendError(
            f"The tvm backend failed to load its kernel ({type(error).__name__}: {error}). "
            f"Run {toolchain.INSTALL} --force-reinstall, or use LFATTN_BACKEND=chunks."
        ) from error
