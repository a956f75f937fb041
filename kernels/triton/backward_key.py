"""The backward's second launch: the gradients that belong to keys and values.

A program's rows are keys, and it loops over their queries in `heads_per_program` query heads. It
alone writes those keys' gradients, so no two programs add to one. Global keys are split.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lfattn.kernels.triton import content_bias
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
from lfattn.kernels.triton.mask_tables import is_global
from lfattn.kernels.triton.memory import (
    gradient_heads,
    head_of,
    input_heads,
    load_qk,
    load_v,
    store_tile,
)
from lfattn.kernels.triton.scores import dropout_keys, gradients, product
from lfattn.kernels.triton.split import count_splits, is_last, split_of, store_partial, sum_partials


class Keys(NamedTuple):
    position: Any  # (tile_m,)
    key: Any  # (tile_m, padded_head_dim)
    value: Any  # (tile_m, padded_head_dim_v)


class Queries(NamedTuple):
    """One head's, in memory."""

    query: Any
    grad_out: Any
    lse: Any
    delta: Any
    dropout_keys: Any


@triton.jit
def _prologue(program, rows, for_global_rows: tl.constexpr, config: tl.constexpr):
    """The program's keys, and zeros for (acc_dk, acc_dv)."""
    heads = input_heads(program, for_global_rows)
    key, value = load_qk(heads.key, rows, config), load_v(heads.value, rows, config)
    zeros = tl.zeros(key.shape, tl.float32), tl.zeros(value.shape, tl.float32)
    return Keys(rows.position, key, value), zeros


@triton.jit
def _queries(program, for_global_rows: tl.constexpr, config: tl.constexpr):
    p, s = program.pointers, program.problem.strides
    return Queries(
        input_heads(program, for_global_rows).query,
        head_of(p.grad_out, s.grad_out, program.batch, program.head),
        statistic(program, GLOBAL_LSE if for_global_rows else ORDINARY_LSE),
        statistic(program, DELTA),
        dropout_keys(program, config),
    )


@triton.jit
def _step(state, context, program, tile, config: tl.constexpr):
    acc_dk, acc_dv = state
    keys, queries, target = context
    i, j = tile.position[None, :], keys.position[:, None]
    query, grad_out = load_qk(queries.query, tile, config), load_v(queries.grad_out, tile, config)
    lse = tl.load(queries.lse + tile.position)[None, :]
    delta = tl.load(queries.delta + tile.position)[None, :]
    dots = product(keys.key, tl.trans(query), None, config)  # (tile_m, tile_n)
    grad_weights = product(keys.value, tl.trans(grad_out), None, config)
    weights, grad_scores, grad_dots = gradients(
        program, dots, grad_weights, i, j, tile, lse, delta, queries.dropout_keys, config
    )
    if config.has_content:
        content_bias.add_tile(program, target, grad_scores, i, j)
    acc_dv = product(weights, grad_out, acc_dv, config)
    return product(grad_dots, query, acc_dk, config), acc_dv


@triton.jit
def _from_global_rows(state, program, keys, rows, target, config: tl.constexpr):
    pointers, problem = program.pointers, program.problem
    for member in tl.range(problem.heads_per_program, disable_licm=True):
        here = Program(pointers, problem, program.sizes, program.batch, program.head + member)
        context = keys, _queries(here, True, config), target
        state = loop_over_globals(_step, state, context, here, rows, None, True, config)
    return state


@triton.jit
def _epilogue(program, state, rows, wanted, for_global_rows: tl.constexpr, config: tl.constexpr):
    acc_dk, acc_dv = state
    heads = gradient_heads(program, for_global_rows)
    store_tile(heads.key, rows, wanted, acc_dk * program.problem.scale, config.head_dim, config)
    store_tile(heads.value, rows, wanted, acc_dv, config.head_dim_v, config)


@triton.jit
def _split_program(program, slot, config: tl.constexpr):
    pointers, problem = program.pointers, program.problem
    dim: tl.constexpr = config.padded_head_dim
    count, num_splits, all_splits = count_splits(program, config)
    for index in tl.range(slot, all_splits, program.sizes.max_splits, disable_licm=True):
        split = split_of(program, slot, index, num_splits)
        rows = global_rows(program, split.tile, count, config)
        target = content_bias.split_target(program, split, rows, config)
        keys, state = _prologue(program, rows, False, config)
        for member in tl.range(problem.heads_per_program, disable_licm=True):
            here = Program(pointers, problem, program.sizes, program.batch, program.head + member)
            context = keys, _queries(here, False, config), target
            state = loop_over_split(_step, state, context, here, rows, split, True, config)
        if not config.has_global_qkv:
            if split.number == 0:
                state = _from_global_rows(state, program, keys, rows, target, config)
        elif config.has_content:
            if split.number == 0:
                # The band's program has these keys' other gradients, but `by_key`'s row is ours.
                global_keys, unused = _prologue(program, rows, True, config)
                _from_global_rows(unused, program, global_keys, rows, target, config)
        store_partial(program, split, rows, 0, state[0], config)
        store_partial(program, split, rows, dim, state[1], config)
        if is_last(split, config):
            acc_dk = sum_partials(program, split, rows, 0, dim, config)
            acc_dv = sum_partials(program, split, rows, dim, config.padded_head_dim_v, config)
            _epilogue(program, (acc_dk, acc_dv), rows, rows.in_bounds, False, config)
            if config.has_content:
                content_bias.combine(program, split, rows, True, config)


@triton.jit
def _band_program(program, tile, config: tl.constexpr):
    pointers, problem = program.pointers, program.problem
    dilation = dilation_of(program, config)
    if has_band_rows(program, tile, dilation, config):
        rows = band_rows(program, tile, dilation, True, config)
        target = content_bias.band_target(program, rows, True, config)
        keys, state = _prologue(program, rows, False, config)
        if config.has_globals and not config.has_global_qkv:
            state = _from_global_rows(state, program, keys, rows, target, config)
        for member in tl.range(problem.heads_per_program, disable_licm=True):
            here = Program(pointers, problem, program.sizes, program.batch, program.head + member)
            context = keys, _queries(here, False, config), target
            state = loop_over_band(_step, state, context, here, rows, dilation, True, config)
        wanted = rows.in_bounds & ~is_global(program, rows.position, config)
        _epilogue(program, state, rows, wanted, False, config)

        if config.has_global_qkv:
            keys, state = _prologue(program, rows, True, config)
            state = _from_global_rows(state, program, keys, rows, target, config)
            _epilogue(program, state, rows, rows.in_bounds, True, config)


@triton.jit
def key_kernel(pointers, problem, config: tl.constexpr):
    sizes, batch, head, index = locate(problem)
    program = Program(pointers, problem, sizes, batch, head)
    if index >= sizes.max_splits:
        _band_program(program, index - sizes.max_splits, config)
    elif config.has_globals:
        _split_program(program, index, config)
