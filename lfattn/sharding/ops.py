"""The steps that communicate, as ops. A compiler can't trace them, since the data sets their sizes.

They take one rank's plain tensors.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType

from lfattn import dispatch, op
from lfattn.call import Result, Upstream
from lfattn.schema import BACKWARD_SIGNATURE, SIGNATURE, Arguments
from lfattn.sharding.agreement import agreement_among
from lfattn.sharding.sequence import Ranks, Slice

_RANKS = "str[] groups, int dim, SymInt length"


def _define(name: str, signature: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    defined = dispatch.define(name, signature, real, fake, torch.Tag.cudagraph_unsafe)
    dispatch.register_autocast(defined, ())
    # Each rank compiles its own graph, and none may drop or reorder what the others wait for.
    # torch has no public way to say so for an op that is defined on a `Library`.
    torch.library._register_effectful_op(defined, EffectType.ORDERED, lib=dispatch.LIBRARY)
    return defined


def _agree(
    groups: list[str],
    device: str,
    template: str,
    sizes: Sequence[int],
    names: Sequence[str],
    tensors: Sequence[Tensor],
) -> None:
    """`template` is a JSON object with a `%d` for each of `sizes`, which may be symbolic."""
    with agreement_among(groups, device) as facts:
        facts.update(json.loads(template % tuple(sizes)))
        facts.update({f"{name}'s values": x for name, x in zip(names, tensors, strict=True)})


def _forward(groups: list[str], dim: int, length: int, *args: Any) -> tuple[Tensor, Tensor]:
    out, lse = Slice(Ranks(groups, dim, length), Arguments(*args)).forward()
    return out, lse


def _backward(
    groups: list[str],
    dim: int,
    length: int,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    wants_bias: bool,
    *args: Any,
) -> list[Tensor]:
    upstream = Upstream(Result(out, lse), grad_out, grad_lse, wants_bias)
    return list(Slice(Ranks(groups, dim, length), Arguments(*args)).backward(upstream).values())


agree_op = _define(
    "_agree",
    "(str[] groups, str device, str template, SymInt[] sizes, str[] names, Tensor[] tensors) -> ()",
    _agree,
    lambda *_: None,
)
forward_op = _define(
    "_sliding_window_slice",
    f"({_RANKS}, {SIGNATURE}) -> (Tensor, Tensor)",
    _forward,
    lambda groups, dim, length, *args: op.forward_op(*args),
)
backward_op = _define(
    "_sliding_window_slice_backward",
    f"({_RANKS}, {BACKWARD_SIGNATURE}) -> Tensor[]",
    _backward,
    lambda groups, dim, length, *args: op.backward_op(*args),
)
