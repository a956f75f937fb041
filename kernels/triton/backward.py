"""Launches the backward's two kernels."""

import torch
from torch import Tensor

from lfattn.call import QKV, Call, Gradients, Upstream
from lfattn.kernels.triton import bias_gradient
from lfattn.kernels.triton.backward_key import key_kernel
from lfattn.kernels.triton.backward_query import Given, query_kernel
from lfattn.kernels.triton.launch import Launcher, view
from lfattn.layout import empty_heads


def backward(call: Call, upstream: Upstream) -> Gradients:
    launcher = Launcher(call)
    batch, heads, seqlen, head_dim = call.qkv.query.shape
    key_heads = call.qkv.key.shape[1]
    (out, lse), grad_out, grad_lse, wants_bias = upstream

    # A program's query heads must share their residues. If a group's don't, each goes alone.
    heads_per_program, dilations = heads // key_heads, call.pattern.per_head(heads)
    if any(
        dilation != dilations[head - head % heads_per_program]
        for head, dilation in enumerate(dilations)
    ):
        heads_per_program = 1

    def allocate(qkv: QKV) -> QKV:
        if heads_per_program * key_heads == heads:
            return QKV(*map(empty_heads, qkv))
        apart = (empty_heads(qkv.query, x.shape[3], torch.float32) for x in qkv[1:])
        return QKV(empty_heads(qkv.query), *apart)

    def gather(grads: QKV) -> QKV:
        if heads_per_program * key_heads == heads:
            return grads
        return QKV(grads.query, *(x.unflatten(1, (key_heads, -1)).sum(2) for x in grads[1:]))

    grads = allocate(call.qkv)
    special = allocate(call.global_qkv) if call.global_qkv and launcher.has_global_qkv else None
    statistics = lse.new_empty(batch, heads, 3, seqlen)
    bins = bias_gradient.empty_bins(call.bias) if wants_bias and call.bias is not None else None
    given = Given(
        view(out), view(grad_out), _flat(lse), None if grad_lse is None else _flat(grad_lse)
    )

    tiles = launcher.tiles("backward_query")
    targets = (view(grads.query), special and view(special.query), statistics, bins)
    launcher.run(
        query_kernel, tiles, heads, given, *targets, launcher.partials(tiles, heads, head_dim)
    )

    tiles = launcher.tiles("backward_key")
    pairs = [qkv and (view(qkv.key), view(qkv.value)) for qkv in (grads, special)]
    partials = tuple(
        launcher.partials(tiles, heads // heads_per_program, n)
        for n in (head_dim, launcher.head_dim_v)
    )
    launcher.run(
        key_kernel,
        tiles,
        heads // heads_per_program,
        given.grad_out,
        statistics,
        heads_per_program,
        *pairs,
        partials,
    )

    if special is not None:
        special = gather(special)
    elif call.global_qkv is not None:
        special = QKV(*(empty_heads(x).zero_() for x in call.global_qkv))
    return Gradients(gather(grads), special, None if bins is None else bias_gradient.summed(bins))


def _flat(x: Tensor) -> Tensor:
    return x.resolve_neg().contiguous()
