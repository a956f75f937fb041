"""All of `sliding_window` from any banded product, in memory linear in the length.

The band is cut into slabs of heads and diagonals, which `piecewise` treats like any other piece.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lfattn.backends.common import piecewise
from lfattn.backends.common.partition import Cutter, Heads, Piece, head_runs
from lfattn.core.band import Band, Mode, Multiply, Product
from lfattn.core.call import Call, Gradients, Result, Upstream

COLUMNS = 1040  # the most diagonals in a slab: windows up to 1024 take one
FEWEST = 64  # and the fewest, below which tiles would be mostly empty
SCORES = 2**25  # the most scores in a slab, unless the fewest diagonals of one key head have more


class Composition(NamedTuple):
    multiply: Multiply
    keeps_half: bool  # whether the product is faster on half-precision operands

    def forward(self, call: Call) -> Result:
        return piecewise.forward(call, self._all_pieces(call))

    def backward(self, call: Call, upstream: Upstream) -> Gradients:
        return piecewise.backward(call, upstream, self._all_pieces(call))

    def _all_pieces(self, call: Call) -> Iterator[Piece]:
        cutter = Cutter(call)
        return itertools.chain(self._band_pieces(cutter), cutter.global_pieces())

    def _band_pieces(self, cutter: Cutter) -> Iterator[Piece]:
        call, length = cutter.call, cutter.length
        pattern = call.pattern
        left, right, causal, block = pattern.left, pattern.right, pattern.causal, pattern.block
        dtype = call.qkv.query.dtype if self.keeps_half else call.accumulate_dtype
        everyone = cutter.span(range(length))
        i = _of_rows(everyone.positions)
        for run in head_runs(call.pattern, cutter.heads, cutter.key_heads):
            dilation = run.dilation
            reach = (length - 1) // dilation
            lowest = -min(left + block - 1, reach)
            highest = 0 if causal else min(right + block - 1, reach)
            rows = len(call.qkv.query) * length
            width = max(min(COLUMNS, SCORES // (rows * cutter.heads // cutter.key_heads)), FEWEST)
            for first in range(lowest, highest + 1, width):
                band = Band(first, min(width, highest + 1 - first), dilation)
                j = i + dilation * torch.arange(first, first + band.columns, device=i.device)
                inside = cutter.in_band(i, j, dilation) & (j >= 0) & (j < length)
                of_keys = functools.partial(_at, j.clamp(0, length - 1))
                allowed = cutter.allowed(inside, cutter.ordinary, _of_rows, of_keys)
                products = _BandProducts(self.multiply, band, dtype, call.accumulate_dtype)
                most = SCORES // (rows * band.columns)
                for heads in _slabs(run, most):
                    yield Piece(heads, everyone, everyone, i, j, allowed, products)


def _of_rows(table: Tensor) -> Tensor:
    return table[:, None, None, :, None]


def _at(position: Tensor, table: Tensor) -> Tensor:
    return table[:, position[0]]


class _BandProducts(NamedTuple):
    multiply: Multiply
    band: Band
    dtype: torch.dtype
    accumulate_dtype: torch.dtype

    def __call__(self, mode: Mode, a: Tensor, b: Tensor, scale: float = 1.0) -> Tensor:
        width = self.band.columns if mode == "scores" else b.shape[3]
        out = b.new_empty(*b.shape[:3], width, dtype=self.accumulate_dtype)
        self.multiply(Product(mode, self.band, a.to(self.dtype), b.to(self.dtype), out, scale))
        return out


def _slabs(run: Heads, most: int) -> Iterator[Heads]:
    """Whole groups of query heads, about `most` at a time."""
    group = (run.query.stop - run.query.start) // (run.key.stop - run.key.start)
    cuts = [*range(run.key.start, run.key.stop, max(most // group, 1)), run.key.stop]
    for a, b in itertools.pairwise(cuts):
        start = run.query.start + (a - run.key.start) * group
        yield Heads(slice(start, start + (b - a) * group), slice(a, b), run.dilation)
