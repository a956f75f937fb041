"""Attention one piece at a time, in plain PyTorch: for `chunks`, `composition` and sharding."""

import math
from collections.abc import Iterable
from typing import NamedTuple, cast

import torch
from torch import Tensor

from lfattn.backends.common import bias as bias_table
from lfattn.backends.common import fused
from lfattn.backends.common.partition import Chunks, Piece
from lfattn.core.call import QKV, Call, ContentBias, Gradients, Result, Upstream
from lfattn.core.layout import empty_heads


def forward(call: Call, pieces: Iterable[Piece], fuses: bool = False) -> Result:
    call = _readied(call)
    if fuses:
        special = call.global_qkv and fused.readied(call.global_qkv)
        call = call._replace(qkv=fused.readied(call.qkv), global_qkv=special)
    out, lse = call.empty_result()
    result = Result(torch.zeros_like(out, dtype=call.accumulate_dtype), lse.fill_(-math.inf))
    for piece in pieces:
        (_add_fused if fuses else add_to_result)(call, piece, result)
    return result


def backward(
    call: Call, upstream: Upstream, pieces: Iterable[Piece], fuses: bool = False
) -> Gradients:
    call, real = _readied(call), call.masks.attention_mask
    grad_lse = upstream.grad_lse
    upstream = upstream._replace(
        grad_out=_zeroed(upstream.grad_out, real),
        grad_lse=None if grad_lse is None else _zeroed(grad_lse[..., None], real)[..., 0],
    )

    def zeros(qkv: QKV) -> QKV:
        return QKV(*(empty_heads(x, dtype=call.accumulate_dtype).zero_() for x in qkv))

    grads = Gradients(zeros(call.qkv), call.global_qkv and zeros(call.global_qkv))
    if upstream.wants_bias and call.bias is not None:
        grads = grads._replace(bias=torch.zeros_like(call.bias, dtype=call.accumulate_dtype))
    if call.content is not None:
        sides = (torch.zeros_like(x, dtype=call.accumulate_dtype) for x in call.content.sides)
        grads = grads._replace(content=tuple(sides))
    for piece in pieces:
        (_add_fused_gradients if fuses else add_to_gradients)(call, piece, upstream, grads)
    return grads


def _readied(call: Call) -> Call:
    """With zeros for what no score may read, and a content bias that pieces can index flat."""
    real, keys = call.masks.attention_mask, call.masks.real_keys

    def readied(qkv: QKV) -> QKV:
        return QKV(_zeroed(qkv.query, real), _zeroed(qkv.key, keys), _zeroed(qkv.value, keys))

    return call._replace(
        qkv=readied(call.qkv),
        global_qkv=call.global_qkv and readied(call.global_qkv),
        content=call.content and ContentBias(*(x.contiguous() for x in call.content)),
    )


def _zeroed(x: Tensor, live: Tensor | None) -> Tensor:
    """A weight of zero would not hide a NaN."""
    return x if live is None else x.where(live.bool()[:, None, :, None], 0)


class _Scored(NamedTuple):
    qkv: QKV
    scores: Tensor  # (B, H, rows, columns), -inf where not allowed
    capped: Tensor | None  # tanh(s / softcap)
    dropout: Tensor | None  # each weight's factor


def _take(call: Call, piece: Piece) -> QKV:
    """The piece's tokens, with a key and a value for each query head."""
    source = (call.global_qkv if piece.global_rows else None) or call.qkv
    query = piece.rows.take(source.query[:, piece.heads.query])
    key, value = (piece.keys.take(x[:, piece.heads.key]) for x in (source.key, source.value))
    group = query.shape[1] // key.shape[1]
    if group > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    return QKV(query, key, value)


def _content_places(call: Call, piece: Piece) -> tuple[Tensor, ...]:
    if call.content is None:
        return ()
    places = bias_table.content_places(call.content, piece.i, piece.j, piece.stored_at)
    return tuple(x.flatten(1, 3) for x in places)


def _score(call: Call, piece: Piece) -> _Scored:
    dtype, heads = call.accumulate_dtype, piece.heads
    query, key, value = _take(call, piece)
    scores, capped, dropout = piece.product("scores", query, key, call.score_scale), None, None
    if call.softcap is not None:
        capped = scores.div_(call.softcap).tanh_()
        scores = capped * call.softcap
    if call.bias is not None:
        scores += bias_table.lookup(call.bias[heads.query].to(dtype), piece.offset).transpose(0, 1)
    for side, places in zip(
        call.content.sides if call.content else (), _content_places(call, piece), strict=True
    ):
        scores += bias_table.content_lookup(side[:, heads.query], places)
    if call.dropout is not None:
        b = torch.arange(len(query), device=query.device).view(-1, 1, 1, 1, 1)
        h = torch.arange(heads.query.start, heads.query.stop, device=query.device).view(-1, 1, 1, 1)
        kept = call.dropout.keep(b, h, piece.i, piece.j).flatten(2, 3)
        dropout = kept.to(dtype).mul_(call.dropout.gain)
    by_chunk = piece.by_chunk(scores)
    torch.where(piece.allowed, by_chunk, scores.new_full((), -math.inf), out=by_chunk)
    return _Scored(QKV(query, key, value), scores, capped, dropout)


