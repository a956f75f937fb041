"""The forward: one launch, for the band and for the global tokens' rows."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lfattn.kernels.triton.arguments import Program, dilation_of, locate
from lfattn.kernels.triton.mainloop import (
    band_rows,
    global_rows,
    has_band_rows,
    loop_over_band,
    loop_over_globals,
    loop_over_split,
)
from lfattn.kernels.triton.mask_tables import is_global
from lfattn.kernels.triton.memory import (
    first_row,
    head_of,
    input_heads,
    load_qk,
    load_v,
    store_tile,
    zero_tile,
)
from lfattn.kernels.triton.scores import LN_2, dropout_keys, exp, kept, product, score
from lfattn.kernels.triton.split import count_splits, is_last, load_partial, split_of, store_partial

# float32's lowest. A finite row_max, so that no row computes inf - inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)


class Queries(NamedTuple):
    position: Any  # (tile_m,)
    query: Any  # (tile_m, padded_head_dim)
    heads: Any
    dropout_keys: Any


@triton.jit
def _prologue(program, rows, for_global_rows: tl.constexpr, config: tl.constexpr):
    heads = input_heads(program, for_global_rows)
    query = load_qk(heads.query, rows, config)
    return Queries(rows.position, query, heads, dropout_keys(program, config))


@triton.jit
def _empty_softmax(config: tl.constexpr):
    """(acc, row_max, row_sum) over no keys."""
    tile_m: tl.constexpr = config.tile_m
    row_sum = tl.zeros((tile_m,), tl.float32)
    return zero_tile(tile_m, config.padded_head_dim_v), row_sum + LOWEST, row_sum


@triton.jit
def _online_softmax_step(state, queries, program, tile, config: tl.constexpr):
    acc, old_max, row_sum = state
    i, j = queries.position[:, None], tile.position[None, :]
    key = load_qk(queries.heads.key, tile, config)
    dots = product(queries.query, tl.trans(key), None, config)  # (tile_m, tile_n)
    scores, factor, _ = score(program, dots, i, j, tile, config)
    row_max = tl.maximum(old_max, tl.max(scores, 1) * factor)
    weights = exp(scores * factor - row_max[:, None], config)
    rescale = exp(old_max - row_max, config)
    row_sum = row_sum * rescale + tl.sum(weights, 1)
    if config.has_dropout:
        weights = tl.where(kept(program, queries.dropout_keys, i, j), weights, 0.0)
    value = load_v(queries.heads.value, tile, config)
    return product(weights, value, acc * rescale[:, None], config), row_max, row_sum


@triton.jit
def _epilogue(program, state, rows, wanted, config: tl.constexpr):
    acc, row_max, row_sum = state
    found = rows.valid & (row_sum != 0)
    row_sum = tl.where(found, row_sum, 1.0)
    out = tl.where(found[:, None], acc * (program.problem.dropout_scale / row_sum)[:, None], 0.0)
    head = head_of(program.pointers.out, program.problem.strides.out, program.batch, program.head)
    store_tile(head, rows, wanted, out, config.head_dim_v, config)
    lse = (row_max + tl.log2(row_sum)) * LN_2 if config.scale_in_exp else row_max + tl.log(row_sum)
    lse = tl.where(found, lse, -float("inf"))
    tl.store(program.pointers.lse + first_row(program) + rows.position, lse, wanted)


@triton.jit
def _combine(program, split, rows, config: tl.constexpr):
    dim: tl.constexpr = config.padded_head_dim_v
    acc, row_max, row_sum = _empty_softmax(config)
    for number in range(split.num_splits):
        slot = split.first_slot + number
        split_max = tl.ravel(load_partial(program, slot, rows, dim, 1, config))
        split_sum = tl.ravel(load_partial(program, slot, rows, dim + 1, 1, config))
        split_acc = load_partial(program, slot, rows, 0, dim, config)
        new_max = tl.maximum(row_max, split_max)
        rescale, weight = exp(row_max - new_max, config), exp(split_max - new_max, config)
        acc = acc * rescale[:, None] + split_acc * weight[:, None]
        row_max, row_sum = new_max, row_sum * rescale + split_sum * weight
    return acc, row_max, row_sum


@triton.jit
def _split_program(program, slot, config: tl.constexpr):
    dim: tl.constexpr = config.padded_head_dim_v
    count, num_splits, all_splits = count_splits(program, config)
    for index in tl.range(slot, all_splits, program.sizes.max_splits, disable_licm=True):
        split = split_of(program, slot, index, num_splits)
        rows = global_rows(program, split.tile, count, config)
        queries, state = _prologue(program, rows, True, config), _empty_softmax(config)
        acc, row_max, row_sum = loop_over_split(
            _online_softmax_step, state, queries, program, rows, split, False, config
        )
        store_partial(program, split, rows, 0, acc, config)
        store_partial(program, split, rows, dim, row_max[:, None], config)
        store_partial(program, split, rows, dim + 1, row_sum[:, None], config)
        if is_last(split, config):
            _epilogue(program, _combine(program, split, rows, config), rows, rows.in_bounds, config)


@triton.jit
def _band_program(program, tile, config: tl.constexpr):
    dilation = dilation_of(program, config)
    if has_band_rows(program, tile, dilation, config):
        rows = band_rows(program, tile, dilation, False, config)
        queries, state = _prologue(program, rows, False, config), _empty_softmax(config)
        if config.has_globals:
            state = loop_over_globals(
                _online_softmax_step, state, queries, program, rows, dilation, False, config
            )
        state = loop_over_band(
            _online_softmax_step, state, queries, program, rows, dilation, False, config
        )
        wanted = rows.in_bounds & ~is_global(program, rows.position, config)
        _epilogue(program, state, rows, wanted, config)


@triton.jit
def forward_kernel(pointers, problem, config: tl.constexpr):
    sizes, batch, head, index = locate(problem)
    program = Program(pointers, problem, sizes, batch, head)
    if index >= sizes.max_splits:
        _band_program(program, index - sizes.max_splits, config)
    elif config.has_globals:
        _split_program(program, index, config)
