"""Where the documents of a batch lie: one in each row, or several if they are packed."""

import torch
from torch import Tensor

from lfattn.core.checks import MAX_LENGTH

NOWHERE = MAX_LENGTH  # after every token


class Documents:
    """Answers for each token about its own document, in tensors that broadcast to (B, N)."""

    def __init__(self, like: Tensor, real: Tensor | None, segments: Tensor | None) -> None:
        self.real = like.new_ones(like.shape[:2], dtype=torch.bool) if real is None else real
        self.segments = segments  # from 0 to N
        self.index = torch.arange(like.shape[1], device=like.device)
        self.start, self.end = self.first(self.real), self.last(self.real)

    @property
    def ends(self) -> Tensor:
        """Flags the first and the last real token."""
        return (self.index == self.start) | (self.index == self.end)

    def first(self, flags: Tensor) -> Tensor:
        """The index of the first flagged token, or `NOWHERE`."""
        return -self._largest(torch.where(flags, -self.index, -NOWHERE))

    def last(self, flags: Tensor) -> Tensor:
        """The index of the last flagged token, or -1."""
        return self._largest(torch.where(flags, self.index, -1))

    def at(self, x: Tensor, index: Tensor) -> Tensor:
        """The entries of `x` there. They mean nothing for a document that is all padding."""
        return x.gather(1, torch.where((index >= 0) & (index < NOWHERE), index, 0))

    def _largest(self, x: Tensor) -> Tensor:
        if self.segments is None:
            return x.amax(1, keepdim=True)
        # In 32 bits, since Apple's GPUs can't do this in 64.
        by_document = x.new_full((x.shape[0], x.shape[1] + 1), -NOWHERE, dtype=torch.int32)
        by_document = by_document.scatter_reduce(1, self.segments, x.int(), "amax")
        return by_document.gather(1, self.segments).long()


def numbered(ids: Tensor) -> Tensor:
    """Each run of equal ids as one small number."""
    return (ids != ids.roll(1, 1)).cumsum(1)
