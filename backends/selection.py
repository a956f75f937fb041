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
    triton,
    tvm,
)
from lfattn.core.band import Product
from lfattn.core.call import QKV, Call, Gradients, Result, Upstream
from lfattn.core.checks import check_buckets
from lfattn.core.dispatch import is_profiling
from lfattn.core.errors import BackendError, BrokenBackendError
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

    def run(name: str, backend: Backend, call: Call) -> Result:
        if name not in _PLANNING:
            check_buckets(call.content)
            return backend.forward(call)
        result, plan = _PLANNING[name].forward_and_plan(call)
        plans.keep(key, name, plan, FORWARD_POSITIONS)
        return result

    return _attend(call, False, run)


def backward(call: Call, upstream: Upstream, key: Hashable = None) -> Gradients:
    if call.qkv.query.numel() == 0:
        return Gradients(
            QKV(*map(torch.zeros_like, call.qkv)),
            call.global_qkv and QKV(*map(torch.zeros_like, call.global_qkv)),
            torch.zeros_like(call.bias) if upstream.wants_bias and call.bias is not None else None,
            call.content and tuple(map(torch.zeros_like, call.content.sides)),
        )

    def run(name: str, backend: Backend, call: Call) -> Gradients:
        if name not in _PLANNING:
            check_buckets(call.content)
            return backend.backward(call, upstream)
        grads, plan = _PLANNING[name].backward_and_plan(call, upstream)
        plans.keep(key, name, plan, BACKWARD_POSITIONS)
        return grads

    return _attend(call, True, run)


def multiply(products: Sequence[Product]) -> None:
    """The products differ only in their heads and dilation."""

    def run(name: str, backend: BandedBackend) -> None:
        for product in products:
            backend.multiply(product)

    _serve(_BANDED, products[0].b, lambda x: x.prepare_product(products[0]), run)


def _candidates(like: torch.Tensor, capable: Mapping[str, object]) -> list[str]:
    name = requested()
    if name in capable:
        return [name]
    return [x for x in _FASTEST_FIRST.get(like.device.type, _PORTABLE) if x in capable]


def _attend(
    call: Call, backward: bool, run: Callable[[str, Backend, Call], _Returned]
) -> _Returned:
    call = call.simplified()
    return _serve(
        _BACKENDS,
        call.qkv.query,
        lambda backend: backend.prepare(call, backward),
        lambda name, backend: run(name, backend, call),
    )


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
    prepare: Callable[[_Backend], None],
    run: Callable[[str, _Backend], _Returned],
) -> _Returned:
    def attempt(name: str) -> _Returned:
        backend = capable[name]
        prepare(backend)
        if not is_profiling():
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
            _broken.add(_case(name, like))
        except BackendError:
            pass
    return attempt(last)
