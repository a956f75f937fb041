"""The rows of a few global tokens in plain PyTorch, with their own projections folded away.

For a global query q, `q . (Wk x_j)` is `(Wk' q) . x_j`, and a weighted sum of `Wv x_j` is `Wv`
times that sum of the `x_j`. So no other token needs projecting.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from lfattn.backends.common import bias as bias_table
from lfattn.core.call import QKV, Call, Masks
from lfattn.core.dispatch import gradients_within_op
from lfattn.core.dropout import Dropout
from lfattn.core.mask_tables import globals_first
from lfattn.core.pattern import Pattern
from lfattn.ops.functional import compute


class Linears(NamedTuple):
    """A `global_qkv` that is yet to be computed. Each list is for query, key and value."""

    hidden: Tensor  # (B, N, E)
    weights: list[Tensor]  # (H * D, E)
    biases: list[Tensor]  # (H * D,)

    def project(self, heads: int) -> QKV:
        parts = (linear(self.hidden, w, b) for w, b in zip(self.weights, self.biases, strict=True))
        return QKV(*[x.unflatten(2, (heads, -1)).transpose(1, 2) for x in parts])

    def to(self, dtype: torch.dtype) -> "Linears":
        weights, biases = ([x.to(dtype) for x in xs] for xs in (self.weights, self.biases))
        return Linears(self.hidden.to(dtype), weights, biases)


class Slots(NamedTuple):
    """A fixed number of slots for each example's global tokens."""

    positions: Tensor  # (B, G), all different
    is_used: Tensor  # (B, G)

    @staticmethod
    def of(masks: Masks, count: int) -> "Slots":
        mask = real_globals(masks)
        positions = globals_first(mask, mask.cumsum(1))[:, :count]
        return Slots(positions, mask.gather(1, positions))

    def put(self, out: Tensor, rows: Tensor) -> Tensor:
        """`out`, (B, H, N, D), with the used slots of `rows`, (B, H, G, D), in their places."""
        index = self.positions[:, None, :, None].expand_as(rows)
        rows = torch.where(self.is_used[:, None, :, None], rows, out.gather(2, index))
        # In (B, N, H, D), so that merging the heads still copies nothing.
        return (
            out.transpose(1, 2)
            .scatter(1, index.transpose(1, 2), rows.transpose(1, 2))
            .transpose(1, 2)
        )


def real_globals(masks: Masks) -> Tensor:
    real, is_global = masks.attention_mask, masks.global_attention_mask
    assert is_global is not None
    return is_global.bool() if real is None else is_global.bool() & real.bool()


def most_in_an_example(masks: Masks) -> int:
    """Reads the device."""
    counts = real_globals(masks).sum(1)
    return int(counts.max()) if len(counts) > 0 else 0


def fold_limit(query: Tensor) -> int:
    """Up to this many, the fold has fewer FLOPs, and its scores are no larger than the queries."""
    return query.shape[3]


def row_weights(call: Call, rows: Slots, products: Tensor) -> Tensor:
    """From `scale * q . k` to weights after dropout, both (B, H, G, N)."""
    batch, heads, _, length = products.shape
    device, real, segment_ids = products.device, call.masks.attention_mask, call.masks.segment_ids
    i, j = rows.positions[:, :, None], torch.arange(length, device=device)
    scores = products.to(call.accumulate_dtype)
    if call.softcap is not None:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    if call.bias is not None:
        scores = scores + bias_table.lookup(call.bias.to(scores.dtype), j - i).transpose(0, 1)

    seen = j <= i if call.pattern.causal else None
    if real is not None:
        seen = _both(seen, real.bool()[:, None])
    if segment_ids is not None:
        document = (segment_ids != segment_ids.roll(1, 1)).cumsum(1)
        seen = _both(seen, document.gather(1, rows.positions)[:, :, None] == document[:, None])
    if seen is not None:  # an unused slot sees all, since a row of nothing would be NaN
        scores = scores.where((seen | ~rows.is_used[:, :, None])[:, None], -math.inf)
    weights = scores.softmax(3)
    if call.dropout is not None:
        b = torch.arange(batch, device=device)[:, None, None, None]
        h = torch.arange(heads, device=device)[:, None, None]
        weights = weights * call.dropout.keep(b, h, i[:, None], j) * call.dropout.gain
    return weights.to(products.dtype)


def _both(seen: Tensor | None, more: Tensor) -> Tensor:
    return more if seen is None else seen & more


