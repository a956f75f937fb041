"""A sharded sequence's exchanges, all by `all_to_all`. Groups go by name, as in a graph."""

import math
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

# An op's schema can hold a group's name but not the group, and no public function looks one up.
_groups: weakref.WeakValueDictionary[str, dist.ProcessGroup] = weakref.WeakValueDictionary()


class Group(NamedTuple):
    name: str

    @property
    def size(self) -> int:
        return _groups[self.name].size()

    @property
    def rank(self) -> int:
        return _groups[self.name].rank()

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send rank r the next `sent[r]` of `rows`, and get `received[r]` rows from it."""
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, _groups[self.name])
        return arrived

    def gather(self, x: Tensor) -> Tensor:
        """Each rank's small `x`, stacked. torch 2.11 and 2.13 have no all-gather in common."""
        each = [1] * self.size
        return self.all_to_all(torch.stack([x] * self.size), each, each)

    def exchange(
        self, tensors: Sequence[Tensor], sent: list[int], received: list[int]
    ) -> list[Tensor]:
        """`all_to_all` for several tensors with equally many rows, as one message."""
        message = torch.cat([_bytes(x.contiguous()) for x in tensors], 1)
        message = self.all_to_all(message, sent, received)
        found = [x.new_empty(len(message), *x.shape[1:]) for x in tensors]
        targets = [_bytes(x) for x in found]
        parts = message.split([x.shape[1] for x in targets], 1)
        for target, part in zip(targets, parts, strict=True):
            target.copy_(part)
        return found


def group_names(mesh: DeviceMesh) -> list[str]:
    groups = [mesh.get_group(dim) for dim in range(mesh.ndim)]
    _groups.update({group.group_name: group for group in groups})
    return [group.group_name for group in groups]


def _bytes(rows: Tensor) -> Tensor:
    width = math.prod(rows.shape[1:]) * rows.element_size()
    return rows.as_strided((rows.numel(),), (1,)).view(torch.uint8).view(len(rows), width)
