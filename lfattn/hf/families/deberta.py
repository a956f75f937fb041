"""DeBERTa's disentangled attention as a `ContentBias`, in place of the stock N x N tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from lfattn.core.call import ContentBias
from lfattn.hf.attention import projections
from lfattn.hf.attention.patched_layer import Weights
from lfattn.hf.attention.projections import head_count, split_heads
from lfattn.hf.families.own_attention import merged_attention
from lfattn.hf.surgery.subclass import Inputs, Stock
from lfattn.hf.tokens.call import EncoderCall, running_call

if TYPE_CHECKING:
    from transformers.models.deberta.modeling_deberta import DisentangledSelfAttention as Attention1
    from transformers.models.deberta_v2.modeling_deberta_v2 import (
        DisentangledSelfAttention as Attention2,
    )


def the_call(module: nn.Module, inputs: Inputs, _: Stock) -> EncoderCall | None:
    """In place of its masks and offsets over pairs of tokens, which go to each layer."""
    return running_call()


def second_version(module: Attention2, inputs: Inputs, _: Stock) -> tuple[Tensor, Weights]:
    qkv = projections.project(module, inputs["hidden_states"])
    terms = sum(kind in module.pos_att_type for kind in ("c2p", "p2c"))
    shared = module.share_att_key
    linears = ("key_proj", "query_proj") if shared else ("pos_key_proj", "pos_query_proj")
    span = module.pos_ebd_size if module.relative_attention else 0
    return _disentangled(module, inputs, qkv, terms, linears, span)


def first_version(module: Attention1, inputs: Inputs, _: Stock) -> tuple[Tensor, Weights]:
    heads = head_count(module)
    query, key, value = split_heads(module.in_proj(inputs["hidden_states"]), heads).chunk(3, 3)
    qkv = [query + module.q_bias.view(heads, 1, -1), key, value + module.v_bias.view(heads, 1, -1)]
    span = module.max_relative_positions if module.relative_attention else 0
    linears = ("pos_proj", "pos_q_proj")
    return _disentangled(module, inputs, qkv, len(module.pos_att_type), linears, span)


def _disentangled(
    module: Attention1 | Attention2,
    inputs: Inputs,
    qkv: list[Tensor],
    terms: int,
    linears: tuple[str, str],
    span: int,
) -> tuple[Tensor, Weights]:
    """DeBERTa adds each query's and each key's product with the embedding of their offset."""
    scale = (qkv[0].shape[3] * (1 + terms)) ** -0.5
    mask = inputs.get("attention_mask")
    if span == 0 or terms == 0:
        return merged_attention(module, inputs, *qkv, scaling=scale, mask=mask)
    embeddings = module.pos_dropout(inputs["rel_embeddings"])[None, : 2 * span]
    sides = []
    for kind, x, name in zip(("c2p", "p2c"), qkv, linears, strict=False):
        if kind in module.pos_att_type:
            sides.append(
                x @ (split_heads(getattr(module, name)(embeddings), x.shape[1]) * scale).mT
            )
        else:
            sides.append(x.new_zeros(()).expand(*x.shape[:3], 2 * span))
    reach = 2 * max(module.max_relative_positions, span)  # well past where the buckets end
    bucket = torch.arange(reach, -reach - 1, -1, device=embeddings.device)  # theirs count i - j
    if (count := getattr(module, "position_buckets", 0)) > 0:
        from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

        bucket = make_log_bucket_position(bucket, count, module.max_relative_positions)
    bias = ContentBias(sides[0], sides[1], (bucket.long() + span).clamp(0, 2 * span - 1))
    return merged_attention(module, inputs, *qkv, scaling=scale, position_bias=bias, mask=mask)
