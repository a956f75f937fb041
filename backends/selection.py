"""Which backend serves a call: `use_backend`, else `LFATTN_BACKEND`, else the fastest that can."""

import contextlib
import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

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

_Backend = TypeVar("_Backend")
_Returned = TypeVar("_Returned")
_overrides: dict[object, str] = {}  # the `use_backend` blocks now open, oldest first
_broken: set[tuple[object, ...]] = set()  # by `_case`: another dtype or size may still work


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Override `LFATTN_BACKEND` for the whole process, since backward runs on other threads.

    Enter it outside compiled code.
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

    def run(name: str, backend: Backend, call: Call, key: Hashable) -> Result:
        if name not in _PLANNING:
            check_buckets(call.content)
            return backend.forward(call)
        result, plan = _PLANNING[name].forward_and_plan(call)
        plans.keep(key, name, plan, FORWARD_POSITIONS)
        return result

    return _attend(call, None, key, run)


def backward(call: Call, upstream: Upstream, key: Hashable = None) -> Gradients:
    if call.qkv.query.numel() == 0:
        return Gradients(
            QKV(*map(torch.zeros_like, call.qkv)),
            call.global_qkv and QKV(*map(torch.zeros_like, call.global_qkv)),
            torch.zeros_like(call.bias) if upstream.wants_bias and call.bias is not None else None,
            call.content and tuple(map(torch.zeros_like, call.content.sides)),
        )

    def run(name: str, backend: Backend, call: Call, key: Hashable) -> Gradients:
        if name not in _PLANNING:
            check_buckets(call.content)
            return backend.backward(call, upstream)
        grads, plan = _PLANNING[name].backward_and_plan(call, upstream)
        plans.keep(key, name, plan, BACKWARD_POSITIONS)
        return grads

    return _attend(call, upstream, key, run)


def multiply(products: Sequence[Product]) -> None:
    """The products differ only in their heads and dilation."""
    first = products[0]

    def prepare(name: str, backend: BandedBackend) -> None:
        backend.prepare_product(first)
        if verification.applies(name, first.b.device):
            trial = trials.BandedProduct(first.mode, first.b.dtype)
            verification.verify(name, backend, trial, first.b.device)

    def run(name: str, backend: BandedBackend) -> None:
        for product in products:
            backend.multiply(product)

    _serve(_BANDED, first.b, prepare, run)


def _candidates(like: torch.Tensor, capable: Mapping[str, object]) -> list[str]:
    name = requested()
    if name in capable:
        return [name]
    return [x for x in _FASTEST_FIRST.get(like.device.type, _PORTABLE) if x in capable]


def _attend(
    call: Call,
    upstream: Upstream | None,
    key: Hashable,
    run: Callable[[str, Backend, Call, Hashable], _Returned],
) -> _Returned:
    call, query = call.simplified(), call.qkv.query

    def prepare(name: str, backend: Backend) -> None:
        nonlocal key
        backend.prepare(call, upstream is not None)
        if verification.applies(name, query.device):
            trial = trials.Attention.like(call, upstream)
            if not verification.verify(name, backend, trial, query.device):
                key = None  # or a plan would take later calls past the trial

    return _serve(_BACKENDS, query, prepare, lambda name, backend: run(name, backend, call, key))


def _case(name: str, like: torch.Tensor) -> tuple[object, ...]:
    return name, like.device, like.dtype, like.shape[3]


def _parse(text: str, source: str) -> str:
    name = str(text).strip().lower() or "auto"
    if name != "auto" and name not in NAMES:
        raise ValueError(
            f"{source} is {text!r}, which is no backend. Use one of: auto, {', '.join(NAMES)}."
        )
    return name


def _serve(
    capable: Mapping[str, _Backend],
    like: torch.Tensor,
    prepare: Callable[[str, _Backend], None],
    run: Callable[[str, _Backend], _Returned],
) -> _Returned:
    def attempt(name: str) -> _Returned:
        backend = capable[name]
        prepare(name, backend)
        if not torch_private.is_profiling():
            return run(name, backend)
        with torch.profiler.record_function(f"lfattn::backend::{name}"):
            return run(name, backend)

    *faster, last = _candidates(like, capable)
    for name in faster:
        if _broken and _case(name, like) in _broken:
            continue
        try:
            return attempt(name)
        except BrokenBackendError as error:
            if all(case[0] != name for case in _broken):
                warnings.warn(f"lfattn is using a slower backend. {error}", stacklevel=2)
            # A wrong variant has a verdict of its own, and the backend's others still serve.
            _broken.add((name,) if isinstance(error, WrongKernelError) else _case(name, like))
        except BackendError:
            pass
    return attempt(last)
