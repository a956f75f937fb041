"""Splits the global tokens' long rows, without the host knowing how many there are.

Each head has `max_splits` programs for them. Few tiles of global tokens are each split along the
sequence; many are dealt out whole. A program leaves its partial result in its slot, and the one
that finishes last adds the slots up in order. So results repeat, and no program ever waits.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lfattn.kernels.triton.memory import zero_tile
from lfattn.kernels.triton.tables import COUNTERS, GLOBALS, table


class Split(NamedTuple):
    tile: Any
    number: Any
    num_splits: Any
    first_slot: Any  # of split 0, among the slots of all heads
    counter: Any


@triton.jit
def count_splits(program, config: tl.constexpr):
    """The number of global tokens, of splits for each tile of them, and of splits in all."""
    count = tl.load(table(program, GLOBALS) + program.sizes.seqlen)
    tiles = tl.cdiv(count, config.tile_m)
    num_splits = tl.maximum(program.sizes.max_splits // tl.maximum(tiles, 1), 1)
    return count, num_splits, tiles * num_splits


@triton.jit
def split_of(program, batch_head, slot, index, num_splits):
    """`batch_head` numbers the (example, head) pairs of the launch."""
    first = slot - index % num_splits
    counter = table(program, COUNTERS) + program.head * program.sizes.max_splits + first
    first_slot = batch_head.to(tl.int64) * program.sizes.max_splits + first
    return Split(index // num_splits, index % num_splits, num_splits, first_slot, counter)


@triton.jit
def _slot(partials, slot, tile_m: tl.constexpr, dim: tl.constexpr):
    return (
        partials
        + slot * (tile_m * dim)
        + tl.arange(0, tile_m)[:, None] * dim
        + tl.arange(0, dim)[None, :]
    )


@triton.jit
def store_partial(partials, split, rows, tile):
    addresses = _slot(partials, split.first_slot + split.number, tile.shape[0], tile.shape[1])
    tl.store(addresses, tile, rows.in_bounds[:, None])


@triton.jit
def is_last(split):
    """Call after `store_partial`. True for one split of a tile, which then sees them all."""
    tl.debug_barrier()
    last = tl.atomic_add(split.counter, 1, sem="acq_rel") == split.num_splits - 1
    if last:
        tl.atomic_xchg(split.counter, 0)  # ready for the next tile or launch
    tl.debug_barrier()
    return last


@triton.jit
def load_partial(partials, split, number, rows, dim: tl.constexpr):
    addresses = _slot(partials, split.first_slot + number, rows.in_bounds.shape[0], dim)
    return tl.load(addresses, rows.in_bounds[:, None], 0.0, volatile=True)


@triton.jit
def sum_partials(partials, split, rows, dim: tl.constexpr):
    result = zero_tile(rows.in_bounds.shape[0], dim)
    for number in range(split.num_splits):
        result += load_partial(partials, split, number, rows, dim)
    return result
