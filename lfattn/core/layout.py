"""How (B, H, N, D) tensors lie in memory."""

from collections.abc import Sequence

import torch
from torch import Tensor


def empty_heads(like: Tensor, width: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """A dense (B, H, N, width) tensor, stored as (B, N, H, width) if `like` is.

    A model's projections come that way, and merging the heads is then a view.
    """
    shape = (*like.shape[:3], like.shape[3] if width is None else width)
    return like.new_empty_strided(shape, head_strides(like, shape), dtype=dtype)


def laid_out_as(x: Tensor, like: Tensor) -> Tensor:
    """`x` with the dtype and the order of axes of `like`, which compiled graphs rely on."""
    strides = head_strides(like, x.shape)
    if x.dtype == like.dtype and x.stride() == strides:
        return x
    return x.new_empty_strided(x.shape, strides, dtype=like.dtype).copy_(x)


def readable(x: Tensor) -> Tensor:
    """`x` as kernels read it, with a last stride of 1. Copied only if it has to be."""
    x = x.resolve_neg() if x.is_neg() else x
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def is_wrapped(x: Tensor) -> bool:
    """By torch.func, so that it has no memory of its own, and `vmap` may have batched it."""
    return torch.func.debug_unwrap(x, recurse=False) is not x


def head_strides(like: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    _, heads, length, width = shape
    if like.stride(1) < like.stride(2):
        return (length * heads * width, width, heads * width, 1)
    return (heads * length * width, length * width, width, 1)
