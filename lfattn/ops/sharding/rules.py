"""What the op and its backward do with DTensors.

`register_sharding` can't serve: each rank needs its own slice of the dilations, its own place in
dropout's hash, and tokens of the other ranks.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from lfattn.core import dispatch
from lfattn.core.schema import Arguments, BackwardArguments, differentiated
from lfattn.ops import op
from lfattn.ops.sharding import ops
from lfattn.ops.sharding.agreement import announce, own_device
from lfattn.ops.sharding.checks import check_distributed, check_ranks_agree
from lfattn.ops.sharding.collectives import group_names
from lfattn.ops.sharding.placement import Placements, sequence_dim

_SETTLED = "lfattn_settled"  # set on an error that the other ranks need not, or can't, be told of


def report_refusal(error: Exception, query: object) -> None:
    """Tell the other ranks of a sharded sequence that this one has refused its call."""
    if isinstance(query, DTensor) and sequence_dim(query) is not None:
        detached: Any = query.detach()
        if detached.to_local().untyped_storage().device.type != "meta":  # as while it is traced
            report_failure(error, query.device_mesh, [query])


def report_failure(error: Exception, mesh: DeviceMesh, beside: Iterable[Tensor] = ()) -> None:
    """They hear of it at their next call of the op. They know of any error that has left a rule."""
    if not hasattr(error, _SETTLED):
        setattr(error, _SETTLED, True)
        announce(error, group_names(mesh), own_device(mesh, beside))


def _forward(*args: Any) -> tuple[DTensor, ...]:
    arguments = Arguments(*args)
    try:
        check_distributed(arguments)
    except Exception as error:
        report_refusal(error, next(x for x in arguments if isinstance(x, DTensor)))
        raise
    plan = Placements(arguments)
    if plan.sequence_dim is None:
        results = op.forward_op(*plan.arguments())
    else:
        receipt = check_ranks_agree(arguments)
        results = _on_slice(ops.forward_op, plan, receipt, *plan.arguments())
    return tuple(plan.joined(x, arguments.query) for x in results)


def _backward(*args: Any) -> list[DTensor]:
    whole = BackwardArguments.parse(args)
    arguments = whole.forward
    check_distributed(arguments)
    plan = Placements(arguments)
    upstream = {name: x for name, x in whole._asdict().items() if isinstance(x, Tensor)}
    local: dict[str, Any] = {name: plan.local(x, plan.rows) for name, x in upstream.items()}
    mine = whole._replace(**local, forward=plan.arguments()).flat()
    if plan.sequence_dim is None:
        found = op.backward_op(*mine)
    else:
        found = _on_slice(ops.backward_op, plan, *mine)
    return [
        plan.joined_bias_gradient(x) if name == "bias" else plan.joined(x, getattr(arguments, name))
        for name, x in zip(differentiated(arguments, whole.wants_bias), found, strict=True)
    ]


def _on_slice(operator: Any, plan: Placements, *args: Any) -> Any:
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
