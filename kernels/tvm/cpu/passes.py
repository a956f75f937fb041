"""The host's side: one fused launch, or two if global rows have their own keys."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from lfattn.core.band import Product, tile_count
from lfattn.core.call import QKV, Call, Gradients, Result, Upstream
from lfattn.core.layout import empty_heads, readable
from lfattn.core.mask_tables import Globals, Tokens
from lfattn.kernels.tvm.cpu import launch, library, pages, threads
from lfattn.kernels.tvm.cpu.interface import (
    BAND_TILE,
    GLOBAL,
    HIDDEN,
    ORDINARY,
    ContentGradients,
    ContentInputs,
    Inputs,
)

_NO_KINDS, _NO_TABLE = launch.empty(2, torch.uint8), launch.empty(2, torch.int64)
_NO_BIAS, _NO_ROWS, _NO_PARTIAL = launch.empty(2), launch.empty(3), launch.empty(4)


def prepare(call: Call, backward: bool) -> None:
    threads.parallel_for()
    _kernel("backward" if backward else "forward", call)
    if call.masks.global_attention_mask is not None:
        library.kernel("merge", call.qkv.query.dtype)
        if backward and call.content:
            library.kernel("merge", _stored(call.content.by_query))


def prepare_product(product: Product) -> None:
    threads.parallel_for()
    library.kernel(product.mode, product.a.dtype)


def multiply(product: Product) -> None:
    mode, band, a, b, out, scale = product
    batch, heads, length, _ = b.shape
    tiles = tile_count(length, band.dilation, BAND_TILE)
    arguments = (readable(a), readable(b), out, *band, scale, tiles)
    work = b.numel() * band.columns // 2
    launch.run_tasks(library.kernel(mode, a.dtype), arguments, batch * heads * tiles, work)


def forward(call: Call) -> Result:
    heads = call.qkv.query.shape[1]
    kernel, tokens = _kernel("forward", call), Tokens.of(call.masks)
    inputs = _inputs(call, tokens, heads, backward=False)
    content = _content(call) or ()
    out, lse = result = call.empty_result()
    pages.prefer_huge(out)
    if tokens.globals is None:
        launch.run(kernel, inputs, (out, lse, _NO_PARTIAL, _NO_ROWS, *content), heads)
        return result

    shape = (launch.batch_splits(inputs), heads, tokens.globals.positions.shape[1])
    partial_out, partial_lse = lse.new_zeros(*shape, out.shape[3]), lse.new_full(shape, -math.inf)
    for each in _launches(call, inputs):
        launch.run(kernel, each, (out, lse, partial_out, partial_lse, *content), heads)
    _merge(inputs, out, partial_out, lse, partial_lse)
    return result


def backward(call: Call, upstream: Upstream) -> Gradients:
    kv_heads = call.qkv.key.shape[1]
    kernel, tokens = _kernel("backward", call), Tokens.of(call.masks)
    (out, lse), grad_out, grad_lse, wants_bias = upstream
    given = [readable(x) for x in (out, grad_out, lse)]
    given.append(_NO_ROWS if grad_lse is None else readable(grad_lse))
    inputs = _inputs(call, tokens, kv_heads, backward=True)
    batch_splits = launch.batch_splits(inputs)
    partial_bias = lse.new_zeros(batch_splits, *inputs.bias.shape) if wants_bias else _NO_ROWS
    grads = QKV(*map(_empty_gradient, call.qkv))
    global_grads = call.global_qkv and QKV(*map(_empty_gradient, call.global_qkv))
    # The kernel writes all but these.
    for unwritten in global_grads[: 1 if tokens.globals else 3] if global_grads else ():
        unwritten.zero_()

    def partial(like: Tensor) -> Any:
        """For each split, its part of the global tokens' gradient."""
        if tokens.globals is None:
            return _NO_PARTIAL
        count = tokens.globals.positions.shape[1]
        return lse.new_zeros(batch_splits, like.shape[1], count, like.shape[3])

    # Each gradient in which global tokens have partial sums, and those sums.
    merged = [(x, partial(x)) for x in ((global_grads or grads).query, grads.key, grads.value)]
    rest = [*(x for _, x in merged), partial_bias]
    content_grads = None
    if content := _content(call):
        by_query, by_key = map(_empty_gradient, (content.by_query, content.by_key))
        content_grads = by_query, by_key
        outputs = ContentGradients(by_query, by_key, partial(by_query), partial(by_key))
        merged += [(by_query, outputs.partial_by_query), (by_key, outputs.partial_by_key)]
        rest += [*content, *outputs]

    launches = _launches(call, inputs) if tokens.globals else [inputs]
    for each, target in zip(launches, (grads, global_grads or grads), strict=False):
        launch.run(kernel, each, (*given, *target, *rest), kv_heads)
    if tokens.globals:
        for grad, sums in merged:
            _merge(inputs, grad, sums, _NO_ROWS, _NO_ROWS)
    grad_bias = partial_bias.sum(0) if wants_bias else None
    return Gradients(grads, global_grads, grad_bias, content_grads)


