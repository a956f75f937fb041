"""The banded product, as the value that the `diagonal_mm` op and its backends share."""

import itertools
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Mode = Literal["scores", "context", "transposed"]
MODES: tuple[Mode, ...] = ("scores", "context", "transposed")


class Band(NamedTuple):
    """Column `c` of row `i` stands for key `i + (first + c) * dilation`."""

    first: int
    columns: int
    dilation: int = 1


class Product(NamedTuple):
    """`out = scale * product(a, b)`, summed in float32 at least. `out` may be of a wider dtype."""

    mode: Mode
    band: Band
    a: Tensor
    b: Tensor
    out: Tensor  # its last stride is 1
    scale: float = 1.0

    @property
    def accumulate_dtype(self) -> torch.dtype:
        return torch.promote_types(self.out.dtype, torch.float32)


Multiply = Callable[[Product], None]


def runs_of(dilations: tuple[int, ...]) -> Iterator[tuple[slice, int]]:
    """Each run of heads that have the same dilation, and that dilation."""
    start = 0
    for dilation, run in itertools.groupby(dilations):
        stop = start + len(list(run))
        yield slice(start, stop), dilation
        start = stop


def tile_count(length: int, dilation: int, tile: int) -> int:
    """Tiles of `tile` tokens that cover each residue, as many for each as for the longest."""
    return dilation * -(-length // (dilation * tile))
