"""The backward's first launch: the queries' and the bias's gradients, and each row's statistics.

It loops as the forward does. The statistics, (B, H, 3, N) in float32, are for `backward_key`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lfattn.kernels.triton.arguments import Program, dilation_of, locate
from lfattn.kernels.triton.bias_gradient import add_tile
from lfattn.kernels.triton.mainloop import (
    band_rows,
    global_rows,
    has_band_rows,
    loop_over_band,
    loop_over_globals,
    loop_over_split,
)
from lfattn.kernels.triton.memory import head_of, load_tile, store_tile, zero_tile
from lfattn.kernels.triton.scores import LOG2_E, dropout_keys, gradients, product
from lfattn.kernels.triton.split import count_splits, is_last, split_of, store_partial, sum_partials
from lfattn.kernels.triton.tables import is_global

# An infinite lse makes a row's weights zero, which drops the row with no mask.
ORDINARY_LSE = tl.constexpr(0)  # in base 2; infinite for global and padded rows
GLOBAL_LSE = tl.constexpr(1)  # the same, but finite for global rows
DELTA = tl.constexpr(2)  # out . grad_out - grad_lse


class Given(NamedTuple):
    out: Any
    grad_out: Any
    lse: Any  # contiguous, as is `grad_lse`, which may be None
    grad_lse: Any


class Queries(NamedTuple):
    position: Any  # (tile_m,), as are `lse` and `delta`
    lse: Any
    delta: Any
    query: Any  # (tile_m, padded_head_dim)
    grad_out: Any  # (tile_m, padded_head_dim_v)
    key_head: Any
    value_head: Any
    dropout_keys: Any


@triton.jit
def statistic(program, statistics, which: tl.constexpr):
    n = program.sizes
    return statistics + ((program.batch * n.num_heads + program.head) * 3 + which) * n.seqlen


@triton.jit
def _row_statistics(program, given, rows, config: tl.constexpr):
    """(grad_out, lse, delta)"""
    batch, head, position = program.batch, program.head, rows.position
    source = head_of(given.out, batch, head)
    out = load_tile(source, position, rows.valid, config.head_dim_v, config.padded_head_dim_v)
    source = head_of(given.grad_out, batch, head)
    grad_out = load_tile(source, position, rows.valid, config.head_dim_v, config.padded_head_dim_v)
    delta = tl.sum(out.to(tl.float32) * grad_out.to(tl.float32), 1)
    row = (batch * program.sizes.num_heads + head) * program.sizes.seqlen + position
    if given.grad_lse is not None:
        delta -= tl.load(given.grad_lse + row, rows.valid, 0.0)
    lse = tl.load(given.lse + row, rows.valid, float("inf"))
    return grad_out, tl.where(lse == -float("inf"), float("inf"), lse * LOG2_E), delta


@triton.jit
def _prologue(program, qkv, rows, grad_out, lse, delta, config: tl.constexpr):
    batch, key_head = program.batch, program.head // program.sizes.group_size
    source = head_of(qkv.query, batch, program.head)
    query = load_tile(source, rows.position, rows.valid, config.head_dim, config.padded_head_dim)
    keys, values = head_of(qkv.key, batch, key_head), head_of(qkv.value, batch, key_head)
    seeds = dropout_keys(program, config)
    return Queries(rows.position, lse, delta, query, grad_out, keys, values, seeds)


@triton.jit
def _step(acc, context, program, tile, config: tl.constexpr):
    queries, bins, dilation = context[0], context[1], context[2]
    i, j = queries.position[:, None], tile.position[None, :]
    key = load_tile(
        queries.key_head, tile.position, tile.valid, config.head_dim, config.padded_head_dim
    )
    value = load_tile(
        queries.value_head, tile.position, tile.valid, config.head_dim_v, config.padded_head_dim_v
    )
    dots = product(queries.query, tl.trans(key), None, config)  # (tile_m, tile_n)
    grad_weights = product(queries.grad_out, tl.trans(value), None, config)
    lse, delta = queries.lse[:, None], queries.delta[:, None]
    _, grad_scores, grad_dots = gradients(
        program, dots, grad_weights, i, j, tile, lse, delta, queries.dropout_keys, config
    )
    if bins is not None:
        add_tile(program, bins, grad_scores, i, j, dilation)
    return product(grad_dots, key, acc, config)


@triton.jit
def _epilogue(program, acc, rows, wanted, grad, config: tl.constexpr):
    tile = tl.where(rows.valid[:, None], acc * program.problem.scale, 0.0)
    store_tile(
        head_of(grad, program.batch, program.head), rows.position, wanted, tile, config.head_dim
    )


@triton.jit
def _split_program(
    program, batch_head, slot, qkv, given, grad, bins, partials, config: tl.constexpr
):
    count, num_splits, num_items = count_splits(program, config)
    for index in tl.range(slot, num_items, program.sizes.max_splits, disable_licm=True):
        split = split_of(program, batch_head, slot, index, num_splits)
        rows = global_rows(program, split.tile, count, config)
        grad_out, lse, delta = _row_statistics(program, given, rows, config)
        queries = _prologue(program, qkv, rows, grad_out, lse, delta, config)
        acc = zero_tile(config.tile_m, config.padded_head_dim)
        acc = loop_over_split(
            _step, acc, (queries, bins, None), program, rows, split, False, config
        )
        store_partial(partials, split, rows, acc)
        if is_last(split):
            _epilogue(
                program,
                sum_partials(partials, split, rows, config.padded_head_dim),
                rows,
                rows.in_bounds,
                grad,
                config,
            )


@triton.jit
def _band_program(program, tile, given, grad, global_grad, statistics, bins, config: tl.constexpr):
    dilation = dilation_of(program, config)
    if has_band_rows(program, tile, dilation, config):
        rows = band_rows(program, tile, dilation, config)
        global_row = is_global(program, rows.position, config)
        grad_out, lse, delta = _row_statistics(program, given, rows, config)
        if config.has_globals:
            tl.store(
                statistic(program, statistics, GLOBAL_LSE) + rows.position, lse, rows.in_bounds
            )
            lse = tl.where(global_row, float("inf"), lse)
        tl.store(statistic(program, statistics, ORDINARY_LSE) + rows.position, lse, rows.in_bounds)
        tl.store(statistic(program, statistics, DELTA) + rows.position, delta, rows.in_bounds)

        queries = _prologue(program, program.problem.qkv, rows, grad_out, lse, delta, config)
        zeros = zero_tile(config.tile_m, config.padded_head_dim)
        acc = zeros
        if config.has_globals:
            acc = loop_over_globals(
                _step, acc, (queries, bins, None), program, rows, dilation, False, config
            )
        acc = loop_over_band(
            _step, acc, (queries, bins, dilation), program, rows, dilation, False, config
        )
        if config.has_global_qkv:
            _epilogue(
                program, tl.where(global_row[:, None], 0.0, acc), rows, rows.in_bounds, grad, config
            )
            _epilogue(program, zeros, rows, rows.in_bounds & ~global_row, global_grad, config)
        else:
            _epilogue(program, acc, rows, rows.in_bounds & ~global_row, grad, config)


@triton.jit
def query_kernel(
    problem, given, grad, global_grad, statistics, bins, partials, config: tl.constexpr
):
    n, batch_head, index = locate(problem.sizes)
    program = Program(
        problem, n, (batch_head // n.num_heads).to(tl.int64), batch_head % n.num_heads
    )
    if index >= n.max_splits:
        _band_program(
            program, index - n.max_splits, given, grad, global_grad, statistics, bins, config
        )
    elif config.has_global_qkv:
        _split_program(
            program,
            batch_head,
            index,
            problem.global_qkv,
            given,
            global_grad,
            bins,
            partials,
            config,
        )
    elif config.has_globals:
        _split_program(program, batch_head, index, problem.qkv, given, grad, bins, partials, config)
