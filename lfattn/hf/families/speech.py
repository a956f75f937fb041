"""Speech encoders' position biases, each as the query's half of a `ContentBias`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lfattn.hf.attention import projections
from lfattn.hf.attention.patched_layer import Bias, Weights
from lfattn.hf.attention.projections import split_heads
from lfattn.hf.families import deberta
from lfattn.hf.families.own_attention import merged_attention
from lfattn.hf.forward import waveforms
from lfattn.hf.surgery.subclass import Inputs, Stock
from lfattn.hf.tokens.call import running_call
from lfattn.ops.offset_bias import BiasByHead, OffsetBias, by_query


def wavlm(module: Any, inputs: Inputs, stock: Stock) -> tuple[Tensor, Weights, Tensor]:
    """T5's bias, times a gate for each query. The first layer hands its table on."""
    hidden, table = inputs["hidden_states"], inputs.get("position_bias")
    every = torch.arange(module.num_buckets, device=hidden.device)
    table = module.rel_attn_embed(every).T if table is None else table
    gates = module.gru_rel_pos_linear(split_heads(hidden, module.num_heads))
    first, second = gates.unflatten(3, (2, 4)).sum(4).sigmoid().chunk(2, 3)
    gate = first * (second * module.gru_rel_pos_const - 1) + 2

    offset = torch.arange(-module.max_distance, module.max_distance + 1, device=hidden.device)
    exact, distance = module.num_buckets // 4, offset.abs()
    growth = (distance.clamp(min=1) / exact).log() / math.log(module.max_distance / exact)
    side = module.num_buckets // 2
    coarse = (exact + growth * (side - exact)).long().clamp(max=side - 1)
    buckets = distance.where(distance < exact, coarse) + (offset > 0) * side

    bias = BiasByHead(lambda heads: by_query(gate[:, heads] * table[heads, None], buckets))
    qkv, mask = projections.project(module, hidden), key_mask(module, inputs, stock)
    out, weights = merged_attention(module, inputs, *qkv, position_bias=bias, mask=mask)
    if isinstance(weights, Tensor):
        weights = weights.mean(1, keepdim=True).expand_as(weights)  # as stock gives them
    return module.out_proj(out), weights, table


def conformer(module: Any, inputs: Inputs, _: Stock) -> tuple[Tensor, Weights]:
    hidden, positions = inputs["hidden_states"], inputs.get("relative_position_embeddings")
    kind, heads, turned = module.position_embeddings_type, module.num_heads, hidden
    if kind == "rotary":  # which it applies before the projections
        parts = hidden.unflatten(2, (heads, -1))
        (low, high), (cos, sin) = parts.chunk(2, 3), inputs["relative_position_embeddings"][:, :, 0]
        turned = (parts * cos + torch.cat([-high, low], 3) * sin).flatten(2)
    projected = module.linear_q(turned), module.linear_k(turned), module.linear_v(hidden)
    query, key, value = (split_heads(x, heads) for x in projected)
    bias: Bias = None
    if kind == "relative" and positions is not None:
        bias = _by_offset(query + module.pos_bias_v[:, None], module.linear_pos, positions)
        query = query + module.pos_bias_u[:, None].to(query.dtype)
    elif kind == "relative_key":
        left, right = module.left_max_position_embeddings, module.right_max_position_embeddings
        rows = module.distance_embedding(torch.arange(left + right + 1, device=hidden.device))
        offset = torch.arange(-max(left, right), max(left, right) + 1, device=hidden.device)
        terms = query @ (rows.to(query.dtype).T * query.shape[3] ** -0.5)
        bias = by_query(terms, offset.clamp(-left, right) + left)
    mask = inputs.get("attention_mask")
    out, weights = merged_attention(
        module, inputs, query, key, value, position_bias=bias, mask=mask
    )
    return module.linear_out(out), weights


def parakeet(module: Any, inputs: Inputs, _: Stock) -> tuple[Tensor, Weights]:
    query, key, value = projections.project(module, inputs["hidden_states"])
    positions = inputs["position_embeddings"]
    bias = _by_offset(query + module.bias_v[:, None], module.relative_k_proj, positions)
    query = query + module.bias_u[:, None].to(query.dtype)
    mask = inputs.get("attention_mask")
    out, weights = merged_attention(
        module, inputs, query, key, value, position_bias=bias, mask=mask
    )
    return module.o_proj(out), weights


def run_parakeet(encoder: Any, inputs: Inputs, stock: Stock) -> object:
    """Stock would make the mask N x N. So it gets none, and the two below hand it on."""
    if (mask := inputs.get("attention_mask")) is None:
        return stock.run(inputs)
    lengths, padded = mask.sum(1), mask.shape[1]
    for layer in (x for x in encoder.subsampling.modules() if isinstance(x, nn.Conv2d)):
        more = 2 * int(layer.padding[0]) - layer.kernel_size[0] + layer.stride[0]
        lengths, padded = (lengths + more) // layer.stride[0], (padded + more) // layer.stride[0]
    real = torch.arange(padded, device=mask.device) < lengths[:, None]
    result = stock.run(inputs | {"attention_mask": None, "lfattn_real": real, "return_dict": True})
    if inputs.get("output_attention_mask", True):
        result = type(result)(**dict(result), attention_mask=real.int())
    return result if inputs.get("return_dict", encoder.config.return_dict) else result.to_tuple()


def parakeet_subsampling(module: nn.Module, inputs: Inputs, stock: Stock) -> object:
    if (call := running_call()) is not None and not call.is_foreign:
        inputs["attention_mask"] = call.inputs.get("attention_mask")
    return waveforms.subsampled(module, inputs, stock.run)


def parakeet_block(module: nn.Module, inputs: Inputs, stock: Stock) -> object:
    if (real := inputs.pop("lfattn_real", None)) is not None:
        inputs["attention_mask"] = real[:, None, None]
    return stock.run(inputs)


def sew_d(module: Any, inputs: Inputs, stock: Stock) -> object:
    """In releases where it takes `output_attentions`, it returns a pair only if that is set."""
    pair = deberta.second_version(module, inputs, stock)
    is_bare = "output_attentions" in stock.signature.names and not inputs.get("output_attentions")
    return pair[0] if is_bare else pair


def key_mask(module: nn.Module, inputs: Inputs, _: Stock) -> Tensor | None:
    """As attention takes it. It also stands in for SEW-D's mask over pairs of frames."""
    mask: Tensor | None = inputs.get("attention_mask")
    return None if mask is None else (mask == 1)[:, None, None]


def _by_offset(query: Tensor, linear: nn.Module, positions: Tensor) -> OffsetBias:
    """Transformer-XL's bias. `positions` has a row for each offset from 1 - N to N - 1."""
    heads, length, size = query.shape[1:]

    def within(reach: int) -> BiasByHead:
        rows = torch.arange(length - 1 - reach, length + reach, device=query.device)
        keys = split_heads(linear(positions.index_select(1, rows)), heads) * size**-0.5
        return BiasByHead(lambda x: by_query(query[:, x] @ keys[:, x].mT, rows - rows[:1]))

    return OffsetBias(within)
