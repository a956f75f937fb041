"""The `tvm` backend: fused kernels on the CPU, and the `diagonal_mm` kernel on CUDA."""

import functools
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from lfattn.backends import Backend, BandedBackend
from lfattn.backends.common import gpus
from lfattn.backends.common.capture import refuse_capture
from lfattn.backends.common.composition import Composition
from lfattn.core.band import MODES, Product
from lfattn.core.call import Call, Gradients, Result, Upstream
from lfattn.core.errors import BackendError, BrokenBackendError
from lfattn.core.first_use import shielded
from lfattn.kernels.tvm import toolchain
from lfattn.kernels.tvm.cuda.interface import Variant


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
    return shielded(_OnCuda if kind == "cuda" else _on_cpu)


def _on_cpu() -> _ForDevice:
    from lfattn.kernels.tvm.cpu import passes

    return passes


class _OnCuda:
    """The `diagonal_mm` kernel, and attention composed from it."""

    def __init__(self) -> None:
        from lfattn.kernels.tvm.cuda import launch

        self._launch, self._composition = launch, Composition(launch.multiply, keeps_half=True)

    def prepare(self, call: Call, backward: bool) -> None:
        refuse_capture("tvm", call)
        query = call.qkv.query
        for mode in MODES:
            if backward or mode != "transposed":
                self._launch.kernel(Variant.of(mode, query.dtype, torch.float32), query.device)

    def prepare_product(self, product: Product) -> None:
        variant = Variant.of(product.mode, product.a.dtype, product.out.dtype)
        self._launch.kernel(variant, product.a.device)

    def forward(self, call: Call) -> Result:
        return self._composition.forward(call)

    def backward(self, call: Call, upstream: Upstream) -> Gradients:
        return self._composition.backward(call, upstream)

    def multiply(self, product: Product) -> None:
        self._launch.multiply(product)


def _prepare(like: Tensor, load: Callable[[_ForDevice], None]) -> None:
    if not (like.is_cpu or (like.is_cuda and not torch.version.hip)):
        raise BackendError(
            f"The tvm backend runs on CPUs and NVIDIA GPUs, got tensors on {like.device}. "
            "Use LFATTN_BACKEND=auto."
        )
    gpus.check_capability("tvm", like.device)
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
