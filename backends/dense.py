"""Masked dense attention: the specification of the op, as code."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lfattn.backends.common import bias as bias_table
from lfattn.backends.common.capture import refuse_capture_of_buckets
from lfattn.core.call import QKV, Call, ContentBias, Gradients, Result, Upstream
from lfattn.core.dispatch import gradients_within_op
from lfattn.core.errors import BackendError
from lfattn.core.nested import tensors_in, with_tensors

MAX_SCORES = 2**28  # 1 GiB in float32, of which the backward holds about ten


class Tokens(NamedTuple):
    real: Tensor  # (B, N) bool
    is_key: Tensor  # (B, N) bool: real, and not hidden by `key_mask`
    is_global: Tensor  # (B, N) bool
    document: Tensor  # (B, N): its number


def allowed(call: Call) -> Tensor:
    """(B, H, N, N): whether query i sees key j."""
    _, heads, length, _ = call.qkv.query.shape
    device = call.qkv.query.device
    left, right, dilation, causal, block = call.pattern.clamped(length)
    i = torch.arange(length, device=device)[:, None]
    j = torch.arange(length, device=device)

    if block == 1:
        # A CUDA graph couldn't capture a copy from the host.
        d = torch.stack([j.new_full((1, 1), x) for x in dilation])
        band = ((j - i) % d == 0) & (-left * d <= j - i) & (j - i <= right * d)
    else:
        start = i - i % block
        band = (start - left <= j) & (j <= start + block - 1 + right)

    real, is_key, is_global, document = (x[:, None] for x in tokens(call))
    seen = band | is_global[:, :, i] | is_global[:, :, None, j]
    seen = seen & real[:, :, i] & is_key[:, :, None, j]
    seen = seen & (document[:, :, i] == document[:, :, None, j])
    if causal:
        seen = seen & (j <= i)
    return seen.expand(-1, heads, -1, -1)


def attend(call: Call) -> Result:
    """The op in differentiable PyTorch, in the accumulation dtype."""
    seen = allowed(call)
    if call.global_qkv is None:
        return _attend_with(call, call.qkv, seen)
    is_global = tokens(call).is_global[:, None, :]
    ordinary = _attend_with(call, call.qkv, seen & ~is_global[..., None])
    special = _attend_with(call, call.global_qkv, seen & is_global[..., None])
    return Result(
        torch.where(is_global[..., None], special.out, ordinary.out),
        torch.where(is_global, special.lse, ordinary.lse),
    )


def _attend_with(call: Call, qkv: QKV, seen: Tensor) -> Result:
    probabilities, lse = weights(call, qkv, seen)
    out = probabilities @ _answers(call, qkv.value, seen)
    return Result(out.where((lse != -math.inf)[..., None], 0), lse)


def weights(call: Call, qkv: QKV, seen: Tensor) -> tuple[Tensor, Tensor]:
    """The (B, H, N, N) weights after dropout, and each row's log-sum-exp."""
    batch, heads, length, _ = qkv.query.shape
    device, dtype = qkv.query.device, call.accumulate_dtype
    i = torch.arange(length, device=device)[:, None]
    j = torch.arange(length, device=device)

    query = qkv.query.to(dtype).where(seen.any(3)[..., None], 0)
    scores = call.score_scale * query @ _answers(call, qkv.key, seen).mT
    if call.softcap is not None:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    if call.bias is not None:
        scores = scores + bias_table.lookup(call.bias.to(dtype), j - i)
    if call.content is not None:
        places = bias_table.content_places(call.content, i[None], j[None, None])
        for side, at in zip(call.content.sides, places, strict=True):
            scores = scores + bias_table.content_lookup(side.to(dtype), at)
    scores = scores.where(seen, -math.inf)

    has_keys = (scores != -math.inf).any(3, keepdim=True)
    scores = scores.where(has_keys, 0)
    found = scores.softmax(3).where(has_keys, 0)
    if call.dropout is not None:
        b = torch.arange(batch, device=device)[:, None, None, None]
        h = torch.arange(heads, device=device)[:, None, None]
        found = found * call.dropout.keep(b, h, i, j) * call.dropout.gain
    return found, scores.logsumexp(3).where(has_keys[..., 0], -math.inf)


def _answers(call: Call, x: Tensor, seen: Tensor) -> Tensor:
    """Keys or values for each query head. A weight of zero would not hide an unseen token's NaN."""
    x = x.to(call.accumulate_dtype).repeat_interleave(seen.shape[1] // x.shape[1], 1)
    return x.where(seen.any(2)[..., None], 0)


def tokens(call: Call) -> Tokens:
    batch, _, length, _ = call.qkv.query.shape
    ones = torch.ones(batch, length, dtype=torch.bool, device=call.qkv.query.device)
    masks = call.masks
    real, is_key = (ones if x is None else x != 0 for x in (masks.attention_mask, masks.real_keys))
    is_global = ~ones if masks.global_attention_mask is None else masks.global_attention_mask != 0
    ids = ones if masks.segment_ids is None else masks.segment_ids
    document = (ids != torch.cat([ids[:, :1], ids[:, :-1]], 1)).cumsum(1)
    return Tokens(real, is_key, is_global & is_key, document)


def prepare(call: Call, backward: bool) -> None:
    refuse_capture_of_buckets("dense", call)
    batch, heads, length, _ = call.qkv.query.shape
    if batch * heads * length**2 > MAX_SCORES:
        raise BackendError(
            f"The dense backend would hold {batch} x {heads} x {length} x {length} scores, over "
            f"its limit of {MAX_SCORES}. Use LFATTN_BACKEND=auto, whose memory is linear."
        )


def forward(call: Call) -> Result:
    return attend(call)


def backward(call: Call, upstream: Upstream) -> Gradients:
    bias = call.bias if upstream.wants_bias else None
    wanted = Gradients(call.qkv, call.global_qkv, bias, call.content and call.content.sides)

    def attend_to(*leaves: Tensor) -> Result:
        qkv, global_qkv, bias, sides = with_tensors(wanted, leaves)
        bias = call.bias if bias is None else bias
        content = call.content and ContentBias._make((*(sides or ()), call.content.buckets))
        return attend(call._replace(qkv=qkv, global_qkv=global_qkv, bias=bias, content=content))

    (_, lse), grad_out, grad_lse, _ = upstream
    grads = [grad_out.to(lse.dtype), torch.zeros_like(lse) if grad_lse is None else grad_lse]
    return with_tensors(wanted, gradients_within_op(attend_to, [*tensors_in(wanted)], grads))
