"""lfattn's backends and their peers. Each does its set-up first, outside the timing."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

import lfattn
from benchmarks import cudnn_band
from benchmarks.workload import Attention, Workload


class Contender(NamedTuple):
    name: str  # variants of one peer share it, and the fastest counts
    build: Callable[[Workload], Attention]
    backend: str = "auto"
    spared_globals: bool = False  # it can't do them, so it is timed on the band alone
    trains_on_cpu: bool = True

    def task(self, workload: Workload) -> Workload:
        return workload.but(globals=0) if self.spared_globals else workload


def ours(backend: str) -> Contender:
    return Contender(f"lfattn {backend}", _lfattn, backend)


def _lfattn(w: Workload) -> Attention:
    position = w.positions()
    return functools.partial(
        lfattn.sliding_window,
        window=w.window,
        dilation=w.dilation,
        block=w.block,
        dropout_p=w.dropout_p,
        bias=_bias(w),
        attention_mask=position < w.length - w.padding if w.padding else None,
        global_attention_mask=position < w.globals if w.globals else None,
        segment_ids=position // w.document if w.document else None,
    )


def _bias(w: Workload) -> Tensor | lfattn.ContentBias | None:
    if not w.content_bias:
        return torch.randn(w.heads, 257, device=w.device, requires_grad=True) if w.bias else None
    from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

    shape = (2, w.batch, w.heads, w.length, 512)
    by_query, by_key = torch.randn(shape, device=w.device, dtype=w.torch_dtype)
    bucket = make_log_bucket_position(torch.arange(1024, -1025, -1, device=w.device), 256, 512)
    columns = (bucket.long() + 256).clamp(0, 511)
    return lfattn.ContentBias(by_query.requires_grad_(), by_key.requires_grad_(), columns)


def _additive(seen: Tensor, w: Workload) -> Tensor:
    return torch.zeros_like(seen, dtype=w.torch_dtype).masked_fill_(~seen, -math.inf)


def _dense_sdpa(w: Workload) -> Attention:
    position = w.positions()[0].int()
    mask = _additive(w.sees(position[:, None], position), w)
    return functools.partial(functional.scaled_dot_product_attention, attn_mask=mask)


def _blocked_sdpa(w: Workload, rows: int) -> Attention:
    """One SDPA call over blocks of queries, each with an overlapping view of its keys."""
    rows = min(max(rows, w.block), w.length)
    if w.length % rows or rows % w.block or w.dilation > 1:
        raise NotImplementedError("needs whole blocks and no dilation")
    reach = w.window // 2
    i = w.positions()[0].view(-1, rows, 1)
    j = i[:, :1] - reach + torch.arange(rows + 2 * reach, device=w.device)
    mask = _additive(w.sees(i, j) & (j >= 0) & (j < w.length), w)[None]

    def spans(x: Tensor) -> Tensor:
        padded = functional.pad(x, (0, 0, reach, reach)).flatten(0, 1)
        return padded.unfold(1, rows + 2 * reach, rows).mT

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        blocks = query.flatten(0, 1).unflatten(1, (-1, rows))
        out = functional.scaled_dot_product_attention(blocks, spans(key), spans(value), mask)
        return out.reshape(query.shape)

    return attend


def _looped_sdpa(w: Workload, rows: int) -> Attention:
    """An SDPA call for each block of queries, which copies no keys."""
    position, reach = w.positions()[0], w.window // 2 * w.dilation
    if rows % w.block:
        raise NotImplementedError("needs whole blocks")
    steps = []
    for start in range(0, w.length, rows):
        i, j = slice(start, start + rows), slice(max(start - reach, 0), start + rows + reach)
        steps.append((i, j, _additive(w.sees(position[i, None], position[j]), w)))

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        sdpa = functional.scaled_dot_product_attention
        parts = [sdpa(query[:, :, i], key[:, :, j], value[:, :, j], mask) for i, j, mask in steps]
        return torch.cat(parts, 2)

    return attend


def _flex(w: Workload, block: int = 128) -> Attention:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def sees(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return w.sees(i, j)

    mask = create_block_mask(sees, None, None, w.length, w.length, w.device, BLOCK_SIZE=block)
    tiles, mode = None, None
    if block < 128 and w.device == "cuda":
        # Its default tiles are wider than such a block. On an H100 the backward then has no
        # configuration left, whatever is asked for, unless autotuning supplies more.
        tiles = {f"BLOCK_{x}": block for x in ("M", "N", "M1", "N1", "M2", "N2")}
        tiles, mode = tiles | {"num_warps": 4, "num_stages": 3}, "max-autotune-no-cudagraphs"
    compiled: Any = torch.compile(flex_attention, dynamic=False, fullgraph=True, mode=mode)
    return functools.partial(compiled, block_mask=mask, kernel_options=tiles)


def _flash(w: Workload) -> Attention:
    from torch.nn.attention.varlen import varlen_attn

    if w.globals or w.dilation > 1 or w.block > 1 or w.dtype == "float32":
        raise NotImplementedError("needs half precision and a plain band")
    borders = w.length * torch.arange(w.batch + 1, device=w.device, dtype=torch.int32)
    sides = (w.window // 2, w.window // 2)

    def attend(*qkv: Tensor) -> Tensor:
        query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in qkv)
        out = varlen_attn(
            query, key, value, borders, borders, w.length, w.length, window_size=sides
        )
        return cast(Tensor, out).view(w.batch, w.length, w.heads, w.size).transpose(1, 2)

    return attend


class _Given(nn.Module):
    """Stands in for a projection, so that only attention is timed."""

    value: Tensor

    def forward(self, _: Tensor) -> Tensor:
        return self.value


def _longformer(w: Workload) -> Attention:
    from transformers import LongformerConfig
    from transformers.models.longformer.modeling_longformer import LongformerSelfAttention

    if w.dilation > 1 or w.block > 1 or w.length % w.window:
        raise NotImplementedError("needs whole windows, and no dilation or blocks")
    config: Any = LongformerConfig()
    config.update(
        {
            "hidden_size": w.heads * w.size,
            "num_attention_heads": w.heads,
            "attention_window": [w.window],
        }
    )
    layer: Any = LongformerSelfAttention(config, 0).eval()
    layer.query, layer.query_global = _Given(), nn.Identity()
    layer.key = layer.key_global = _Given()
    layer.value = layer.value_global = _Given()
    is_global = w.positions() < w.globals
    mask, padding = is_global.to(w.torch_dtype), torch.zeros_like(is_global)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        hidden, keys, values = (x.permute(2, 0, 1, 3).flatten(2) for x in (query, key, value))
        layer.query.value = hidden.clone()  # the layer scales it in place
        layer.key.value, layer.value.value = keys, values
        out: Tensor = layer(hidden.transpose(0, 1), mask, padding, is_global, w.globals > 0)[0]
        for given in (layer.query, layer.key, layer.value):
            del given.value
        return out.view(w.batch, w.length, w.heads, w.size).transpose(1, 2)

    return attend


PLAIN_SDPA = Contender("plain SDPA", lambda w: functional.scaled_dot_product_attention)
DENSE_SDPA = Contender("SDPA with a dense mask", _dense_sdpa)
FLEX = Contender("compiled FlexAttention", _flex, trains_on_cpu=False)
FLEX_64 = FLEX._replace(build=functools.partial(_flex, block=64))
CUDNN = Contender("cuDNN's windowed attention", cudnn_band.build)
FLASH = Contender("torch's windowed flash", _flash)
LONGFORMER = Contender("transformers' Longformer", _longformer)
BLOCKED_SDPA = [
    Contender("blocked SDPA", functools.partial(build, rows=rows), spared_globals=True)
    for build, sizes in ((_blocked_sdpa, (32, 64, 128, 256)), (_looped_sdpa, (64, 256)))
    for rows in sizes
]
