"""The steps that communicate, as ops. A compiler can't trace them, since the data sets their sizes.

They take one rank's plain tensors. torch's ordered effects would keep them in a graph and in order,
but a compiled backward crashes when it recomputes one. So the agreement returns a receipt that the
forward takes, and the ranks compare each call's `serial`.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from lfattn.core import dispatch
from lfattn.core.schema import BACKWARD_SIGNATURE, SIGNATURE, Arguments, BackwardArguments
from lfattn.ops import op
from lfattn.ops.sharding.agreement import agreement_among
from lfattn.ops.sharding.sequence import Ranks, Slice

_RANKS = "str[] groups, int dim, SymInt length, int serial"
_ORDER = "the order of calls"


def serial_of(operator: Any) -> int:
    """How many calls of `operator` the graph that is being traced has so far."""
    if (mode := get_proxy_mode()) is None:
        return 0
    return len(mode.tracer.graph.find_nodes(op="call_function", target=operator))


def _define(name: str, signature: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    defined = dispatch.define(name, signature, real, fake, torch.Tag.cudagraph_unsafe)
    dispatch.register_autocast(defined, ())
    return defined


def _agree(
    query: Tensor,
    groups: list[str],
    template: str,
    sizes: Sequence[int],
    names: Sequence[str],
    tensors: Sequence[Tensor],
) -> Tensor:
    """`template` is a JSON object with a `%d` for each of `sizes`, which may be symbolic.

    `query` gives the device, and keeps a compiler from taking the call for a constant.
    """
    with agreement_among(groups, query.device) as facts:
        facts[_ORDER] = "the start of a call"
        facts.update(json.loads(template % tuple(sizes)))
        facts.update({f"{name}'s values": x for name, x in zip(names, tensors, strict=True)})
    return _receipt(query)


def _receipt(query: Tensor, *_: Any) -> Tensor:
    return query.new_zeros(1, dtype=torch.bool)


def _in_turn(step: str, ranks: Ranks, arguments: Arguments) -> Slice:
    """Each rank compiles its own graph, and could swap two calls that are independent."""
    with agreement_among(ranks.groups, arguments.query.device) as facts:
        facts[_ORDER] = step
    return Slice(ranks, arguments)


def _forward(
    groups: list[str], dim: int, length: int, serial: int, receipt: Tensor, *args: Any
) -> tuple[Tensor, Tensor]:
    out, lse = _in_turn(f"forward {serial}", Ranks(groups, dim, length), Arguments(*args)).forward()
    return out, lse


def _backward(groups: list[str], dim: int, length: int, serial: int, *args: Any) -> list[Tensor]:
    given = BackwardArguments.parse(args)
    mine = _in_turn(f"backward {serial}", Ranks(groups, dim, length), given.forward)
    return list(mine.backward(given.upstream()).values())


agree_op = _define(
    "_agree",
    "(Tensor query, str[] groups, str template, SymInt[] sizes, str[] names, Tensor[] tensors) "
    "-> Tensor",
    _agree,
    _receipt,
)
forward_op = _define(
    "_sliding_window_slice",
    f"({_RANKS}, Tensor receipt, {SIGNATURE}) -> (Tensor, Tensor)",
    _forward,
    lambda groups, dim, length, serial, receipt, *args: op.forward_op(*args),
)
backward_op = _define(
    "_sliding_window_slice_backward",
    f"({_RANKS}, {BACKWARD_SIGNATURE}) -> Tensor[]",
    _backward,
    lambda groups, dim, length, serial, *args: op.backward_op(*args),
)
