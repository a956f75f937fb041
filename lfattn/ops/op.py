"""`lfattn::sliding_window` and its backward, registered with torch."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from lfattn.backends import plans, selection
from lfattn.core import dispatch
from lfattn.core.call import Call
from lfattn.core.checks import check_backward, check_call
from lfattn.core.layout import empty_heads, laid_out_as
from lfattn.core.schema import (
    BACKWARD_SIGNATURE,
    BIAS,
    PROJECTIONS,
    SIGNATURE,
    Arguments,
    BackwardArguments,
    differentiated_among,
)
from lfattn.ops import batching
from lfattn.ops.onnx import exporters


def _forward_fake(*args: Any) -> tuple[Tensor, Tensor]:
    call = Arguments(*args).call()
    check_call(call)
    exporters.check_registered()
    out, lse = call.empty_result()
    return out, lse


def _forward(*args: Any) -> tuple[Tensor, Tensor]:
    key = plans.key_of(selection.requested(), args)
    if results := plans.replay(key, args):
        out, lse = results
        return out, lse
    call = Arguments(*args).call()
    check_call(call)
    out, lse = selection.forward(call, key)
    return laid_out_as(out, call.qkv.query), lse.contiguous()


def _per_token(call: Call) -> tuple[Tensor, ...]:
    return (*call.qkv, *(call.global_qkv or ()), *(call.content.sides if call.content else ()))


def _backward_fake(*args: Any) -> list[Tensor]:
    given = BackwardArguments.parse(args)
    call, upstream = given.forward.call(), given.upstream()
    check_backward(call, upstream)
    grads = [empty_heads(x) for x in _per_token(call)]
    if upstream.wants_bias and call.bias is not None:
        grads.append(call.bias.new_empty(call.bias.shape))
    return grads


def _backward(*args: Any) -> list[Tensor]:
    key = plans.key_of(selection.requested(), args)
    if results := plans.replay(key, args):
        return results
    given = BackwardArguments.parse(args)
    call, upstream = given.forward.call(), given.upstream()
    check_backward(call, upstream)
    found = selection.backward(call, upstream, key)
    per_token = (*found.qkv, *(found.global_qkv or ()), *(found.content or ()))
    grads = [laid_out_as(grad, x) for grad, x in zip(per_token, _per_token(call), strict=True)]
    if found.bias is not None and call.bias is not None:
        grads.append(found.bias.to(call.bias.dtype).contiguous())
    return grads


forward_op = dispatch.define(
    "sliding_window", f"({SIGNATURE}) -> (Tensor, Tensor)", _forward, _forward_fake
)
backward_op = dispatch.define(
    "_sliding_window_backward",
    f"({BACKWARD_SIGNATURE}) -> Tensor[]",
    _backward,
    _backward_fake,
)


def _save(ctx: Any, args: Sequence[Any], results: tuple[Tensor, Tensor]) -> None:
    constants, positions, tensors = list(args), [], [*results]
    for at, x in enumerate(args):
        if x is not None and isinstance(x, Tensor):
            constants[at] = None
            positions.append(at)
            tensors.append(x)
    ctx.constants, ctx.positions = constants, positions
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def _differentiate(
    backward_op: Any, ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None
) -> tuple[Any, ...]:
    out, lse, *tensors = ctx.saved_tensors
    args, positions = ctx.constants[:], ctx.positions
    for at, x in zip(positions, tensors, strict=True):
        args[at] = x
    wants_bias = BIAS in positions and ctx.needs_input_grad[BIAS]
    if grad_out is None:
        grad_out = torch.zeros_like(out)
    given = [out, lse, grad_out] if grad_lse is None else [out, lse, grad_out, grad_lse]
    found = dispatch.run_in_backward(
        backward_op, (out, lse, grad_out, grad_lse, wants_bias, *args), given + tensors
    )
    grads = [None] * len(args)
    for at, grad in zip(differentiated_among(positions, wants_bias), found, strict=True):
        grads[at] = grad
    return tuple(grads)


def _refuse_second_derivative(*_: object) -> NoReturn:
    raise NotImplementedError(
        "lfattn::sliding_window has no second derivative. Detach its gradients, or use "
        'attention written in plain PyTorch, such as attn_implementation="eager", for this term.'
    )


def register_rules(forward_op: Any, backward_op: Any) -> None:
    """Autograd, autocast and vmap, for a pair of ops with these signatures."""
    differentiate = functools.partial(_differentiate, backward_op)
    dispatch.register_transforms(forward_op, _save, differentiate, batching.forward)
    dispatch.register_transforms(
        backward_op, lambda *_: None, _refuse_second_derivative, batching.backward
    )
    dispatch.register_autocast(forward_op, PROJECTIONS)
    dispatch.register_autocast(backward_op, ())


register_rules(forward_op, backward_op)
