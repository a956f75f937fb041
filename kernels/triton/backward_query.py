"""The backward's first launch: the gradients that belong to queries, the bias's, and statistics.

It loops as the forward does. The statistics, (B, H, 3, N) in float32, are for `backward_key`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lfattn.kernels.triton import bias_gradient, content_bias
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
    gradient_heads,
    head_of,
    input_heads,
    load_qk,
    load_v,
    store_tile,
    zero_tile,
)
from lfattn.kernels.triton.scores import LOG2_E, dropout_keys, gradients, product
from lfattn.kernels.triton.split import count_splits, is_last, split_of, store_partial, sum_partials

# An infinite lse makes a row's weights zero, which drops the row with no mask.
ORDINARY_LSE = tl.constexpr(0)  # in the scores' base; infinite for global and padded rows
GLOBAL_LSE = tl.constexpr(1)  # the same, but finite for global rows
DELTA = tl.constexpr(2)  # out . grad_out - grad_lse
NUM_STATISTICS = tl.constexpr(3)


class Queries(NamedTuple):
    position: Any  # (tile_m,), as are `lse` and `delta`
    lse: Any
    delta: Any
    query: Any  # (tile_m, padded_head_dim)
    grad_out: Any  # (tile_m, padded_head_dim_v)
    heads: Any
    dropout_keys: Any


@triton.jit
def statistic(program, which: tl.constexpr):
    head = program.pointers.statistics + first_row(program) * NUM_STATISTICS
    return head + which * program.sizes.seqlen


@triton.jit
def _row_statistics(program, rows, config: tl.constexpr):
    """(grad_out, lse, delta)"""
    p, s, batch, head = program.pointers, program.problem.strides, program.batch, program.head
    out = load_v(head_of(p.out, s.out, batch, head), rows, config)
    grad_out = load_v(head_of(p.grad_out, s.grad_out, batch, head), rows, config)
    delta = tl.sum(out.to(tl.float32) * grad_out.to(tl.float32), 1)
    row = first_row(program) + rows.position
    if p.grad_lse is not None:
        delta -= tl.load(p.grad_lse + row, rows.valid, 0.0)
    lse = tl.load(p.lse + row, rows.valid, float("inf"))
    if config.scale_in_exp:
        lse *= LOG2_E
    return grad_out, tl.where(lse == -float("inf"), float("inf"), lse), delta


@triton.jit
def _prologue(
    program, rows, grad_out, lse, delta, for_global_rows: tl.constexpr, config: tl.constexpr
):
    heads = input_heads(program, for_global_rows)
    query = load_qk(heads.query, rows, config)
    return Queries(rows.position, lse, delta, query, grad_out, heads, dropout_keys(program, config))


@triton.jit
def _step(acc, context, program, tile, config: tl.constexpr):
    """The context is (queries, `content_bias`'s target, the tokens' spacing if that is even)."""
    queries = context[0]
    i, j = queries.position[:, None], tile.position[None, :]
    key = load_qk(queries.heads.key, tile, config)
    value = load_v(queries.heads.value, tile, config)
    dots = product(queries.query, tl.trans(key), None, config)  # (tile_m, tile_n)
    grad_weights = product(queries.grad_out, tl.trans(value), None, config)
    lse, delta = queries.lse[:, None], queries.delta[:, None]
    _, grad_scores, grad_dots = gradients(
        program, dots, grad_weights, i, j, tile, lse, delta, queries.dropout_keys, config
    )
    if config.has_content:
        # A padded row's terms may be NaN, which its infinite lse does not hide.
        grad_scores = tl.where(lse == float("inf"), 0.0, grad_scores)
        content_bias.add_tile(program, context[1], grad_scores, i, j)
    if program.pointers.bias_bins is not None:
        bias_gradient.add_tile(program, grad_scores, i, j, context[2])
    return product(grad_dots, key, acc, config)


@triton.jit
def _epilogue(program, acc, rows, wanted, for_global_rows: tl.constexpr, config: tl.constexpr):
    head = gradient_heads(program, for_global_rows).query
    store_tile(head, rows, wanted, acc * program.problem.scale, config.head_dim, config)


@triton.jit
def _split_program(program, slot, config: tl.constexpr):
    count, num_splits, all_splits = count_splits(program, config)
    for index in tl.range(slot, all_splits, program.sizes.max_splits, disable_licm=True):
        split = split_of(program, slot, index, num_splits)
        rows = global_rows(program, split.tile, count, config)
        grad_out, lse, delta = _row_statistics(program, rows, config)
        queries = _prologue(program, rows, grad_out, lse, delta, True, config)
        acc = zero_tile(config.tile_m, config.padded_head_dim)
        target = content_bias.split_target(program, split, rows, config)
        acc = loop_over_split(
            _step, acc, (queries, target, None), program, rows, split, False, config
        )
        store_partial(program, split, rows, 0, acc, config)
        if is_last(split, config):
            acc = sum_partials(program, split, rows, 0, config.padded_head_dim, config)
            _epilogue(program, acc, rows, rows.in_bounds, True, config)
            if config.has_content:
                content_bias.combine(program, split, rows, False, config)


@triton.jit
def _band_program(program, tile, config: tl.constexpr):
    dilation = dilation_of(program, config)
    if has_band_rows(program, tile, dilation, config):
        rows = band_rows(program, tile, dilation, False, config)
        global_row = is_global(program, rows.position, config)
        grad_out, lse, delta = _row_statistics(program, rows, config)
        if config.has_globals:
            tl.store(statistic(program, GLOBAL_LSE) + rows.position, lse, rows.in_bounds)
            lse = tl.where(global_row, float("inf"), lse)
        tl.store(statistic(program, ORDINARY_LSE) + rows.position, lse, rows.in_bounds)
        tl.store(statistic(program, DELTA) + rows.position, delta, rows.in_bounds)

        queries = _prologue(program, rows, grad_out, lse, delta, False, config)
        target = content_bias.band_target(program, rows, False, config)
        zeros = zero_tile(config.tile_m, config.padded_head_dim)
        acc = zeros
        if config.has_globals:
            acc = loop_over_globals(
                _step, acc, (queries, target, None), program, rows, dilation, False, config
            )
        acc = loop_over_band(
            _step, acc, (queries, target, dilation), program, rows, dilation, False, config
        )
        if config.has_global_qkv:
            acc = tl.where(global_row[:, None], 0.0, acc)
            _epilogue(program, acc, rows, rows.in_bounds, False, config)
            _epilogue(program, zeros, rows, rows.in_bounds & ~global_row, True, config)
        else:
            _epilogue(program, acc, rows, rows.in_bounds & ~global_row, False, config)


@triton.jit
def query_kernel(pointers, problem, config: tl.constexpr):
    sizes, batch, head, index = locate(problem)
    program = Program(pointers, problem, sizes, batch, head)
    if index >= sizes.max_splits:
        _band_program(program, index - sizes.max_splits, config)
    elif config.has_globals:
        _split_program(program, index, config)
