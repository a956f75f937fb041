"""A sharded sequence's exchanges, all by `all_to_all`. Groups go by name, as in a graph."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed._functional_collectives as functional
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

# An op's schema can hold a group's name but not the group, and no public function looks one up.
from torch.distributed.distributed_c10d import _resolve_process_group


class Group(NamedTuple):
    name: str

    @property
    def size(self) -> int:
        return int(self._resolved().size())

    @property
    def rank(self) -> int:
        return int(self._resolved().rank())

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send rank r the next `sent[r]` of `rows`, and get `received[r]` rows from it."""
        arriving = functional.all_to_all_single(rows, received, sent, self._resolved())
        arrived: Tensor = functional.wait_tensor(arriving)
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

    def _resolved(self) -> Any:
        name: Any = self.name
        return _resolve_process_group(name)


def group_names(mesh: DeviceMesh) -> list[str]:
    return [mesh.get_group(dim).group_name for dim in range(mesh.ndim)]


def _bytes(rows: Tensor) -> Tensor:
    width = math.prod(rows.shape[1:]) * rows.element_size()
    return rows.as_strided((rows.numel(),), (1,)).view(torch.uint8).view(len(rows), width)
