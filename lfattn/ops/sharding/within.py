"""The scores whose query and key both lie in this rank's slice: the op itself, on any backend."""

import math
from typing import Any

import torch
from torch import Tensor

from lfattn.backends import selection
from lfattn.core.call import Masks, Result, Upstream
from lfattn.core.layout import laid_out_as
from lfattn.core.nested import each
from lfattn.core.schema import Arguments, differentiated
from lfattn.ops.op import backward_op, forward_op


def forward(arguments: Arguments, start: int) -> Result:
    """`start` is the position of the slice's first token."""
    lead = _lead(arguments, start)
    out, lse = forward_op(*_padded(arguments, start, lead))
    if lead:
        out, lse = laid_out_as(out[:, :, lead:], arguments.query), lse[:, :, lead:].clone()
    return Result(out, lse.contiguous())


def backward(arguments: Arguments, start: int, upstream: Upstream) -> dict[str, Tensor]:
    """These scores' part of each gradient, by name. `upstream` has the result over all keys."""
    lead = _lead(arguments, start)
    padded = _padded(arguments, start, lead)
    if lead:
        upstream = each(lambda x: _pad(x, lead, 2), upstream)
        upstream.result.lse[:, :, :lead] = -math.inf
    if selection.requested() == "dense":
        upstream = _through_merge(Result(*forward_op(*padded)), upstream)
    (out, lse), grad_out, grad_lse, wants_bias = upstream
    found = backward_op(out, lse, grad_out, grad_lse, wants_bias, *padded)
    names = differentiated(arguments, wants_bias)
    return {
        name: x if name == "bias" else laid_out_as(x[:, :, lead:], getattr(arguments, name))
        for name, x in zip(names, found, strict=True)
    }


def _lead(arguments: Arguments, start: int) -> int:
    """The op's blocks begin at its first token, so a slice that begins inside one is padded."""
    return start % arguments.block if arguments.query.numel() else 0


def _padded(arguments: Arguments, start: int, lead: int) -> Arguments:
    arguments = arguments._replace(first_token=arguments.first_token + start - lead)
    if not lead:
        return arguments
    if arguments.attention_mask is None:
        real = torch.ones_like(arguments.query[:, 0, :, 0], dtype=torch.bool)
        arguments = arguments._replace(attention_mask=real)
    padded: dict[str, Any] = {
        name: _pad(x, lead, 1 if name in Masks._fields else 2)
        for name, x in arguments._asdict().items()
        if isinstance(x, Tensor) and (x.dim() == 4 or name in Masks._fields)
    }
    return arguments._replace(**padded)


def _pad(x: Tensor, lead: int, dim: int) -> Tensor:
    return torch.cat([x.new_zeros(*x.shape[:dim], lead, *x.shape[dim + 1 :]), x], dim)


def _through_merge(own: Result, upstream: Upstream) -> Upstream:
    """The chain rule, for `dense`. It alone doesn't take its weights from the `lse` it is given."""
    (out, lse), grad_out, grad_lse, wants_bias = upstream
    share = (own.lse - lse).exp().where(own.lse != -math.inf, 0)
    moved = (grad_out.to(lse.dtype) * (own.out.to(lse.dtype) - out)).sum(3)
    grad_own_lse = share * (moved if grad_lse is None else moved + grad_lse)
    return Upstream(own, (grad_out * share[..., None]).to(out.dtype), grad_own_lse, wants_bias)
