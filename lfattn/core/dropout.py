"""Attention dropout as a pure function of (seed, batch, head, query, key).

Every backend computes these same bits. Rows and columns are hashed apart, so a score costs only
`finish`: two multiplications and a shift.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Multipliers of the 32-bit mixer "lowbias32" (Chris Wellons, public domain).
MULTIPLIERS = (0x7FEB352D, 0x846CA68B)


class Dropout(NamedTuple):
    p: float
    seed: Tensor  # int64 scalar on the query's device
    first_example: int = 0  # where this shard lies in the whole batch, heads and sequence
    first_head: int = 0
    first_token: int = 0

    @property
    def threshold(self) -> int:
        """A weight is kept if its bits, read as an int32, are at least this."""
        return min(round(self.p * 2**32), 2**32 - 1) - 2**31

    @property
    def gain(self) -> float:
        """The factor on the weights that are kept."""
        return 1 / (1 - self.p) if self.p < 1 else 0.0

    def keep(self, batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        """Which weights are kept, for integer index tensors that broadcast together."""
        batch, head = batch + self.first_example, head + self.first_head
        row, column = row + self.first_token, column + self.first_token
        row_key = _mix(_mix(_mix(self.seed.int().view(1)) ^ batch.int()) ^ head.int())
        column_key = _mix(row_key ^ (self.seed >> 32).int())
        bits = _mix(row_key + row.int()) ^ _mix(column_key + column.int())
        return _finish(bits) >= self.threshold


def _shift(x: Tensor, by: int) -> Tensor:
    # torch has little uint32 arithmetic, so int32 stands in and the sign's copies are masked off.
    return (x >> by) & ((1 << (32 - by)) - 1)


def _finish(x: Tensor) -> Tensor:
    x = x * MULTIPLIERS[0]
    return (x ^ _shift(x, 15)) * (MULTIPLIERS[1] - 2**32)


def _mix(x: Tensor) -> Tensor:
    x = _finish(x ^ _shift(x, 16))
    return x ^ _shift(x, 16)


def draw_seed(device: torch.device) -> Tensor:
    """In two halves, since MPS may cut the bounds of a draw to 32 bits."""
    low, high = torch.randint(2**31 - 1, (2,), dtype=torch.int64, device=device).unbind()
    return low.add(high, alpha=2**32)
