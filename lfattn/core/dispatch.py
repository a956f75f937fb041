"""What lfattn's ops need from torch's dispatcher. The dispatcher's private API stays here.

`torch.library.custom_op` would do, but it triples the cost of a call that needs gradients,
hard-codes autocast's dtype, and lets forward-mode differentiation return zeros.
"""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from lfattn.core import compile_cache

LIBRARY = torch.library.Library("lfattn", "DEF")
below_autograd = torch._C._AutoDispatchBelowAutograd
is_profiling = torch.autograd._profiler_enabled

is_transforming = torch._C._are_functorch_transforms_active  # by torch.func
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor  # so `vmap` may have batched it
_tracer = torch._C._dynamo.eval_frame.get_eval_frame_callback
_IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}

# What Inductor's code allocates with. They skip the dispatcher.
_ALLOCATORS: dict[str, Callable[[Any, Any, torch.dtype], Tensor]] = {
    name: getattr(torch._C._dynamo.guards, f"_empty_strided_{name}") for name in ("cpu", "cuda")
}

_AUTOCAST_KEYS = {
    "cpu": "AutocastCPU",
    "cuda": "AutocastCUDA",
    "mps": "AutocastMPS",
    "xpu": "AutocastXPU",
}


def _keys(*names: str) -> int:
    sets = [torch.DispatchKeySet(getattr(torch.DispatchKey, name)) for name in names]
    return int(functools.reduce(operator.or_, sets).raw_repr())


# With these keys, no mode, subclass or lazy view stands between autograd and the implementation.
_PLAIN = {_keys(x, f"Autograd{x}") for x in ("CPU", "CUDA")}
_PLAIN_TENSORS = {
    _keys(x, f"Autograd{x}", f"Autocast{x}", "ADInplaceOrView") for x in ("CPU", "CUDA")
}
_NO_MODES = _keys("BackendSelect", "ADInplaceOrView")


class _Routed(threading.local):
    plain = False  # the call that `register_autograd` is now applying has such keys


_routed = _Routed()


def allocator(device: torch.device) -> Callable[[Any, Any, torch.dtype], Tensor]:
    """A quick `empty_strided(shape, strides, dtype)`. On a GPU, `device` must be current."""

    def empty(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return _ALLOCATORS.get(device.type, empty)


def run_below_autograd(op: Any, args: tuple[Any, ...]) -> Any:
    """For the forward of the function that `register_autograd` was given, with its arguments."""
    plain, _routed.plain = _routed.plain, False
    with below_autograd():
        if plain:
            return _IMPLEMENTATIONS[op](*args)
        if not is_transforming():
            return op(*args)
        # A function's forward runs with both modes off, which would hide the call from the
        # transforms around this one: their derivatives would be zeros.
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            return op(*args)


def run_in_backward(op: Any, args: Sequence[Any], tensors: Sequence[Tensor]) -> Any:
    """`op(*args)`, skipping a dispatcher that would only pass it on. `tensors` are its own."""
    dispatches = (
        is_dynamo_compiling()
        or torch.is_grad_enabled()
        or forward_ad._current_level >= 0
        or is_profiling()
        or torch._C._is_any_autocast_enabled()
        or torch._C._has_torch_function(tensors)
        or torch._C._dispatch_tls_local_include_set().raw_repr() != _NO_MODES
        or not {torch._C._dispatch_keys(x).raw_repr() for x in tensors} <= _PLAIN_TENSORS
    )
    if dispatches:
        return op(*args)
    with below_autograd():
        return _IMPLEMENTATIONS[op](*args)


@contextlib.contextmanager
def torch_func_enabled() -> Iterator[None]:
    """`torch.func` is off under a dispatch mode or a DTensor's rule, and refuses saving hooks."""
    autograd = torch._C._autograd
    with contextlib.ExitStack() as stack:
        while hooks := autograd._top_saved_tensors_default_hooks(True):
            autograd._pop_saved_tensors_default_hooks()
            stack.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        for name in ("DynamicLayerFrontMode", "GradWrapper", "DynamicLayerBackMode"):
            key = getattr(torch.DispatchKey, f"FuncTorch{name}")
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def define(
    name: str, signature: str, real: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag
) -> Any:
    LIBRARY.define(name + signature, tags=(torch.Tag.pt2_compliant_tag, *tags))
    hidden = torch._disable_dynamo(real)

    def run(*args: Any) -> Any:
        # Dynamo would trace a backend that runs under a compiled function's frame. Hiding from it
        # costs time, and at first a second to import it, so that is done only while it looks on.
        return (hidden if is_dynamo_compiling() or _tracer() else real)(*args)

    def trace(*args: Any) -> Any:
        compile_cache.add_source_to_key()
        return fake(*args)

    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"lfattn::{name}", trace, lib=LIBRARY)
    op = getattr(torch.ops.lfattn, name).default
    _IMPLEMENTATIONS[op] = run
    return op


def register_autograd(op: Any, function: type[torch.autograd.Function]) -> None:
    """Route the calls of `op` that need gradients through `function`."""

    implementation = _IMPLEMENTATIONS[op]
    # Python's half of `apply` only serves torch.func, whose levels the dispatcher walks for us.
    apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def route(keys: torch.DispatchKeySet, *args: Any) -> Any:
        if forward_ad._current_level >= 0:
            _refuse_tangents(op, args)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            if keys.raw_repr() not in _PLAIN:
                if not is_transforming():
                    return function.apply(*args)
                with enable_single_level_autograd_function():
                    return apply(*args)
            _routed.plain = True
            try:
                return apply(*args)
            finally:
                _routed.plain = False
        with below_autograd():
            # A second trip through the dispatcher would convert every argument twice more.
            return (implementation if keys.raw_repr() in _PLAIN else op)(*args)

    LIBRARY.impl(op, route, "Autograd", with_keyset=True)


def register_vmap(op: Any, rule: Callable[..., Any]) -> None:
    """`rule` takes the op, then what `torch.library.register_vmap` passes."""
    torch.library.register_vmap(op, functools.partial(rule, op), lib=LIBRARY)


def register_autocast(op: Any, positions: Collection[int]) -> None:
    """Under autocast, cast the arguments at `positions` and run `op` with autocast off."""

    def register(device_type: str, key: str) -> None:
        keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))

        def cast(x: Tensor | None) -> Tensor | None:
            if x is None or x.device.type != device_type:
                return x
            eligible = x.is_floating_point() and x.dtype != torch.float64
            return x.to(torch.get_autocast_dtype(device_type)) if eligible else x

        def run(*args: Any) -> Any:
            with torch._C._ExcludeDispatchKeyGuard(keys):
                return op(*(cast(x) if at in positions else x for at, x in enumerate(args)))

        LIBRARY.impl(op, run, key)

    for device_type, key in _AUTOCAST_KEYS.items():
        register(device_type, key)


def _refuse_tangents(op: Any, args: tuple[Any, ...]) -> None:
    for x in args:
        if isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None:
            raise NotImplementedError(
                f"{op.name()} has no forward-mode derivative. Use torch.autograd.grad."
            )
