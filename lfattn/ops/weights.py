"""The op with its attention weights kept. The output is made from them, so they get gradients."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lfattn.backends import dense
from lfattn.core.call import Call
from lfattn.core.checks import check_call
from lfattn.ops.diagonal import diagonal_mm
from lfattn.ops.global_rows import Slots, most_in_an_example, row_weights


class Banded(NamedTuple):
    """Longformer's layout. G is the most global tokens in any example."""

    local: Tensor  # (B, H, N, G + band): on the global keys, then on the band's other keys
    of_globals: Tensor  # (B, H, N, G): column g has the weights of the g-th global token's row
    is_used: Tensor  # (B, G)


class Copies(NamedTuple):
    """A call's M tokens as copies of N, for which the weights are then given."""

    source: Tensor  # (B, M): the token that each is a copy of
    kept: Tensor  # (B, N): the copy whose row counts as the token's
    is_kept: Tensor  # (B, M)


def with_square(call: Call, copies: Copies | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the log-sum-exp, and the (B, H, N, N) weights after dropout."""
    check_call(call)
    batch, heads, length, _ = call.qkv.query.shape
    length = length if copies is None else copies.kept.shape[1]
    _check_size(batch, heads, length, length, "Pass fewer or shorter inputs")
    is_global = dense.tokens(call).is_global[:, None, :, None]
    seen = dense.allowed(call)
    weights, lse = dense.weights(call, call.qkv, seen)
    if call.global_qkv is not None:
        special, special_lse = dense.weights(call, call.global_qkv, seen)
        weights, lse = special.where(is_global, weights), special_lse.where(is_global[..., 0], lse)
    shown = weights = weights.to(call.qkv.query.dtype)
    if copies is not None:
        weights, shown = _merged(weights, copies, copies.source[:, None], length, copies.is_kept)
    out = weights @ _values(call, call.qkv.value)
    if call.global_qkv is not None:
        out = (weights @ _values(call, call.global_qkv.value)).where(is_global, out)
    return out, lse, shown


def with_band(call: Call, copies: Copies | None = None) -> tuple[Tensor, Banded]:
    """In linear memory. For calls with no bias, cap, causality, key mask or shared key heads."""
    check_call(call)
    (query, key, value), pattern = call.qkv, call.pattern
    left, right, dilation, block = pattern.left, pattern.right, pattern.dilation, pattern.block
    batch, heads, length, _ = query.shape
    if block > 1:
        raise ValueError(
            f"output_attentions=True gives this model's weights as a band, which block={block} "
            "is not. Patch it with block=1."
        )
    if left + right >= length:
        _check_size(batch, heads, length, left + right + 1, "Patch it with a narrower window")
    real, _, is_global, document = dense.tokens(call)
    masks = call.masks._replace(global_attention_mask=is_global)
    rows = Slots.of(masks, most_in_an_example(masks))
    count, device = rows.positions.shape[1], query.device

    def at_globals(x: Tensor) -> Tensor:
        return x.take_along_dim(rows.positions[:, None, :, None], 2)

    i = torch.arange(length, device=device)[:, None]
    steps = torch.tensor(dilation, device=device)[:, None, None]
    j = i + torch.arange(-left, right + 1, device=device) * steps  # (1 or H, N, band)
    inside = j.clamp(0, length - 1)
    in_band = (j == inside) & (real & ~is_global)[:, inside]
    keys = [rows.positions[:, None, None], inside[None]]
    seen = [rows.is_used[:, None, None], in_band]
    keys, seen = (
        [x.expand(batch, len(dilation), length, -1) for x in parts] for parts in (keys, seen)
    )
    columns = torch.cat(keys, 3)
    same = document.gather(1, columns.flatten(1)).view_as(columns) == document[:, None, :, None]
    asks = (real & ~is_global)[:, None, :, None]

    query, key, value = (x.where(real[:, None, :, None], 0) for x in (query, key, value))
    query = query * call.score_scale
    band = diagonal_mm(query, key, (left, right), mode="scores", dilation=dilation)
    scores = torch.cat([query @ at_globals(key).mT, band], 3).to(call.accumulate_dtype)
    weights = scores.where((torch.cat(seen, 3) & same) | ~asks, -math.inf).softmax(3).where(asks, 0)
    if call.dropout is not None:
        b = torch.arange(batch, device=device)[:, None, None, None]
        h = torch.arange(heads, device=device)[:, None, None]
        weights = weights * call.dropout.keep(b, h, i, columns) * call.dropout.gain
    shown = local = weights.to(query.dtype)
    if copies is not None:  # which need a dilation of 1
        source, slots = copies.source.to(device), torch.arange(local.shape[3], device=device)
        in_band = (source[:, inside[0]] - source[..., None] + left).clamp(0, left + right) + count
        merged = torch.cat([slots[:count].expand(batch, length, -1), in_band], 2)
        local, shown = _merged(local, copies, merged, len(slots), copies.is_kept)
    out = local[..., :count] @ at_globals(value)
    out = out + diagonal_mm(
        local[..., count:], value, (left, right), mode="context", dilation=dilation
    )

    query, key, value = call.global_qkv or call.qkv
    products = (at_globals(query) * call.score_scale) @ key.mT
    of_globals = row_weights(call, rows, products).where(rows.is_used[:, None, :, None], 0).mT
    shown_of_globals = of_globals
    if copies is not None:
        slots = torch.arange(count, device=device)[None, None]
        of_globals, shown_of_globals = _merged(of_globals, copies, slots, count, None)
    out = rows.put(out, of_globals.mT @ _values(call, value))
    return out, Banded(shown, shown_of_globals, rows.is_used)


def _merged(
    weights: Tensor, copies: Copies, columns: Tensor, width: int, counts: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Adds up the rows of a token's copies, or of those that `counts` marks, at `columns`.

    Returns the weights, as they were but now made from that sum, and the sum.
    """
    (batch, heads, *_), length, device = weights.shape, copies.kept.shape[1], weights.device
    cells = copies.source.to(device)[..., None] * width + columns.to(device)
    cells = cells.flatten(1)[:, None].expand(-1, heads, -1)
    counted = weights if counts is None else weights * counts.to(device)[:, None, :, None]
    total = weights.new_zeros(batch, heads, length * width)
    total = total.scatter_add(2, cells, counted.flatten(2))
    shown = total.view(batch, heads, length, width).clone()
    # Exactly 1. The gradient that passes through `shown` is taken back through `total`.
    is_large = total > torch.finfo(total.dtype).tiny
    ratio = shown.flatten(2).where(is_large, 1) / total.where(is_large, 1)
    return weights * ratio.gather(2, cells).view_as(weights), shown


def _values(call: Call, value: Tensor) -> Tensor:
    """One for each query head, and zero at padding: a weight of zero would not hide a NaN."""
    value = value.where(dense.tokens(call).is_key[:, None, :, None], 0)
    return value.repeat_interleave(call.qkv.query.shape[1] // value.shape[1], 1)


def _check_size(batch: int, heads: int, length: int, columns: int, fix: str) -> None:
    if batch * heads * length * columns > dense.MAX_SCORES:
        raise ValueError(
            f"output_attentions=True would hold {batch} x {heads} x {length} x {columns} weights "
            f"for each layer, over the limit of {dense.MAX_SCORES}. {fix}."
        )
