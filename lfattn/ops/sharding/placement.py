"""What each dimension of the mesh splits, and each rank's own arguments."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from lfattn.core.call import Masks
from lfattn.core.layout import head_strides, laid_out_as
from lfattn.core.schema import Arguments

_BATCH, _HEADS, _SEQUENCE, _WHOLE = Shard(0), Shard(1), Shard(2), Replicate()


def sequence_dim(query: DTensor) -> int | None:
    """The dimension of the mesh that splits the sequence. Of several, the first."""
    return next((dim for dim, x in enumerate(query.placements) if _is(x, _SEQUENCE)), None)


def _is(placement: Placement, shard: Shard) -> bool:
    return type(placement) is Shard and placement == shard  # a strided shard holds other tokens


class Placements:
    """What each dimension of the mesh splits. It follows the query, so both passes agree."""

    def __init__(self, arguments: Arguments) -> None:
        query: Any = arguments.query
        self.mesh, self.whole, self.sequence_dim = query.device_mesh, arguments, sequence_dim(query)
        self.rows: list[Placement] = []  # for all that starts with (batch, heads, length)
        (examples, heads), key_heads = query.shape[:2], arguments.key.shape[1]
        self.first_example = self.first_head = 0
        for dim, placement in enumerate(query.placements):
            count, rank = self.mesh.size(dim), self.mesh.get_local_rank(dim)
            if dim == self.sequence_dim:
                self.rows.append(_SEQUENCE)
            elif placement == _BATCH:
                self.rows.append(_BATCH)
                examples, first = Shard.local_shard_size_and_offset(examples, count, rank)
                self.first_example += first
            # A key head must stay with the query heads that share it.
            elif not placement.is_replicate() and key_heads % count == 0:
                self.rows.append(_HEADS)
                heads, key_heads = heads // count, key_heads // count
                self.first_head += rank * heads
            else:
                self.rows.append(_WHOLE)
        self.heads = slice(self.first_head, self.first_head + heads)

    def local(self, x: Any, placements: list[Placement]) -> Tensor:
        """A plain tensor stands for the same whole tensor on every rank."""
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, self.mesh, run_check=False)
        mine: Tensor = x.detach().redistribute(placements=placements).to_local()
        return mine.resolve_neg()  # in a rule, torch ignores a lazy negation

    def arguments(self) -> Arguments:
        whole, everywhere = self.whole, self._placed()
        special = dict.fromkeys(Masks._fields, self._placed(batch=Shard(0), sequence=Shard(1)))
        special.update(bias=self._placed(heads=Shard(0)), bias_buckets=everywhere)
        mine: dict[str, Any] = {
            name: self.local(x, special.get(name, self.rows))
            for name, x in whole._asdict().items()
            if isinstance(x, Tensor) and name != "seed"
        }
        if whole.seed is not None:
            mine["seed"] = self._agreed(self.local(whole.seed, everywhere))
        return whole._replace(
            **mine,
            dilation=whole.dilation[self.heads] if len(whole.dilation) > 1 else whole.dilation,
            first_example=whole.first_example + self.first_example,
            first_head=whole.first_head + self.first_head,
        )

    def joined(self, x: Tensor, like: Tensor) -> DTensor:
        """This rank's `x`, as part of a whole with the rows and the layout of `like`."""
        shape = torch.Size((*like.shape[:3], *x.shape[3:]))
        if x.dim() == 3:
            stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(3))
        else:
            x, stride = laid_out_as(x, like), head_strides(like, shape)
        return DTensor.from_local(x, self.mesh, self.rows, shape=shape, stride=stride)

    def joined_bias_gradient(self, x: Tensor) -> DTensor:
        placements = self._placed(batch=Partial(), heads=Shard(0), sequence=Partial())
        return DTensor.from_local(x, self.mesh, placements)

    def _placed(
        self, batch: Placement = _WHOLE, heads: Placement = _WHOLE, sequence: Placement = _WHOLE
    ) -> list[Placement]:
        """Another tensor's placements, given its own along the dimensions that split each."""
        instead = {_BATCH: batch, _HEADS: heads, _SEQUENCE: sequence, _WHOLE: _WHOLE}
        return [instead[x] for x in self.rows]

    def _agreed(self, seed: Tensor) -> Tensor:
        """Ranks with the same examples and heads take the first one's seed."""
        gathered = [_WHOLE if x in (_BATCH, _HEADS) else Shard(0) for x in self.rows]
        return DTensor.from_local(seed[None], self.mesh, gathered).full_tensor()[0]
