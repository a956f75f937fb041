"""What the op and its backward do with DTensors.

`register_sharding` can't serve: each rank needs its own slice of the dilations, its own place in
dropout's hash, and tokens of the other ranks.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.distributed.tensor import DTensor

from lfattn.core import dispatch
from lfattn.core.schema import BIAS, Arguments, differentiated
from lfattn.ops import op
from lfattn.ops.sharding import ops
from lfattn.ops.sharding.agreement import announce
from lfattn.ops.sharding.checks import check_distributed, check_ranks_agree
from lfattn.ops.sharding.collectives import group_names
from lfattn.ops.sharding.placement import Plan, sequence_dim

_SETTLED = "lfattn_settled"  # set on an error that the other ranks need not, or can't, be told of


def report_refusal(error: Exception, query: object) -> None:
    """Tell the other ranks of a sharded sequence that this one has refused its call.

    It does nothing for an error that has left a rule, or while a compiler traces.
    """
    if not isinstance(query, DTensor) or hasattr(error, _SETTLED) or is_fake(query):
        return
    if sequence_dim(query) is not None:
        announce(error, group_names(query.device_mesh), query.device_mesh.device_type)


def _forward(*args: Any) -> tuple[DTensor, ...]:
    arguments = Arguments(*args)
    try:
        check_distributed(arguments)
    except Exception as error:
        report_refusal(error, next(x for x in arguments if isinstance(x, DTensor)))
        raise
    plan = Plan(arguments)
    if plan.sequence_dim is None:
        results = op.forward_op(*plan.arguments())
    else:
        receipt = check_ranks_agree(arguments)
        results = _on_slice(ops.forward_op, plan, receipt, *plan.arguments())
    return tuple(plan.joined(x, arguments.query) for x in results)


def _backward(
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    wants_bias: bool,
    *args: Any,
) -> list[DTensor]:
    arguments = Arguments(*args)
    check_distributed(arguments)
    plan = Plan(arguments)
    given = [x if x is None else plan.local(x, plan.rows) for x in (out, lse, grad_out, grad_lse)]
    mine = (*given, wants_bias, *plan.arguments())
    if plan.sequence_dim is None:
        found = op.backward_op(*mine)
    else:
        found = _on_slice(ops.backward_op, plan, *mine)
    return [
        plan.joined_bias_gradient(x) if at == BIAS else plan.joined(x, args[at])
        for at, x in zip(differentiated(arguments, wants_bias), found, strict=True)
    ]


def _on_slice(operator: Any, plan: Plan, *args: Any) -> Any:
    groups, length = group_names(plan.mesh), plan.whole.query.shape[2]
    return operator(groups, plan.sequence_dim, length, ops.serial_of(operator), *args)


def _register(public: Any, rule: Callable[..., Any]) -> None:
    def run(subclass: Any, overload: Any, types: Any, args: Any, kwargs: Any) -> Any:
        try:
            return rule(*args)
        except Exception as error:
            setattr(error, _SETTLED, True)
            raise

    torch.library.register_torch_dispatch(public, DTensor, run, lib=dispatch.LIBRARY)


_register(op.forward_op, _forward)
_register(op.backward_op, _backward)
