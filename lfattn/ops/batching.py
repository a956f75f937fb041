"""The op under `torch.vmap`. Its samples become more examples, or more heads, of one call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lfattn.core.call import Masks
from lfattn.core.checks import check_call
from lfattn.core.schema import Arguments, BackwardArguments, differentiated

EXAMPLES, HEADS = 0, 1  # axes of (B, H, N, D)
_Tensors = Mapping[str, Tensor]


class VmapInfo(Protocol):
    batch_size: int
    randomness: str


class Samples(NamedTuple):
    """A call's tensors by name, and for each that vmap has batched, the axis of its samples."""

    number: int
    tensors: _Tensors
    axes: Mapping[str, int]

    @staticmethod
    def of(info: VmapInfo, names: Sequence[str], args: Sequence[Any], axes: Any) -> "Samples":
        given = list(zip(names, args, axes, strict=False))
        return Samples(
            info.batch_size,
            {name: x for name, x, _ in given if isinstance(x, Tensor)},
            {name: axis for name, _, axis in given if isinstance(axis, int)},
        )

    def one(self, index: int) -> _Tensors:
        return {name: self.tensors[name].select(axis, index) for name, axis in self.axes.items()}

    def folded(self, name: str, into: int) -> Tensor:
        """All samples of a tensor, one after another along the axis `into`."""
        x = self.tensors[name]
        if name in self.axes:
            x = x.movedim(self.axes[name], into)
        else:
            x = x.unsqueeze(into).expand(*x.shape[:into], self.number, *x.shape[into:])
        return x.flatten(into, into + 1)

    def unfolded(self, x: Tensor, like: str, axis: int) -> Tensor:
        """Takes the samples out of `axis`, which was as long as that of `like`, to the front."""
        sizes = [n for at, n in enumerate(self.tensors[like].shape) if at != self.axes.get(like)]
        return torch.unflatten(x, axis, (self.number, sizes[axis])).movedim(axis, 0)


def forward(op: Any, info: VmapInfo, axes: Any, *args: Any) -> tuple[tuple[Tensor, ...], int]:
    arguments = Arguments(*args)
    samples = Samples.of(info, Arguments._fields, args, axes)

    def run(changes: Mapping[str, Any]) -> Any:
        return op(*arguments._replace(**changes))

    return tuple(_batched(run, info, samples, arguments, results=["query", "query"])), 0


def backward(op: Any, info: VmapInfo, axes: Any, *args: Any) -> tuple[tuple[Tensor, ...], int]:
    given = BackwardArguments.parse(args)
    samples = Samples.of(info, BackwardArguments.names(), args, axes)

    def run(changes: Mapping[str, Any]) -> Any:
        return op(*given.replaced(changes).flat())

    results = differentiated(given.forward, given.wants_bias)
    return tuple(_batched(run, info, samples, given.forward, results)), 0


def _batched(
    run: Callable[[Mapping[str, Any]], Sequence[Tensor]],
    info: VmapInfo,
    samples: Samples,
    arguments: Arguments,
    results: Sequence[str],
) -> list[Tensor]:
    """`results` names, for each result, the argument whose examples and heads it has."""
    if samples.number > 0:  # so that a message gives the shapes that the caller sees
        first = arguments._asdict() | dict(samples.one(0))
        check_call(Arguments._make(first[name] for name in Arguments._fields).call())
    into = _axis_to_fold_into(info, samples, arguments, results)
    if into is None:
        each = [run(samples.one(index)) for index in range(samples.number)]
        return [torch.stack(parts) for parts in zip(*each, strict=True)]

    # A bias is (H, 2R + 1), and the masks have no heads.
    axis_of = dict.fromkeys(samples.tensors, into) | {"bias": 0}
    shared = ("bias_buckets", "seed", *(Masks._fields if into == HEADS else ["bias"]))
    changes: dict[str, Any] = {
        name: samples.folded(name, axis_of[name]) for name in samples.tensors if name not in shared
    }
    if "seed" in samples.axes:
        changes["seed"] = samples.one(0)["seed"]
    if into == HEADS and len(arguments.dilation) > 1:
        changes["dilation"] = list(arguments.dilation) * samples.number
    found = zip(run(changes), results, strict=True)
    return [samples.unfolded(x, like, axis_of[like]) for x, like in found]


def _axis_to_fold_into(
    info: VmapInfo, samples: Samples, arguments: Arguments, results: Sequence[str]
) -> int | None:
    """None if each sample needs a call of its own."""
    if "bias_buckets" in samples.axes:
        return None
    if arguments.dropout_p > 0:
        # Dropout hashes the example's number, so folded samples all drop different weights. The
        # backward must drop what the forward did, so both decide by what both know.
        differs = info.randomness == "different" and "seed" in samples.axes
        return EXAMPLES if differs and arguments.bias is None else None
    # Examples share one bias and sum its gradient. Heads don't, but they share the masks.
    if "bias" not in samples.axes and "bias" not in results:
        return EXAMPLES
    return None if any(name in samples.axes for name in Masks._fields) else HEADS
