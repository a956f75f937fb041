"""Forwards for attention classes that don't go through transformers' interface."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lfattn.core.call import QKV
from lfattn.hf.attention import projections
from lfattn.hf.attention.interface import attend
from lfattn.hf.attention.patched_layer import Bias, Weights
from lfattn.hf.attention.projections import head_count, split_heads
from lfattn.hf.surgery.subclass import Inputs, Stock
from lfattn.hf.tokens.call import given_call
from lfattn.ops.global_rows import Linears

if TYPE_CHECKING:
    from transformers.models.ibert.modeling_ibert import IBertSelfAttention
    from transformers.models.lilt.modeling_lilt import LiltSelfAttention
    from transformers.models.prophetnet.modeling_prophetnet import ProphetNetAttention
    from transformers.models.roformer.modeling_roformer import RoFormerSelfAttention
    from transformers.models.squeezebert.modeling_squeezebert import SqueezeBertSelfAttention

_OUTPUTS = ("out_proj", "out_lin", "o")


def merged_attention(
    module: nn.Module,
    inputs: Inputs,
    *qkv: Tensor,
    scaling: float | None = None,
    position_bias: Bias = None,
    mask: Tensor | None = None,
    global_qkv: QKV | Linears | None = None,
) -> tuple[Tensor, Weights]:
    """(B, N, H * D), with the module's own dropout. `inputs` are those of its `forward`."""
    dropout = getattr(module, "attention_dropout", getattr(module, "dropout", 0.0))
    share: Any = dropout
    if isinstance(dropout, nn.Module):
        share = dropout.p if hasattr(dropout, "p") else dropout.drop_prob
    query, key, value = qkv
    out, weights = attend(
        module,
        query,
        key,
        value,
        mask,
        scaling=scaling,
        dropout=share if module.training else 0.0,
        position_bias=position_bias,
        lfattn_global_qkv=global_qkv,
        lfattn_call=given_call(inputs),
    )
    return out.flatten(2), weights


def self_attention(
    module: nn.Module,
    inputs: Inputs,
    hidden: Tensor,
    scaling: float | None = None,
    bias: Bias = None,
) -> tuple[Tensor, Weights]:
    has_global = projections.has_global(module)
    global_qkv = projections.for_global_rows(module, hidden) if has_global else None
    qkv = projections.project(module, hidden)
    out, weights = merged_attention(
        module, inputs, *qkv, scaling=scaling, position_bias=bias, global_qkv=global_qkv
    )
    for name in _OUTPUTS:
        out = getattr(module, name)(out) if hasattr(module, name) else out
    return out, weights


def plain(module: nn.Module, inputs: Inputs, stock: Stock) -> tuple[Tensor, Weights]:
    hidden = inputs[stock.signature.names[0]]
    return self_attention(module, inputs, hidden, bias=inputs.get("position_bias"))


def time_first(module: nn.Module, inputs: Inputs, _: Stock) -> tuple[Tensor, Weights]:
    out, weights = self_attention(module, inputs, inputs["query"].transpose(0, 1))
    return out.transpose(0, 1), weights


def prophetnet(module: ProphetNetAttention, inputs: Inputs, _: Stock) -> tuple[Tensor, Weights]:
    out, weights = self_attention(module, inputs, inputs["hidden_states"])
    return nn.functional.dropout(out, module.dropout, module.training), weights


def roformer(module: RoFormerSelfAttention, inputs: Inputs, _: Stock) -> tuple[Tensor, Weights]:
    qkv = projections.project(module, inputs["hidden_states"])
    turned = 3 if module.rotary_value else 2
    qkv[:turned] = module.apply_rotary_position_embeddings(inputs["sinusoidal_pos"], *qkv[:turned])
    return merged_attention(module, inputs, *qkv)


def squeezebert(module: SqueezeBertSelfAttention, inputs: Inputs, _: Stock) -> dict[str, Weights]:
    """Channels come before tokens."""
    parts = (x(inputs["hidden_states"]).mT for x in (module.query, module.key, module.value))
    qkv = (split_heads(x, head_count(module)) for x in parts)
    out, weights = merged_attention(module, inputs, *qkv)
    return {"context_layer": out.mT, "attention_score": weights}


def ibert(
    module: IBertSelfAttention, inputs: Inputs, _: Stock
) -> tuple[tuple[Tensor, Weights], tuple[None, None]]:
    """Out of its integer mode, every scaling factor is None."""
    parts = (x(inputs["hidden_states"])[0] for x in (module.query, module.key, module.value))
    qkv = (split_heads(x, head_count(module)) for x in parts)
    return merged_attention(module, inputs, *qkv), (None, None)


def lilt(module: LiltSelfAttention, inputs: Inputs, _: Stock) -> tuple[Tensor, Tensor, Weights]:
    """Text and layout add their scores, which is one product of the two joined."""
    heads = head_count(module)
    text = projections.project(module, inputs["hidden_states"])
    linears = (module.layout_query, module.layout_key, module.layout_value)
    layout = [split_heads(x(inputs["layout_inputs"]), heads) for x in linears]
    query = torch.cat([x[0] * x[0].shape[3] ** -0.5 for x in (text, layout)], 3)
    key = torch.cat([text[1], layout[1]], 3)
    (first, weights), (second, _weights) = (
        merged_attention(module, inputs, query, key, x[2], scaling=1.0) for x in (text, layout)
    )
    return first, second, weights