def fold(call: Call, out: Tensor, linears: Linears, count: int) -> Tensor:
    """`out` is the call's result without `global_qkv`. No example has over `count` globals."""
    batch, heads, length, _ = out.shape
    hidden, (wq, wk, wv), (bq, bk, bv) = linears.to(out.dtype)
    # At least one slot, so that the weights get gradients on a rank with no global token.
    rows = Slots.of(call.masks, max(count, 1))
    if call.masks.attention_mask is not None:  # a weight of zero would not hide a NaN
        hidden = hidden.where(call.masks.attention_mask.bool()[:, :, None], 0)
    own = hidden.gather(1, rows.positions[:, :, None].expand(-1, -1, hidden.shape[2]))
    query = (linear(own, wq, bq) * call.score_scale).unflatten(2, (heads, -1))  # (B, G, H, D)
    folded = torch.einsum("bghd,hde->bhge", query, wk.unflatten(0, (heads, -1)))
    products = (folded.flatten(1, 2) @ hidden.mT).view(batch, heads, query.shape[1], length)
    constant = (query * bk.view(heads, -1)).sum(3).mT[..., None]
    weights = row_weights(call, rows, products + constant.to(products.dtype))
    mixed = (weights.flatten(1, 2) @ hidden).view_as(folded)
    values = torch.einsum("bhge,hde->bhgd", mixed, wv.unflatten(0, (heads, -1)))
    values = values + weights.sum(3, keepdim=True) * bv.view(heads, 1, -1)
    return rows.put(out, values.to(out.dtype))


def fold_if_few(call: Call, out: Tensor, linears: Linears) -> Tensor:
    """For compiled code, which can't branch on the number of global tokens. An op can."""
    hidden, weights, biases = linears.to(out.dtype)
    tables = [] if call.bias is None else [call.bias]
    p, seed = (0.0, None) if call.dropout is None else (call.dropout.p, call.dropout.seed)
    options = (call.pattern.causal, call.score_scale, call.softcap, p)
    masks = call.masks.attention_mask, call.masks.global_attention_mask, call.masks.segment_ids
    found: Tensor = _op([out, hidden, *weights, *biases, *tables], *masks, seed, *options)
    return found


def _by_count(
    inputs: list[Tensor],
    real: Tensor | None,
    is_global: Tensor,
    segment_ids: Tensor | None,
    seed: Tensor | None,
    causal: bool,
    scale: float,
    softcap: float | None,
    dropout_p: float,
) -> Tensor:
    out, hidden, wq, wk, wv, bq, bk, bv, *tables = inputs
    linears, masks = (
        Linears(hidden, [wq, wk, wv], [bq, bk, bv]),
        Masks(real, is_global, segment_ids),
    )
    call = Call(
        QKV(out, out, out),
        Pattern(0, 0, causal=causal),
        masks,
        bias=tables[0] if tables else None,
        scale=scale,
        softcap=softcap,
        dropout=None if seed is None else Dropout(dropout_p, seed),
    )
    if (count := most_in_an_example(masks)) <= fold_limit(out):
        found = fold(call, out, linears, count)
    else:
        rows, _ = compute(call._replace(qkv=linears.project(out.shape[1])))
        found = torch.where(real_globals(masks)[:, None, :, None], rows, out)
    return _like(found, out)


def _like(x: Tensor, like: Tensor) -> Tensor:
    """Compiled graphs rely on the strides that the fake op gave."""
    wanted = torch.empty_like(like, device="meta").stride()
    return x if x.stride() == wanted else torch.empty_like(like).copy_(x)


def _gradients(grad: Tensor, inputs: list[Tensor], *rest: Any) -> list[Tensor]:
    found = gradients_within_op(lambda *xs: [_by_count([*xs], *rest)], inputs, [grad])
    return [_like(each, x) for each, x in zip(found, inputs, strict=True)]


_SIGNATURE = (
    "Tensor[] inputs, Tensor? real, Tensor is_global, Tensor? segment_ids, Tensor? seed, "
    "bool causal, float scale, float? softcap, float dropout_p"
)
_op = torch.library.custom_op(
    "lfattn::_global_rows", _by_count, mutates_args=(), schema=f"({_SIGNATURE}) -> Tensor"
)
_backward_op = torch.library.custom_op(
    "lfattn::_global_rows_backward",
    _gradients,
    mutates_args=(),
    schema=f"(Tensor grad, {_SIGNATURE}) -> Tensor[]",
)
_op.register_fake(lambda inputs, *_: torch.empty_like(inputs[0]))
_backward_op.register_fake(lambda grad, inputs, *_: [torch.empty_like(x) for x in inputs])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    differentiable, real, is_global, segment_ids, seed, *ctx.options = inputs
    ctx.save_for_backward(*differentiable, real, is_global, segment_ids, seed)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[list[Tensor] | None, ...]:
    *inputs, real, is_global, segment_ids, seed = ctx.saved_tensors
    rest = (real, is_global, segment_ids, seed, *ctx.options)
    return _backward_op(grad, inputs, *rest), *(None for _ in rest)


_op.register_autograd(_differentiate, setup_context=_save)