def add_to_result(call: Call, piece: Piece, result: Result) -> None:
    """Fold one piece into the softmax that its rows have so far."""
    qkv, scores, _, dropout = _score(call, piece)
    out, lse = result.out[:, piece.heads.query], result.lse[:, piece.heads.query, :, None]
    old_lse = piece.rows.take(lse, -math.inf)
    row_max = torch.maximum(scores.amax(3, keepdim=True), old_lse)
    row_max = row_max.where(row_max != -math.inf, 0)
    weights, old_weight = _exp(scores.sub_(row_max)), (old_lse - row_max).exp()
    row_sum = weights.sum(3, keepdim=True) + old_weight
    if dropout is not None:
        weights *= dropout
    merged = piece.product("context", weights, qkv.value).addcmul_(piece.rows.take(out), old_weight)
    piece.rows.put(out, merged.div_(row_sum.where(row_sum != 0, 1)))
    piece.rows.put(lse, row_max + row_sum.log())


def _add_fused(call: Call, piece: Piece, result: Result) -> None:
    chunks, rows = cast(Chunks, piece.product), piece.rows
    new_out, new_lse = fused.attend(_take(call, piece), chunks, piece.allowed, call.score_scale)
    out, lse = result.out[:, piece.heads.query], result.lse[:, piece.heads.query, :, None]
    new_lse = new_lse[..., None]
    if not piece.is_first:
        old_lse = rows.take(lse)
        share = (new_lse - old_lse).sigmoid_().nan_to_num_()  # which is 0 if neither has a key
        new_out = rows.take(out).lerp_(new_out.to(out.dtype), share)
        new_lse = old_lse.logaddexp(new_lse)
    rows.put(out, new_out)
    rows.put(lse, new_lse)


def _add_fused_gradients(call: Call, piece: Piece, upstream: Upstream, grads: Gradients) -> None:
    out, lse, grad_out = (
        piece.rows.take(x[:, piece.heads.query])
        for x in (upstream.result.out, upstream.result.lse[..., None], upstream.grad_out)
    )
    qkv, chunks, result = _take(call, piece), cast(Chunks, piece.product), Result(out, lse[..., 0])
    found = fused.differentiate(qkv, chunks, piece.allowed, call.score_scale, result, grad_out)
    _add_gradients(piece, found, grads)


def add_to_gradients(call: Call, piece: Piece, upstream: Upstream, grads: Gradients) -> None:
    qkv, scores, capped, dropout = _score(call, piece)
    heads, rows = piece.heads, piece.rows

    def of_rows(x: Tensor) -> Tensor:
        return rows.take(x[:, heads.query]).to(scores.dtype)

    lse, grad_out = of_rows(upstream.result.lse[..., None]), of_rows(upstream.grad_out)
    weights = _exp(scores.sub_(lse.where(lse != -math.inf, 0)))
    delta = (grad_out * of_rows(upstream.result.out)).sum(3, keepdim=True)
    if upstream.grad_lse is not None:
        delta -= of_rows(upstream.grad_lse[..., None])

    grad_weights = piece.product("scores", grad_out, qkv.value)
    if dropout is not None:
        grad_weights *= dropout
    grad_scores = grad_weights.sub_(delta).mul_(weights)
    if dropout is not None:
        weights *= dropout
    if grads.bias is not None:
        offset = piece.offset
        per_offset = grad_scores.sum(0, keepdim=True) if len(offset) == 1 else grad_scores
        bias_table.accumulate(grads.bias[heads.query], offset, per_offset.transpose(0, 1))
    for side, places in zip(grads.content or (), _content_places(call, piece), strict=True):
        bias_table.content_accumulate(side[:, heads.query], places, grad_scores)
    if capped is not None:
        grad_scores *= 1 - capped.square_()

    found = QKV(
        piece.product("context", grad_scores, qkv.key, call.score_scale),
        piece.product("transposed", grad_scores, qkv.query, call.score_scale),
        piece.product("transposed", weights, grad_out),
    )
    _add_gradients(piece, found, grads)


def _add_gradients(piece: Piece, found: QKV, grads: Gradients) -> None:
    heads, target = piece.heads, (grads.global_qkv if piece.global_rows else None) or grads.qkv
    piece.rows.add(target.query[:, heads.query], found.query.to(target.query.dtype))
    key_heads = heads.key.stop - heads.key.start
    for total, grad in ((target.key, found.key), (target.value, found.value)):
        grad = grad.to(total.dtype)
        if grad.shape[1] > key_heads:
            grad = grad.unflatten(1, (key_heads, -1)).sum(2)
        piece.keys.add(total[:, heads.key], grad)


def _exp(x: Tensor) -> Tensor:
    """In place. On the CPU, `exp` takes a slow path for -inf and `exp2` does not."""
    return x.mul_(math.log2(math.e)).exp2_() if x.is_cpu else x.exp_()
