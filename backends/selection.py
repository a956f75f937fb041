"""Which backend serves a call: `use_backend`, else `LFATTN_BACKEND`, else the fastest that can."""

import contextlib
import os
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import cast

import torch

from lfattn.backends import (
    Backend,
    BandedBackend,
    PlanningBackend,
    chunks,
    dense,
    loop,
    plans,
    trials,
    triton,
    tvm,
    verification,
)
from lfattn.core import torch_private
from lfattn.core.band import Product
from lfattn.core.call import QKV, Call, Gradients, Result, Upstream
from lfattn.core.checks import check_buckets
from lfattn.core.errors import BackendError, BrokenBackendError, WrongKernelError
from lfattn.core.schema import BACKWARD_POSITIONS, FORWARD_POSITIONS

_BACKENDS: dict[str, Backend] = {
    "triton": triton,
    "tvm": tvm,
    "chunks": chunks,
    "loop": loop,
    "dense": dense,
}
_BANDED: dict[str, BandedBackend] = {"tvm": tvm, "chunks": chunks, "loop": loop}
_PLANNING: dict[str, PlanningBackend] = {"triton": triton}
NAMES = tuple(_BACKENDS)
_FASTEST_FIRST = {"cpu": ("tvm", "chunks"), "cuda": ("triton", "tvm", "chunks")}
_PORTABLE = ("chunks",)

_overrides: dict[object, str] = {}  # the `use_backend` blocks now open, oldest first
_broken: set[tuple[object, ...]] = set()  # by `_case`: another dtype or size may still work


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Choose the backend within a `with` block, in place of `LFATTN_BACKEND`.

    It holds for the whole process, since the backward runs on other threads. Enter it outside
    compiled code.

    Args:
        name: `"auto"`, `"triton"`, `"tvm"`, `"chunks"`, `"loop"` or `"dense"`.
    """
    token = object()
    _overrides[token] = _parse(name, "use_backend's name")
    try:
        yield
    finally:
        del _overrides[token]


def requested() -> str:
    if _overrides and (open_blocks := list(_overrides.values())):
        return open_blocks[-1]
    return _parse(os.environ.get("LFATTN_BACKEND", ""), "LFATTN_BACKEND")


def forward(call: Call, key: Hashable = None) -> Result:
    """If the backend makes a plan, `plans` keeps it under `key`, unless that is None."""
    if call.qkv.query.numel() == 0:
        return call.empty_result()
    return cast(Result, _attend(call.simplified(), None, key))


def backward(call: Call, upstream: Upstream, key: Hashable = None) -> Gradients:
    if call.qkv.query.numel() == 0:
        return Gradients(
            QKV(*map(torch.zeros_like, call.qkv)),
            call.global_qkv and QKV(*map(torch.zeros_like, call.global_qkv)),
            torch.zeros_like(call.bias) if upstream.wants_bias and call.bias is not None else None,
            call.content and tuple(map(torch.zeros_like, call.content.sides)),
        )
    return cast(Gradients, _attend(call.simplified(), upstream, key))


def _attend(call: Call, upstream: Upstream | None, key: Hashable) -> Result | Gradients:
    """The forward, or with `upstream` the backward, on the first backend that can serve it."""
    query = call.qkv.query
    names = _candidates(query, _BACKENDS)
    for name in names:
        backend = _BACKENDS[name]
        try:
            backend.prepare(call, upstream is not None)
            if verification.applies(name, query.device):
                trial = trials.Attention.like(call, upstream)
                if not verification.verify(name, backend, trial, query.device):
                    key = None  # or a plan would take later calls past the trial
            with _labelled(name):
                if name not in _PLANNING:
                    check_buckets(call.content)
                    if upstream is None:
                        return backend.forward(call)
                    return backend.backward(call, upstream)
                if upstream is None:
                    result, plan = _PLANNING[name].forward_and_plan(call)
                    plans.keep(key, name, plan, FORWARD_POSITIONS)
                    return result
                grads, plan = _PLANNING[name].backward_and_plan(call, upstream)
                plans.keep(key, name, plan, BACKWARD_POSITIONS)
                return grads
        except BackendError as error:
            if name == names[-1]:
                raise
            _pass_over(name, query, error)
    raise AssertionError("the last candidate returns or raises")


def multiply(products: Sequence[Product]) -> None:
    """The products differ only in their heads and dilation."""
    first, like = products[0], products[0].b
    names = _candidates(like, _BANDED)
    for name in names:
        backend = _BANDED[name]
        try:
            backend.prepare_product(first)
            if verification.applies(name, like.device):
                trial = trials.BandedProduct(first.mode, like.dtype)
                verification.verify(name, backend, trial, like.device)
            with _labelled(name):
                for product in products:
                    backend.multiply(product)
            return
        except BackendError as error:
            if name == names[-1]:
                raise
            _pass_over(name, like, error)


def order(device: torch.device, capable: Mapping[str, object] = _BACKENDS) -> list[str]:
    """The one that was named, or else the device's, fastest first."""
    if (name := requested()) in capable:
        return [name]
    return [x for x in _FASTEST_FIRST.get(device.type, _PORTABLE) if x in capable]


def _candidates(like: torch.Tensor, capable: Mapping[str, object]) -> list[str]:
    """Without those that are known to be broken, but for the last."""
    *faster, last = order(like.device, capable)
    return [*(x for x in faster if not _broken or _case(x, like) not in _broken), last]


def _pass_over(name: str, like: torch.Tensor, error: BackendError) -> None:
    if isinstance(error, BrokenBackendError):
        if all(case[0] != name for case in _broken):
            warnings.warn(f"lfattn is using a slower backend. {error}", stacklevel=2)
        # A wrong variant has a verdict of its own, and the backend's others still serve.
        _broken.add((name,) if isinstance(error, WrongKernelError) else _case(name, like))


def _labelled(name: str) -> contextlib.AbstractContextManager[object]:
    if not torch_private.is_profiling():
        return contextlib.nullcontext()
    return torch.profiler.record_function(f"lfattn::backend::{name}")


def _case(name: str, like: torch.Tensor) -> tuple[object, ...]:
    return name, like.device, like.dtype, like.shape[3]


def _parse(text: str, source: str) -> str:
    name = str(text).strip().lower() or "auto"
    if name != "auto" and name not in NAMES:
        raise ValueError(
            f"{source} is {text!r}, which is no backend. Use one of: auto, {', '.join(NAMES)}."
        )
    return name
