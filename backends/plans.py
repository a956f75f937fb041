"""Plans for the calls that came before, so that a repeated call is neither checked nor routed."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lfattn.core import torch_private
from lfattn.core.call import Plan
from lfattn.core.errors import BrokenBackendError

MAX_PLANS = 1024  # The oldest goes first, and if it comes again costs what a new length does.
_NUMBERS = frozenset({int, bool, float})


class _Kept(NamedTuple):
    backend: str
    pick: Callable[[Sequence[Any]], Sequence[Tensor]]  # the plan's inputs among the op's arguments
    run: Callable[[Sequence[Tensor]], list[Tensor]]


_plans: OrderedDict[Hashable, _Kept] = OrderedDict()


def key_of(backend: str, args: Sequence[Any]) -> Hashable:
    """All that the checks, the choice of a backend and a plan may read. `args` are the op's."""
    described = [
        x
        if x is None or type(x) in _NUMBERS
        else (
            tuple(x)
            if type(x) is list
            else (x.shape, x.stride(), x.dtype, x.device, x.storage_offset() % 16)
        )
        for x in args
    ]
    precision = args[0].dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision
    return backend, precision, tuple(described)


def keep(key: Hashable, backend: str, plan: Plan, positions: Mapping[str, int]) -> None:
    if key is None:
        return
    pick = operator.itemgetter(*[positions[name] for name in plan.inputs])
    _plans[key] = _Kept(backend, pick, plan.run)
    if len(_plans) > MAX_PLANS:
        _plans.popitem(last=False)


def replay(key: Hashable, args: Sequence[Any]) -> list[Tensor] | None:
    """The results of the plan for this key, or None if the call has to go the long way."""
    if (kept := _plans.get(key)) is None:
        return None
    backend, pick, run = kept
    try:
        if not torch_private.is_profiling():
            return run(pick(args))
        with torch.profiler.record_function(f"lfattn::backend::{backend}"):
            return run(pick(args))
    except BrokenBackendError:
        # Another storage may need another compile. The long way will report it, or fall back.
        _plans.pop(key, None)
        return None


def clear() -> None:
    """For code that changes what plans were made from, such as the tiles."""
    _plans.clear()
