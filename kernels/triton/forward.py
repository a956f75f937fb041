"""The forward: one launch, for the band and for the global tokens' rows."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lfattn.call import Call, Result
from lfattn.kernels.triton.arguments import Program, dilation_of, locate
from lfattn.kernels.triton.launch import Launcher, view
from lfattn.kernels.triton.mainloop import (
    band_rows,
    global_rows,
    has_band_rows,
    loop_over_band,
    loop_over_globals,
    loop_over_split,
)
from lfattn.kernels.triton.memory import head_of, load_tile, store_tile, zero_tile
from lfattn.kernels.triton.scores import LN_2, dropout_keys, kept, product, score
from lfattn.kernels.triton.split import count_splits, is_last, load_partial, split_of, store_partial
from lfattn.kernels.triton.tables import is_global

LOWEST = tl.constexpr(-3e38)  # a finite row_max, so that no row computes inf - inf


class Queries(NamedTuple):
    position: Any  # (tile_m,)
    query: Any  # (tile_m, padded_head_dim)
    key_head: Any
    value_head: Any
    dropout_keys: Any


@triton.jit
def _prologue(program, qkv, rows, config: tl.constexpr):
    """The program's queries, and a softmax over no keys: (acc, row_max, row_sum)."""
    batch, key_head = program.batch, program.head // program.sizes.group_size
    source = head_of(qkv.query, batch, program.head)
    query = load_tile(source, rows.position, rows.valid, config.head_dim, config.padded_head_dim)
    keys, values = head_of(qkv.key, batch, key_head), head_of(qkv.value, batch, key_head)
    return Queries(rows.position, query, keys, values, dropout_keys(program, config)), _empty(
        config
    )


@triton.jit
def _empty(config: tl.constexpr):
    tile_m: tl.constexpr = config.tile_m
    row_sum = tl.zeros((tile_m,), tl.float32)
    return zero_tile(tile_m, config.padded_head_dim_v), row_sum + LOWEST, row_sum


@triton.jit
def _online_softmax_step(state, queries, program, tile, config: tl.constexpr):
    acc, old_max, row_sum = state
    i, j = queries.position[:, None], tile.position[None, :]
    key = load_tile(
        queries.key_head, tile.position, tile.valid, config.head_dim, config.padded_head_dim
    )
    dots = product(queries.query, tl.trans(key), None, config)  # (tile_m, tile_n)
    scores, factor, _ = score(program, dots, i, j, tile, config)
    row_max = tl.maximum(old_max, tl.max(scores, 1) * factor)
    weights, rescale = tl.exp2(scores * factor - row_max[:, None]), tl.exp2(old_max - row_max)
    row_sum = row_sum * rescale + tl.sum(weights, 1)
    if config.has_dropout:
        weights = tl.where(kept(program, queries.dropout_keys, i, j), weights, 0.0)
    value = load_tile(
        queries.value_head, tile.position, tile.valid, config.head_dim_v, config.padded_head_dim_v
    )
    return product(weights, value, acc * rescale[:, None], config), row_max, row_sum


@triton.jit
def _epilogue(program, state, rows, wanted, out, lse, config: tl.constexpr):
    acc, row_max, row_sum = state
    found = rows.valid & (row_sum != 0)
    row_sum = tl.where(found, row_sum, 1.0)
    tile = tl.where(found[:, None], acc * (program.problem.dropout_scale / row_sum)[:, None], 0.0)
    store_tile(
        head_of(out, program.batch, program.head), rows.position, wanted, tile, config.head_dim_v
    )
    lse += (program.batch * program.sizes.num_heads + program.head) * program.sizes.seqlen
    natural = tl.where(found, (row_max + tl.log2(row_sum)) * LN_2, -float("inf"))
    tl.store(lse + rows.position, natural, wanted)


@triton.jit
def _merge(partials, split, rows, config: tl.constexpr):
    acc, row_max, row_sum = _empty(config)
    for other in range(split.num_splits):
        split_max = tl.ravel(load_partial(partials[1], split, other, rows, 1))
        split_sum = tl.ravel(load_partial(partials[2], split, other, rows, 1))
        split_acc = load_partial(partials[0], split, other, rows, config.padded_head_dim_v)
        new_max = tl.maximum(row_max, split_max)
        rescale, weight = tl.exp2(row_max - new_max), tl.exp2(split_max - new_max)
        acc = acc * rescale[:, None] + split_acc * weight[:, None]
        row_max, row_sum = new_max, row_sum * rescale + split_sum * weight
    return acc, row_max, row_sum


@triton.jit
def _split_program(program, batch_head, slot, out, lse, partials, config: tl.constexpr):
    count, num_splits, num_items = count_splits(program, config)
    for index in tl.range(slot, num_items, program.sizes.max_splits, disable_licm=True):
        split = split_of(program, batch_head, slot, index, num_splits)
        rows = global_rows(program, split.tile, count, config)
        if config.has_global_qkv:
            queries, state = _prologue(program, program.problem.global_qkv, rows, config)
        else:
            queries, state = _prologue(program, program.problem.qkv, rows, config)
        acc, row_max, row_sum = loop_over_split(
            _online_softmax_step, state, queries, program, rows, split, False, config
        )
        store_partial(partials[0], split, rows, acc)
        store_partial(partials[1], split, rows, row_max[:, None])
        store_partial(partials[2], split, rows, row_sum[:, None])
        if is_last(split):
            _epilogue(
                program,
                _merge(partials, split, rows, config),
                rows,
                rows.in_bounds,
                out,
                lse,
                config,
            )


@triton.jit
def _band_program(program, tile, out, lse, config: tl.constexpr):
    dilation = dilation_of(program, config)
    if has_band_rows(program, tile, dilation, config):
        rows = band_rows(program, tile, dilation, config)
        queries, state = _prologue(program, program.problem.qkv, rows, config)
        if config.has_globals:
            state = loop_over_globals(
                _online_softmax_step, state, queries, program, rows, dilation, False, config
            )
        state = loop_over_band(
            _online_softmax_step, state, queries, program, rows, dilation, False, config
        )
        wanted = rows.in_bounds & ~is_global(program, rows.position, config)
        _epilogue(program, state, rows, wanted, out, lse, config)


@triton.jit
def forward_kernel(problem, out, lse, partials, config: tl.constexpr):
    n, batch_head, index = locate(problem.sizes)
    program = Program(
        problem, n, (batch_head // n.num_heads).to(tl.int64), batch_head % n.num_heads
    )
    if index >= n.max_splits:
        _band_program(program, index - n.max_splits, out, lse, config)
    elif config.has_globals:
        _split_program(program, batch_head, index, out, lse, partials, config)


def forward(call: Call) -> Result:
    launcher = Launcher(call)
    tiles, heads = launcher.tiles("forward"), launcher.heads
    partials = tuple(launcher.partials(tiles, heads, n) for n in (launcher.head_dim_v, None, None))
    result = call.empty_result()
    launcher.run(forward_kernel, tiles, heads, view(result.out), result.lse, partials)
    return result
