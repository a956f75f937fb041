"""Reading the bias table, and summing its gradient in an order that repeats."""

import torch
from torch import Tensor

from lfattn.core.call import ContentBias


def columns(bias: Tensor, offset: Tensor) -> Tensor:
    """The table's column for each offset `j - i`."""
    reach = bias.shape[-1] // 2
    return offset.clamp(-reach, reach) + reach


def lookup(bias: Tensor, offset: Tensor) -> Tensor:
    """(H, *offset.shape). On each device, takes the one form whose backward uses no atomics."""
    index = columns(bias, offset)
    if bias.is_cpu:
        return bias.index_select(1, index.flatten()).view(len(bias), *index.shape)
    return bias[:, index]


def accumulate(table: Tensor, offset: Tensor, grad: Tensor) -> None:
    """Add `grad`, shaped like `lookup`'s result, into the table's gradient."""
    index, grad = columns(table, offset).flatten(), grad.flatten(1)
    if table.is_cpu:
        table.index_add_(1, index, grad)
    else:
        heads = torch.arange(len(table), device=table.device)[:, None]
        table.index_put_((heads, index), grad, accumulate=True)


def content_places(
    content: ContentBias, i: Tensor, j: Tensor, stored_at: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Where each pair's terms lie in `by_query` and `by_key`, their last two dimensions flat.

    `i` and `j` broadcast together.
    """
    length, width = content.by_key.shape[2:]
    column = content.buckets[columns(content.buckets, j - i)]
    i, j = stored_at or (i, j)
    return i * width + column, j.clamp(0, length - 1) * width + column


def content_lookup(side: Tensor, places: Tensor) -> Tensor:
    """(B, H, rows, columns)"""
    flat, shape = side.flatten(2), (*side.shape[:2], *places.shape[1:])
    if side.is_cpu:
        return flat.gather(2, _for_each_head(side, places)).view(shape)
    return flat[_indices(side, places)].view(shape)


def content_accumulate(total: Tensor, places: Tensor, grad: Tensor) -> None:
    flat = total.view(*total.shape[:2], -1)
    if total.is_cpu:
        flat.scatter_add_(2, _for_each_head(total, places), grad.flatten(2))
    else:
        flat.index_put_(_indices(total, places), grad.flatten(2), accumulate=True)


def _for_each_head(like: Tensor, places: Tensor) -> Tensor:
    return places.flatten(1)[:, None].expand(*like.shape[:2], -1)


def _indices(like: Tensor, places: Tensor) -> tuple[Tensor, ...]:
    batch, head = (torch.arange(n, device=like.device) for n in like.shape[:2])
    return batch[:, None, None], head[:, None], places.flatten(1)[:, None]
