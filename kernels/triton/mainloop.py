"""Which tokens are a program's rows, which ones they meet, and the loop over those.

A token meets the tokens of one interval. That holds for a query and its keys, and with
`transposed` for a key and its queries. Intervals only move right as the token does, so a tile's
first and last token tell which tiles it meets, and which of those need no mask.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lfattn.kernels.triton.mask_tables import (
    GLOBALS,
    POSITIONS,
    count_real,
    document_of,
    is_real,
    table,
)

FAR = tl.constexpr(2**30)  # beyond any position
NARROW = tl.constexpr(16)  # the fewest tokens that a matrix product takes


class Rows(NamedTuple):
    position: Any  # (tile_m,); the last one repeats where the tile runs over
    in_bounds: Any  # (tile_m,): not such a repeat
    valid: Any  # (tile_m,): inside, and real
    first: Any
    last: Any


class Columns(NamedTuple):
    """The tokens `first`, `first + dilation`, ... up to `last`."""

    first: Any
    last: Any
    dilation: Any
    unmasked_low: Any  # every row meets all of them from here to `unmasked_high`
    unmasked_high: Any


class Edge(NamedTuple):
    """A mask that is built only if `needed`: row r meets the `width[r]` columns from `begin[r]`."""

    needed: Any
    begin: Any  # (tile_m,), counted from the tile's first column
    width: Any  # (tile_m,) uint32


class ColumnTile(NamedTuple):
    """The columns of one step. Just one of `allowed` and `edge` is not None."""

    position: Any  # (tile_n,), never decreasing
    valid: Any  # (tile_n,), or None if all tokens may be read
    allowed: Any  # (tile_m, tile_n)
    edge: Any


@triton.jit
def apply_mask(scores, tile):
    if tile.edge is None:
        scores = tl.where(tile.allowed, scores, -float("inf"))
    elif tile.edge.needed:
        # The whole program takes one side of this branch, so inner tiles pay for no mask.
        index = tl.arange(0, scores.shape[1])[None, :] - tile.edge.begin[:, None]
        scores = tl.where(index.to(tl.uint32) < tile.edge.width[:, None], scores, -float("inf"))
    return scores


@triton.jit
def band_rows(program, tile, dilation, transposed: tl.constexpr, config: tl.constexpr):
    """Dilation is a dense band over each residue, so a tile holds every `dilation`-th token."""
    residue = tile % dilation
    remaining = tl.cdiv(program.sizes.seqlen - residue, dilation) - tile // dilation * config.tile_m
    first = residue + tile // dilation * config.tile_m * dilation
    offsets = tl.arange(0, config.tile_m)
    position = first + tl.minimum(offsets, remaining - 1) * dilation
    last = first + (tl.minimum(remaining, config.tile_m) - 1) * dilation
    in_bounds = offsets < remaining
    valid = in_bounds & is_real(program, position, transposed, config)
    return Rows(position, in_bounds, valid, first, last)


@triton.jit
def has_band_rows(program, tile, dilation, config: tl.constexpr):
    return tile // dilation * config.tile_m < tl.cdiv(
        program.sizes.seqlen - tile % dilation, dilation
    )


@triton.jit
def global_rows(program, tile, count, config: tl.constexpr):
    positions = table(program, POSITIONS) + tile * config.tile_m
    remaining = tl.minimum(count - tile * config.tile_m, config.tile_m)
    offsets = tl.arange(0, config.tile_m)
    position = tl.load(positions + tl.minimum(offsets, remaining - 1))
    return Rows(
        position,
        offsets < remaining,
        offsets < remaining,
        tl.load(positions),
        tl.load(positions + remaining - 1),
    )


@triton.jit
def whole_interval(program, position, transposed: tl.constexpr, config: tl.constexpr):
    """What a token meets if either is global."""
    low, high = document_of(program, position, config)
    if config.is_causal:
        if transposed:
            low = position
        else:
            high = position
    return low, high


@triton.jit
def band_interval(program, position, dilation, transposed: tl.constexpr, config: tl.constexpr):
    n = program.sizes
    most = n.seqlen // dilation + 1  # keeps the products within 32 bits
    left, right = (
        tl.minimum(n.window_left, most) * dilation,
        tl.minimum(n.window_right, most) * dilation,
    )
    if transposed:
        low, high = tl.maximum(position - right, 0), position + left
        if config.has_blocks:
            low, high = low - low % n.block, high - high % n.block + n.block - 1
    else:
        low, high = position - left, position + right
        if config.has_blocks:
            low, high = low - position % n.block, high - position % n.block + n.block - 1
    first, last = whole_interval(program, position, transposed, config)
    return tl.maximum(low, first), tl.minimum(high, last)


@triton.jit
def _has_real(program, rows, transposed: tl.constexpr, config: tl.constexpr):
    if config.has_padding:
        some = count_real(program, rows.first, rows.last, transposed, config) > 0
    else:
        some = rows.first >= 0
    return some


@triton.jit
def _within(position, low, high):
    """(tile_m, tile_n)"""
    return (position[None, :] - low[:, None]).to(tl.uint32) <= (high - low).to(tl.uint32)[:, None]


@triton.jit
def _trimmed(program, columns, as_keys: tl.constexpr, config: tl.constexpr):
    """The columns' (first, last) without padding at one end, and whether any padding is left."""
    first, last, holes = columns.first, columns.last, columns.first < 0
    if first <= last:
        reals = count_real(program, first, last, as_keys, config)
        if count_real(program, first, first + reals - 1, as_keys, config) == reals:
            last = first + reals - 1
        elif count_real(program, last - reals + 1, last, as_keys, config) == reals:
            first += tl.cdiv(last - reals + 1 - first, columns.dilation) * columns.dilation
        else:
            holes = reals > 0
    return first, last, holes


