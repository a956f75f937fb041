"""Loads and stores of tiles of tokens."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Head(NamedTuple):
    """One head of one example: (N, D)."""

    pointer: Any
    token_stride: Any


@triton.jit
def head_of(view, batch, head):
    pointer = view.pointer + batch * view.batch_stride + head.to(tl.int64) * view.head_stride
    return Head(pointer, view.token_stride)


@triton.jit
def zero_tile(tokens: tl.constexpr, padded_head_dim: tl.constexpr):
    return tl.zeros((tokens, padded_head_dim), tl.float32)


@triton.jit
def _addresses(head, position, padded_head_dim: tl.constexpr):
    tile = head.pointer + position.to(tl.int64) * head.token_stride
    return tile[:, None] + tl.arange(0, padded_head_dim)[None, :]


@triton.jit
def load_tile(head, position, valid, head_dim: tl.constexpr, padded_head_dim: tl.constexpr):
    """(tokens, padded_head_dim): zeros past `head_dim` and where not `valid`, if that is given."""
    addresses = _addresses(head, position, padded_head_dim)
    in_bounds = (tl.arange(0, padded_head_dim) < head_dim)[None, :]
    if valid is not None:
        tile = tl.load(addresses, valid[:, None] & in_bounds, 0.0)
    elif head_dim < padded_head_dim:
        tile = tl.load(addresses, in_bounds, 0.0)
    else:
        tile = tl.load(addresses)
    return tile


@triton.jit
def store_tile(head, position, wanted, tile, head_dim: tl.constexpr):
    padded_head_dim: tl.constexpr = tile.shape[1]
    mask = wanted[:, None] & (tl.arange(0, padded_head_dim) < head_dim)[None, :]
    tl.store(
        _addresses(head, position, padded_head_dim), tile.to(head.pointer.dtype.element_ty), mask
    )
