"""Where a program's heads lie, and loads and stores of their tiles."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Head(NamedTuple):
    """One head of one example: (N, D)."""

    pointer: Any
    token_stride: Any


class Heads(NamedTuple):
    query: Any
    key: Any
    value: Any


@triton.jit
def head_of(pointer, strides, batch, head):
    batch_stride, head_stride, token_stride = strides.batch, strides.head, strides.token
    if strides.is_doubled is not None:
        batch_stride, head_stride = batch_stride >> 1, head_stride >> 1
        token_stride >>= 1
    return Head(pointer + batch * batch_stride + head.to(tl.int64) * head_stride, token_stride)


@triton.jit
def input_heads(program, for_global_rows: tl.constexpr):
    p, s, batch = program.pointers, program.problem.strides, program.batch
    key_head = program.head // program.sizes.group_size
    if for_global_rows and p.global_query is not None:
        query = head_of(p.global_query, s.global_query, batch, program.head)
        key = head_of(p.global_key, s.global_key, batch, key_head)
        value = head_of(p.global_value, s.global_value, batch, key_head)
    else:
        query = head_of(p.query, s.query, batch, program.head)
        key = head_of(p.key, s.key, batch, key_head)
        value = head_of(p.value, s.value, batch, key_head)
    return Heads(query, key, value)


@triton.jit
def gradient_heads(program, for_global_rows: tl.constexpr):
    """The keys' and values' gradients have a head for each `heads_per_program` query heads."""
    p, s, batch = program.pointers, program.problem.strides, program.batch
    key_head = program.head // program.problem.heads_per_program
    if for_global_rows and p.global_query is not None:
        query = head_of(p.grad_global_query, s.grad_global_query, batch, program.head)
        key = head_of(p.grad_global_key, s.grad_global_key, batch, key_head)
        value = head_of(p.grad_global_value, s.grad_global_value, batch, key_head)
    else:
        query = head_of(p.grad_query, s.grad_query, batch, program.head)
        key = head_of(p.grad_key, s.grad_key, batch, key_head)
        value = head_of(p.grad_value, s.grad_value, batch, key_head)
    return Heads(query, key, value)


@triton.jit
def first_row(program):
    """Of the program's head, in a contiguous (B, H, N) tensor."""
    return (program.batch * program.sizes.num_heads + program.head) * program.sizes.seqlen


@triton.jit
def zero_tile(tokens: tl.constexpr, dim: tl.constexpr):
    return tl.zeros((tokens, dim), tl.float32)


@triton.jit
def _addresses(head, position, padded_dim: tl.constexpr, config: tl.constexpr):
    if config.has_long_heads:  # otherwise not, since it costs the forward 6% on an H100
        position = position.to(tl.int64)
    first_token = head.pointer + tl.arange(0, padded_dim)
    return first_token[None, :] + (position * head.token_stride)[:, None]


@triton.jit
def _load(head, tokens, dim: tl.constexpr, padded_dim: tl.constexpr, config: tl.constexpr):
    addresses = _addresses(head, tokens.position, padded_dim, config)
    in_bounds = (tl.arange(0, padded_dim) < dim)[None, :]
    if tokens.valid is not None:
        tile = tl.load(addresses, tokens.valid[:, None] & in_bounds, 0.0)
    elif dim < padded_dim:
        tile = tl.load(addresses, in_bounds, 0.0)
    else:
        tile = tl.load(addresses)
    return tile


@triton.jit
def load_qk(head, tokens, config: tl.constexpr):
    """(tokens, padded_head_dim) for `Rows` or a `ColumnTile`. 0 past `head_dim`, or if invalid."""
    return _load(head, tokens, config.head_dim, config.padded_head_dim, config)


@triton.jit
def load_v(head, tokens, config: tl.constexpr):
    """The same for values, outputs and their gradients."""
    return _load(head, tokens, config.head_dim_v, config.padded_head_dim_v, config)


@triton.jit
def store_tile(head, rows, wanted, tile, dim: tl.constexpr, config: tl.constexpr):
    """Rows that are `wanted` but not valid get zeros."""
    padded_dim: tl.constexpr = tile.shape[1]
    tile = tl.where(rows.valid[:, None], tile, 0.0).to(head.pointer.dtype.element_ty)
    mask = wanted[:, None] & (tl.arange(0, padded_dim) < dim)[None, :]
    tl.store(_addresses(head, rows.position, padded_dim, config), tile, mask)