def _empty_gradient(like: Tensor) -> Tensor:
    return pages.prefer_huge(empty_heads(like))


def _kernel(name: str, call: Call) -> library.Kernel:
    content_dtype = call.content and _stored(call.content.by_query)
    return library.kernel(name, call.qkv.query.dtype, content_dtype)


def _stored(side: Tensor) -> torch.dtype:
    """The dtype in which the kernel reads a `ContentBias`, which need not be the query's."""
    return torch.float32 if side.dtype == torch.float64 else side.dtype


def _content(call: Call) -> ContentInputs | None:
    if call.content is None:
        return None
    by_query, by_key = (readable(x.to(_stored(x))) for x in call.content.sides)
    return ContentInputs(by_query, by_key, readable(call.content.buckets))


def _merge(inputs: Inputs, target: Tensor, partial: Tensor, lse: Any, partial_lse: Any) -> None:
    arguments = (target, partial, lse, partial_lse, inputs.global_rank, inputs.global_positions)
    tasks = target.shape[0] * target.shape[1]
    launch.run_tasks(library.kernel("merge", target.dtype), arguments, tasks, partial.numel())


def _inputs(call: Call, tokens: Tokens, task_heads: int, backward: bool) -> Inputs:
    batch, heads, length, _ = call.qkv.query.shape
    pattern, found, dropout = call.pattern, tokens.globals, call.dropout
    kinds, documents = _kinds(tokens), tokens.documents
    max_splits = _max_splits(length, batch * task_heads, found)
    query, key, value = map(readable, call.qkv)
    return Inputs(
        query=query,
        key=key,
        value=value,
        dilation=_dilation(pattern.per_head(heads)),
        token_kind=_NO_KINDS if kinds is None else readable(kinds),
        document_first=readable(documents.first) if documents else _NO_TABLE,
        document_last=readable(documents.last) if documents else _NO_TABLE,
        global_rank=readable(found.rank) if found else _NO_TABLE,
        global_positions=readable(found.positions) if found else _NO_TABLE,
        bias=_NO_BIAS if call.bias is None else readable(call.bias.float()),
        left=pattern.left,
        right=pattern.right,
        causal=int(pattern.causal),
        block=pattern.block,
        scale=call.score_scale,
        softcap=call.softcap or 0.0,
        has_dropout=int(dropout is not None),
        seed=int(dropout.seed) if dropout else 0,
        first_example=dropout.first_example if dropout else 0,
        first_head=dropout.first_head if dropout else 0,
        first_token=dropout.first_token if dropout else 0,
        dropout_threshold=dropout.threshold if dropout else 0,
        dropout_scale=dropout.gain if dropout else 1.0,
        row_kinds=ORDINARY,
        split_length=launch.split_length(call, batch * task_heads, backward, max_splits),
    )


def _kinds(tokens: Tokens) -> Tensor | None:
    """None if all are ordinary."""
    kinds = None if tokens.keys is None else tokens.keys.to(torch.uint8)
    if kinds is not None and tokens.keys is not tokens.real:
        is_hidden = kinds == 0 if tokens.real is None else tokens.real > kinds
        kinds.masked_fill_(is_hidden, HIDDEN)
    if tokens.globals is None:
        return kinds
    return tokens.globals.mask.to(torch.uint8).add_(1 if kinds is None else kinds)


def _launches(call: Call, inputs: Inputs) -> list[Inputs]:
    """For a call with global tokens."""
    if call.global_qkv is None:
        return [inputs._replace(row_kinds=ORDINARY | GLOBAL)]
    query, key, value = map(readable, call.global_qkv)
    return [inputs, inputs._replace(query=query, key=key, value=value, row_kinds=GLOBAL)]


def _max_splits(length: int, heads: int, found: Globals | None) -> int:
    """Each split keeps a partial result for every global token, and these must stay small."""
    if found is None:
        return length
    return max(length // (8 * found.positions.shape[1]), -(-torch.get_num_threads() // heads))


@functools.lru_cache(maxsize=256)
def _dilation(per_head: tuple[int, ...]) -> Tensor:
    return torch.tensor(per_head, dtype=torch.int64, device="cpu")
