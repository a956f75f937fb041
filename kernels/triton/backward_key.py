"""The backward's second launch: the keys' and values' gradients.

A program's rows are keys, and it loops over their queries in `heads_per_program` query heads. It
alone writes those keys' gradients, so nothing is added atomically. Global keys are split.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lfattn.kernels.triton.arguments import Program, dilation_of, locate
from lfattn.kernels.triton.backward_query import DELTA, GLOBAL_LSE, ORDINARY_LSE, statistic
from lfattn.kernels.triton.mainloop import (
    band_rows,
    global_rows,
    has_band_rows,
    loop_over_band,
    loop_over_globals,
    loop_over_split,
)
from lfattn.kernels.triton.memory import head_of, load_tile, store_tile
from lfattn.kernels.triton.scores import dropout_keys, gradients, product
from lfattn.kernels.triton.split import count_splits, is_last, split_of, store_partial, sum_partials
from lfattn.kernels.triton.tables import is_global


class Upstream(NamedTuple):
    """What the first launch and the caller know about the queries."""

    grad_out: Any
    statistics: Any
    heads_per_program: Any


class Keys(NamedTuple):
    position: Any  # (tile_m,)
    key: Any  # (tile_m, padded_head_dim)
    value: Any  # (tile_m, padded_head_dim_v)


class Queries(NamedTuple):
    """One head's, in memory."""

    queries: Any
    grad_outs: Any
    lse: Any
    delta: Any
    dropout_keys: Any


@triton.jit
def _prologue(program, qkv, rows, config: tl.constexpr):
    """The program's keys, and zeros for their gradients."""
    key_head, position = program.head // program.sizes.group_size, rows.position
    source = head_of(qkv.key, program.batch, key_head)
    key = load_tile(source, position, rows.valid, config.head_dim, config.padded_head_dim)
    source = head_of(qkv.value, program.batch, key_head)
    value = load_tile(source, position, rows.valid, config.head_dim_v, config.padded_head_dim_v)
    zeros = tl.zeros(key.shape, tl.float32), tl.zeros(value.shape, tl.float32)
    return Keys(position, key, value), zeros


@triton.jit
def _queries(program, qkv, upstream, lse: tl.constexpr, config: tl.constexpr):
    return Queries(
        head_of(qkv.query, program.batch, program.head),
        head_of(upstream.grad_out, program.batch, program.head),
        statistic(program, upstream.statistics, lse),
        statistic(program, upstream.statistics, DELTA),
        dropout_keys(program, config),
    )


@triton.jit
def _step(state, context, program, tile, config: tl.constexpr):
    acc_dk, acc_dv = state
    keys, head = context
    i, j = tile.position[None, :], keys.position[:, None]
    query = load_tile(
        head.queries, tile.position, tile.valid, config.head_dim, config.padded_head_dim
    )
    grad_out = load_tile(
        head.grad_outs, tile.position, tile.valid, config.head_dim_v, config.padded_head_dim_v
    )
    lse, delta = tl.load(head.lse + tile.position), tl.load(head.delta + tile.position)
    dots = product(keys.key, tl.trans(query), None, config)  # (tile_m, tile_n)
    grad_weights = product(keys.value, tl.trans(grad_out), None, config)
    weights, _, grad_dots = gradients(
        program,
        dots,
        grad_weights,
        i,
        j,
        tile,
        lse[None, :],
        delta[None, :],
        head.dropout_keys,
        config,
    )
    acc_dv = product(weights, grad_out, acc_dv, config)
    return product(grad_dots, query, acc_dk, config), acc_dv


@triton.jit
def _from_global_rows(state, program, qkv, keys, rows, upstream, config: tl.constexpr):
    for member in tl.range(upstream.heads_per_program, disable_licm=True):
        member_program = Program(
            program.problem, program.sizes, program.batch, program.head + member
        )
        head = _queries(member_program, qkv, upstream, GLOBAL_LSE, config)
        state = loop_over_globals(
            _step, state, (keys, head), member_program, rows, None, True, config
        )
    return state


