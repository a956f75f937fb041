"""What lfattn's ops need from torch's dispatcher.

`torch.library.custom_op` would do, but it triples the cost of a call that needs gradients,
hard-codes autocast's dtype, and lets forward-mode differentiation return zeros.
"""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from lfattn.core import compile_cache, torch_private

LIBRARY = torch.library.Library("lfattn", "DEF")
_IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}
_AUTOCAST_KEYS = {
    "cpu": "AutocastCPU",
    "cuda": "AutocastCUDA",
    "mps": "AutocastMPS",
    "xpu": "AutocastXPU",
}
_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"  # where a call enters torch.func


def _keys(*names: str) -> torch.DispatchKeySet:
    sets = [torch.DispatchKeySet(getattr(torch.DispatchKey, name)) for name in names]
    return functools.reduce(operator.or_, sets)


_AUTOGRAD = _keys("AutogradCPU", "AutogradOther", "AutogradNestedTensor")  # one bit for all devices
# With these keys, no mode, subclass or lazy view stands between autograd and the implementation.
_PLAIN = {_keys(x, f"Autograd{x}").raw_repr() for x in ("CPU", "CUDA")}
_PLAIN_TENSORS = {
    _keys(x, f"Autograd{x}", f"Autocast{x}", "ADInplaceOrView").raw_repr() for x in ("CPU", "CUDA")
}
_NO_MODES = _keys("BackendSelect", "ADInplaceOrView").raw_repr()


def allocator(device: torch.device) -> Callable[[Any, Any, torch.dtype], Tensor]:
    """A quick `empty_strided(shape, strides, dtype)`. On a GPU, `device` must be current."""

    def empty(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return getattr(torch_private, f"empty_{device.type}", None) or empty


def run_in_backward(op: Any, args: Sequence[Any], tensors: Sequence[Tensor]) -> Any:
    """`op(*args)`, skipping a dispatcher that would only pass it on. `tensors` are its own."""
    keys_of, included_keys = torch_private.keys_of, torch_private.included_keys
    dispatches = (
        is_dynamo_compiling()
        or keys_of is None
        or included_keys is None
        or torch.is_grad_enabled()
        or torch_private.may_have_tangents()
        or torch_private.is_profiling()
        or torch.is_autocast_enabled("cpu")
        or torch.is_autocast_enabled("cuda")
        or torch.overrides.has_torch_function(tensors)
        or included_keys().raw_repr() != _NO_MODES
        or not {keys_of(x).raw_repr() for x in tensors} <= _PLAIN_TENSORS
    )
    return (op if dispatches else _IMPLEMENTATIONS[op])(*args)


def gradients_within_op(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], grads: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Those of `function(*inputs)`, for an op's implementation, where autograd may be off."""
    # Leaving inference mode also undoes how a dispatch mode or a DTensor's rule hides autograd.
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*leaves), leaves, grads, materialize_grads=True)


def define(
    name: str, signature: str, real: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag
) -> Any:
    LIBRARY.define(name + signature, tags=(torch.Tag.pt2_compliant_tag, *tags))
    hidden: list[Callable[..., Any]] = []

    def run(*args: Any) -> Any:
        # Dynamo would trace a backend that runs under a compiled function's frame. Hiding from it
        # costs time, and at first a second to import it, so that is done only while it looks on.
        if not (is_dynamo_compiling() or torch_private.is_dynamo_watching()):
            return real(*args)
        if not hidden:
            hidden.append(torch.compiler.disable(real))
        return hidden[0](*args)

    def trace(*args: Any) -> Any:
        compile_cache.add_source_to_key()
        return fake(*args)

    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"lfattn::{name}", trace, lib=LIBRARY)
    op = getattr(torch.ops.lfattn, name).default
    _IMPLEMENTATIONS[op] = run
    return op


def register_transforms(
    op: Any,
    save: Callable[[Any, Sequence[Any], Any], None],
    backward: Callable[..., Any],
    vmap: Callable[..., Any],
) -> None:
    """Autograd and torch.func.

    `save` and `backward` are an autograd function's `setup_context` and `backward`. `vmap` takes
    the op, then what `torch.library.register_vmap` passes.
    """
    implementation, batch = _IMPLEMENTATIONS[op], functools.partial(vmap, op)

    def refuse_tangents(*_: object) -> NoReturn:
        raise NotImplementedError(
            f"{op.name()} has no forward-mode derivative. Use torch.autograd.grad."
        )

    def function(**methods: Callable[..., Any]) -> Any:
        methods |= {"backward": backward, "jvp": refuse_tangents}
        name = op.name().partition("::")[2].title().replace("_", "")
        members = {key: staticmethod(method) for key, method in methods.items()}
        return type(name, (torch.autograd.Function,), members)

    def saving(run: Callable[..., Any]) -> Any:
        """With no `setup_context`, for which torch would inspect a signature at each call."""

        def forward(ctx: Any, *args: Any) -> Any:
            results = _as_tuple(run(*args))
            save(ctx, args, results)
            return results

        return function(forward=forward)

    # A second trip through the dispatcher would convert every argument twice more.
    plain, general = saving(implementation), saving(op)

    def differentiate(keys: torch.DispatchKeySet, *args: Any) -> Any:
        is_plain = keys.raw_repr() in _PLAIN
        if torch_private.may_have_tangents():
            for x in args:
                if isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None:
                    refuse_tangents()
        for x in args if torch.is_grad_enabled() else ():
            if getattr(x, "requires_grad", False):
                return (plain if is_plain else general).apply(*args)
        return implementation(*args) if is_plain else op.redispatch(_below_autograd(keys), *args)

    # torch.func takes an autograd function only as a call enters it, not at the autograd key.
    transformed = function(forward=lambda *x: _as_tuple(op(*x)), setup_context=save, vmap=batch)
    usual = torch.library.get_kernel(op, _TRANSFORMS)

    def transform(keys: torch.DispatchKeySet, *args: Any) -> Any:
        if keys.has(torch.DispatchKey.FuncTorchGradWrapper):
            return transformed.apply(*args)
        return usual.call_boxed(keys, *args)

    LIBRARY.impl(op, differentiate, "Autograd", with_keyset=True)
    LIBRARY.impl(op, transform, _TRANSFORMS, with_keyset=True)
    torch.library.register_vmap(op, batch, lib=LIBRARY)


def _below_autograd(keys: torch.DispatchKeySet) -> torch.DispatchKeySet:
    while (keys - _AUTOGRAD).raw_repr() != keys.raw_repr():
        keys = keys.remove(keys.highestPriorityTypeId())
    return keys


def _as_tuple(results: Any) -> Any:
    """Autograd doesn't look into a list."""
    return tuple(results) if type(results) is list else results


def register_autocast(op: Any, positions: Collection[int]) -> None:
    """Under autocast, cast the arguments at `positions` and run `op` with autocast off."""

    def register(device_type: str, key: str) -> None:
        def cast(x: Tensor | None) -> Tensor | None:
            if x is None or x.device.type != device_type:
                return x
            eligible = x.is_floating_point() and x.dtype != torch.float64
            return x.to(torch.get_autocast_dtype(device_type)) if eligible else x

        def run(*args: Any) -> Any:
            try:
                torch.set_autocast_enabled(device_type, False)
                return op(*(cast(x) if at in positions else x for at, x in enumerate(args)))
            finally:
                torch.set_autocast_enabled(device_type, True)

        LIBRARY.impl(op, run, key)

    for device_type, key in _AUTOCAST_KEYS.items():
        register(device_type, key)
