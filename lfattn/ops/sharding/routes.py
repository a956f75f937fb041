"""Which of its tokens each rank sends to which other: the band's halo, and the global tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from lfattn.core.nested import tensors_in, with_tensors
from lfattn.core.pattern import Pattern
from lfattn.ops.sharding.bundles import Bundle
from lfattn.ops.sharding.collectives import Group


class Route(NamedTuple):
    """Carries bundles of (B, H, tokens, ...) tensors. What arrives is in the senders' order."""

    group: Group
    tokens: Tensor  # (1 or B, count): those that leave this slice, distinct within an example
    parts: list[range]  # for each rank, which of `tokens` go to it
    received: list[int]  # how many come from each rank

    def send(self, mine: Bundle) -> Bundle:
        """The other ranks' tokens that this one needs."""
        leaving = torch.cat([self.tokens[:, x.start : x.stop] for x in self.parts], 1)
        rows = [_take(x, leaving) for x in tensors_in(mine)]
        arrived = self.group.exchange(rows, self._sent(), self.received)
        return with_tensors(mine, [x.movedim(0, 2) for x in arrived])

    def send_back(self, theirs: Bundle) -> Bundle:
        """Return values for the tokens that came, and get each rank's for the ones that left."""
        rows = [x.movedim(2, 0) for x in tensors_in(theirs)]
        arrived = self.group.exchange(rows, self.received, self._sent())
        return with_tensors(theirs, [x.movedim(0, 2) for x in arrived])

    def add_back(self, theirs: Bundle, mine: Bundle) -> None:
        """Add to `mine` what the ranks send back. They add up in order, so the sum repeats."""
        for returned, x in zip(tensors_in(self.send_back(theirs)), tensors_in(mine), strict=True):
            total = self.take(x).to(returned.dtype)
            for part, addend in zip(self.parts, returned.split(self._sent(), 2), strict=True):
                total[:, :, part.start : part.stop] += addend
            self.put(x, total)

    def take(self, x: Tensor) -> Tensor:
        return _take(x, self.tokens).movedim(0, 2)

    def put(self, x: Tensor, values: Tensor) -> None:
        x[torch.arange(len(x), device=x.device), :, self.tokens.T] = values.movedim(2, 0).to(
            x.dtype
        )

    def _sent(self) -> list[int]:
        return [len(x) for x in self.parts]


def _take(x: Tensor, tokens: Tensor) -> Tensor:
    """(count, B, H, ...)"""
    return x[torch.arange(len(x), device=x.device), :, tokens.T]


def slices(length: int, count: int) -> list[range]:
    """Each rank's positions, cut as `Shard` cuts: the last may be short, or empty."""
    size = -(-length // count)
    return [range(length)[rank * size : (rank + 1) * size] for rank in range(count)]


def overlap(a: range, b: range) -> range:
    """The positions of `a`, which may have a step, that lie between the ends of `b`."""
    start = max(a.start, b.start)
    return range(start + (a.start - start) % a.step, min(a.stop, b.stop), a.step)


def reach(pattern: Pattern, rows: range, dilation: int) -> range:
    """From the first key in the band of any of `rows` to the last, within the sequence or not."""
    if not rows:
        return range(0)
    first = rows[0] - rows[0] % pattern.block - pattern.left * dilation
    end_of_block = rows[-1] - rows[-1] % pattern.block + pattern.block
    stop = rows[-1] + 1 if pattern.causal else end_of_block + pattern.right * dilation
    return range(first, stop)


def halo_route(group: Group, pattern: Pattern, length: int, device: torch.device) -> Route | None:
    """For the keys within the band's reach of another slice. None if no rank has any."""
    owned, me = slices(length, group.size), group.rank
    reached = [reach(pattern, rows, max(pattern.dilation)) for rows in owned]
    if all(len(overlap(x, range(length))) == len(y) for x, y in zip(reached, owned, strict=True)):
        return None
    mine = owned[me]
    wanted = [0 if rank == me else len(overlap(mine, x)) for rank, x in enumerate(reached)]
    # Earlier ranks want the slice's first tokens, and later ones its last.
    leading, trailing = max(wanted[: me + 1]), max(wanted[me:])
    position = torch.arange(len(mine), device=device)
    tokens = torch.cat([position[:leading], position[max(len(mine) - trailing, leading) :]])
    parts = [
        range(count) if rank < me else range(len(tokens) - count, len(tokens))
        for rank, count in enumerate(wanted)
    ]
    received = [0 if rank == me else len(overlap(x, reached[me])) for rank, x in enumerate(owned)]
    return Route(group, tokens[None], parts, received)


def global_route(group: Group, is_global: Tensor) -> Route | None:
    """For the global tokens, which go to all other ranks. None if no rank has any.

    Examples with fewer than the most are filled up with other tokens.
    """
    counts = group.gather(is_global.sum(1).amax()).tolist()
    if group.size == 1 or not any(counts):
        return None
    me = group.rank
    tokens = is_global.argsort(dim=1, descending=True, stable=True)[:, : counts[me]].clone()
    parts = [range(0 if rank == me else counts[me]) for rank in range(group.size)]
    return Route(group, tokens, parts, [0 if rank == me else x for rank, x in enumerate(counts)])
