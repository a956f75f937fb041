"""The bias's gradient, summed exactly, so that the order of the atomics can't show.

A float32 is an integer of 24 bits times a power of two. Each column of the table has one int64 for
every eight powers, and integer addition is associative.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lfattn.kernels.triton.scores import bias_column

BINS = tl.constexpr(33)  # the last counts infinities and NaNs


def summed(bins: Tensor, dtype: torch.dtype) -> Tensor:
    exponents = torch.arange(-150, 106, 8, dtype=torch.float64, device=bins.device)
    sums = (bins[..., :-1] * exponents.exp2()).sum(2)
    return sums.masked_fill_(bins[..., -1] != 0, torch.nan).to(dtype)


@triton.jit
def add_exactly(bins, value):
    """`bins` points at the first bin of each value's sum. Denormal values count as zero."""
    bits = value.to(tl.int32, bitcast=True)
    exponent = (bits >> 23) & 255
    integer = ((bits & 0x7FFFFF) | 0x800000).to(tl.int64) << (exponent & 7).to(tl.int64)
    integer = tl.where((bits < 0) & (exponent < 255), -integer, integer)
    address = bins + tl.where(exponent == 255, BINS - 1, exponent >> 3)
    tl.atomic_add(address, integer, exponent > 0, sem="relaxed")


@triton.jit
def _add(program, offset, value):
    column = program.head.to(tl.int64) * (2 * program.sizes.bias_reach + 1) + bias_column(
        program, offset
    )
    add_exactly(program.pointers.bias_bins + column * BINS, value)


@triton.jit
def add_tile(program, grads, i, j, dilation):
    """`grads` is (queries, keys). A `dilation` says that both are evenly spaced by it."""
    reach = program.sizes.bias_reach
    offset = j - i
    # Far pairs all fall into the table's two ends.
    behind, ahead = offset <= -reach, (offset >= reach) & (offset > -reach)
    _add(program, -reach, tl.sum(tl.where(behind, grads, 0.0)))
    _add(program, reach, tl.sum(tl.where(ahead, grads, 0.0)))
    near = tl.where(behind | ahead, 0.0, grads)
    if dilation is None:
        _add(program, offset, near)
    else:
        # Rolling row r left by r lines the diagonals up as columns: one atomic for each.
        rows: tl.constexpr = grads.shape[0]
        columns: tl.constexpr = grads.shape[1]
        row, column = tl.arange(0, rows)[:, None], tl.arange(0, columns)
        rolled = tl.gather(near, (row + column[None, :]) % columns, 1)
        corner = tl.min(j) - tl.min(i)
        for turn in tl.static_range((rows + 2 * columns - 2) // columns):
            sums = tl.sum(tl.where((row + column[None, :]) // columns == turn, rolled, 0.0), 0)
            _add(program, corner + (column - turn * columns) * dilation, sums)
