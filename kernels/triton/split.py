"""Splits the global tokens' long rows, without the host knowing how many there are.

Each head has `max_splits` programs for them. Few tiles of global tokens are each split along the
sequence; many are dealt out whole. A program leaves its partial result in its slot, and the one
that finishes last adds the slots up in order. So results repeat, and no program ever waits.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lfattn.kernels.triton.mask_tables import COUNTERS, GLOBALS, table
from lfattn.kernels.triton.memory import zero_tile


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
def split_of(program, slot, index, num_splits):
    """The head's `index`-th split, which falls to its `slot`-th program."""
    n, first = program.sizes, slot - index % num_splits
    counter = table(program, COUNTERS) + program.head * n.max_splits + first
    earlier_heads = tl.program_id(0) // (n.max_splits + n.num_tiles)
    first_slot = earlier_heads.to(tl.int64) * n.max_splits + first
    return Split(index // num_splits, index % num_splits, num_splits, first_slot, counter)


@triton.jit
def _partial(program, slot, start: tl.constexpr, dim: tl.constexpr, config: tl.constexpr):
    """A slot holds tiles one after another. `start` is the sum of the earlier ones' `dim`."""
    first = program.pointers.partials + (slot * config.partial_dim + start) * config.tile_m
    return first + tl.arange(0, config.tile_m)[:, None] * dim + tl.arange(0, dim)[None, :]


@triton.jit
def store_partial(program, split, rows, start: tl.constexpr, tile, config: tl.constexpr):
    addresses = _partial(program, split.first_slot + split.number, start, tile.shape[1], config)
    tl.store(addresses, tile, rows.in_bounds[:, None])


@triton.jit
def finish_stores(config: tl.constexpr):
    """A barrier, after which one thread's release covers the stores of all the program's threads.

    On AMD's gfx9 a barrier doesn't wait for stores, and a release waits only for its own wave's.
    """
    if config.is_gfx9:
        tl.inline_asm_elementwise("s_waitcnt vmcnt(0)", "=v", [], tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()


@triton.jit
def is_last(split, config: tl.constexpr):
    """Call after `store_partial`. True for one split of a tile, which then sees them all."""
    finish_stores(config)
    last = tl.atomic_add(split.counter, 1, sem="acq_rel") == split.num_splits - 1
    if last:
        tl.atomic_xchg(split.counter, 0)  # ready for the next tile or launch
    tl.debug_barrier()
    return last


@triton.jit
def load_partial(program, slot, rows, start: tl.constexpr, dim: tl.constexpr, config: tl.constexpr):
    addresses = _partial(program, slot, start, dim, config)
    return tl.load(addresses, rows.in_bounds[:, None], 0.0, volatile=True)


@triton.jit
def sum_partials(
    program, split, rows, start: tl.constexpr, dim: tl.constexpr, config: tl.constexpr
):
    acc = zero_tile(config.tile_m, dim)
    for number in range(split.num_splits):
        acc += load_partial(program, split.first_slot + number, rows, start, dim, config)
    return acc