@triton.jit
def _loop(
    step_fn: tl.constexpr,
    state,
    context,
    program,
    columns,
    low,
    high,
    transposed: tl.constexpr,
    config: tl.constexpr,
):
    """Fold `step_fn(state, context, program, tile, config)` over the columns' tiles.

    `low` and `high` are each row's interval.
    """
    first, last, dilation = columns.first, columns.last, columns.dilation
    if config.has_padding:
        first, last, holes = _trimmed(program, columns, not transposed, config)
    count = tl.maximum((last - first + dilation) // dilation, 0)

    if config.has_padding:
        # Padding between real tokens is rare, so this loop is built to need few registers.
        for start in tl.range(0, tl.where(holes, count, 0), NARROW, num_stages=1):
            index = start + tl.arange(0, NARROW)
            position = first + tl.minimum(index, count - 1) * dilation
            valid = (index < count) & is_real(program, position, not transposed, config)
            allowed = _within(tl.where(valid, position, -1), low, high)
            state = step_fn(
                state, context, program, ColumnTile(position, valid, allowed, None), config
            )
        count = tl.where(holes, 0, count)

    unmasked_start = tl.cdiv(
        tl.cdiv(tl.maximum(columns.unmasked_low - first, 0), dilation), config.tile_n
    )
    unmasked_stop = (
        tl.minimum((columns.unmasked_high - first + dilation) // dilation, count) // config.tile_n
    )

    # Counted in columns, an interval takes one unsigned comparison.
    begin = tl.cdiv(tl.maximum(low - first, 0), dilation)
    width = tl.maximum(tl.minimum((high - first + dilation) // dilation, count) - begin, 0).to(
        tl.uint32
    )
    for number in range(tl.cdiv(count, config.tile_n)):
        start = number * config.tile_n
        position = first + tl.minimum(start + tl.arange(0, config.tile_n), count - 1) * dilation
        edge = Edge((number < unmasked_start) | (number >= unmasked_stop), begin - start, width)
        state = step_fn(state, context, program, ColumnTile(position, None, None, edge), config)
    return state


@triton.jit
def loop_over_band(
    step_fn: tl.constexpr,
    state,
    context,
    program,
    rows,
    dilation,
    transposed: tl.constexpr,
    config: tl.constexpr,
):
    first, unmasked_high = band_interval(program, rows.first, dilation, transposed, config)
    unmasked_low, last = band_interval(program, rows.last, dilation, transposed, config)
    first += (rows.first - first) % dilation
    last = tl.where(_has_real(program, rows, transposed, config), last, -1)
    low, high = band_interval(program, rows.position, dilation, transposed, config)
    columns = Columns(first, last, dilation, unmasked_low, unmasked_high)
    return _loop(step_fn, state, context, program, columns, low, high, transposed, config)


@triton.jit
def loop_over_split(
    step_fn: tl.constexpr,
    state,
    context,
    program,
    rows,
    split,
    transposed: tl.constexpr,
    config: tl.constexpr,
):
    """For a tile of global tokens: one split of their documents."""
    first, unmasked_high = whole_interval(program, rows.first, transposed, config)
    unmasked_low, last = whole_interval(program, rows.last, transposed, config)
    extent = tl.cdiv(tl.cdiv(last - first + 1, split.num_splits), config.tile_n) * config.tile_n
    first += split.number * extent
    last = tl.minimum(first + extent - 1, last)
    low, high = whole_interval(program, rows.position, transposed, config)
    if config.has_documents:
        # Jump over the documents that hold none of these tokens.
        before = tl.gather(high, tl.maximum(tl.arange(0, config.tile_m) - 1, 0), 0)
        after_gap = tl.where(low > before + config.tile_n, low, FAR)
        while first <= last:
            first = tl.min(tl.where(high >= first, tl.maximum(low, first), FAR))
            following = tl.min(tl.where(after_gap > first, after_gap, FAR))
            stop = tl.minimum(tl.max(tl.where(low < following, high, -1)), last)
            columns = Columns(first, stop, 1, unmasked_low, unmasked_high)
            state = _loop(step_fn, state, context, program, columns, low, high, transposed, config)
            first = following
    else:
        columns = Columns(first, last, 1, unmasked_low, unmasked_high)
        state = _loop(step_fn, state, context, program, columns, low, high, transposed, config)
    return state


@triton.jit
def loop_over_globals(
    step_fn: tl.constexpr,
    state,
    context,
    program,
    rows,
    band_dilation,
    transposed: tl.constexpr,
    config: tl.constexpr,
):
    """Over the global tokens of the rows' documents.

    With a `band_dilation`, leaves out those that the loop over the band has met.
    """
    first, _ = whole_interval(program, rows.first, transposed, config)
    _, last = whole_interval(program, rows.last, transposed, config)
    start = tl.load(table(program, GLOBALS) + first)
    stop = tl.where(
        _has_real(program, rows, transposed, config), tl.load(table(program, GLOBALS) + last + 1), 0
    )
    low, high = whole_interval(program, rows.position, transposed, config)
    if band_dilation is not None:
        band_low, band_high = band_interval(
            program, rows.position, band_dilation, transposed, config
        )
    # Most inputs need one step here, which pipelining would only make longer.
    for rank in tl.range(start, stop, config.tile_global, num_stages=1, disable_licm=True):
        index = rank + tl.arange(0, config.tile_global)
        position = tl.load(table(program, POSITIONS) + tl.minimum(index, stop - 1))
        allowed = _within(tl.where(index < stop, position, -1), low, high)
        if band_dilation is not None:
            same_residue = position % band_dilation == rows.first % band_dilation
            allowed &= ~_within(tl.where(same_residue, position, -1), band_low, band_high)
        state = step_fn(state, context, program, ColumnTile(position, None, allowed, None), config)
    return state