@triton.jit
def _epilogue(program, state, rows, wanted, grads, heads_per_program, config: tl.constexpr):
    batch, head, valid = program.batch, program.head // heads_per_program, rows.valid[:, None]
    tile = tl.where(valid, state[0] * program.problem.scale, 0.0)
    store_tile(head_of(grads[0], batch, head), rows.position, wanted, tile, config.head_dim)
    tile = tl.where(valid, state[1], 0.0)
    store_tile(head_of(grads[1], batch, head), rows.position, wanted, tile, config.head_dim_v)


@triton.jit
def _split_program(program, batch_head, slot, upstream, grads, partials, config: tl.constexpr):
    qkv = program.problem.qkv
    count, num_splits, num_items = count_splits(program, config)
    for index in tl.range(slot, num_items, program.sizes.max_splits, disable_licm=True):
        split = split_of(program, batch_head, slot, index, num_splits)
        rows = global_rows(program, split.tile, count, config)
        keys, state = _prologue(program, qkv, rows, config)
        for member in tl.range(upstream.heads_per_program, disable_licm=True):
            member_program = Program(
                program.problem, program.sizes, program.batch, program.head + member
            )
            head = _queries(member_program, qkv, upstream, ORDINARY_LSE, config)
            state = loop_over_split(
                _step, state, (keys, head), member_program, rows, split, True, config
            )
        if not config.has_global_qkv:
            if split.number == 0:
                state = _from_global_rows(state, program, qkv, keys, rows, upstream, config)
        store_partial(partials[0], split, rows, state[0])
        store_partial(partials[1], split, rows, state[1])
        if is_last(split):
            acc_dk = sum_partials(partials[0], split, rows, config.padded_head_dim)
            acc_dv = sum_partials(partials[1], split, rows, config.padded_head_dim_v)
            _epilogue(
                program,
                (acc_dk, acc_dv),
                rows,
                rows.in_bounds,
                grads,
                upstream.heads_per_program,
                config,
            )


@triton.jit
def _band_program(program, tile, upstream, grads, global_grads, config: tl.constexpr):
    qkv = program.problem.qkv
    dilation = dilation_of(program, config)
    if has_band_rows(program, tile, dilation, config):
        rows = band_rows(program, tile, dilation, config)
        keys, state = _prologue(program, qkv, rows, config)
        if config.has_globals and not config.has_global_qkv:
            state = _from_global_rows(state, program, qkv, keys, rows, upstream, config)
        for member in tl.range(upstream.heads_per_program, disable_licm=True):
            member_program = Program(
                program.problem, program.sizes, program.batch, program.head + member
            )
            head = _queries(member_program, qkv, upstream, ORDINARY_LSE, config)
            state = loop_over_band(
                _step, state, (keys, head), member_program, rows, dilation, True, config
            )
        wanted = rows.in_bounds & ~is_global(program, rows.position, config)
        _epilogue(program, state, rows, wanted, grads, upstream.heads_per_program, config)

        if config.has_global_qkv:
            keys, state = _prologue(program, program.problem.global_qkv, rows, config)
            state = _from_global_rows(
                state, program, program.problem.global_qkv, keys, rows, upstream, config
            )
            _epilogue(
                program,
                state,
                rows,
                rows.in_bounds,
                global_grads,
                upstream.heads_per_program,
                config,
            )


# Triton specialises a `heads_per_program` of 1, which removes the loops over it.
@triton.jit
def key_kernel(
    problem,
    grad_out,
    statistics,
    heads_per_program,
    grads,
    global_grads,
    partials,
    config: tl.constexpr,
):
    n, batch_head, index = locate(problem.sizes)
    program = Program(
        problem,
        n,
        (batch_head * heads_per_program // n.num_heads).to(tl.int64),
        batch_head * heads_per_program % n.num_heads,
    )
    upstream = Upstream(grad_out, statistics, heads_per_program)
    if index >= n.max_splits:
        _band_program(program, index - n.max_splits, upstream, grads, global_grads, config)
    elif config.has_globals:
        _split_program(program, batch_head, index, upstream, grads, partials, config)
