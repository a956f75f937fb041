"""T5's and MPNet's position biases as the op's tables, in place of the stock N x N tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lfattn.core.first_use import shielded
from lfattn.hf.attention.patched_layer import Weights
from lfattn.hf.families.own_attention import self_attention
from lfattn.hf.surgery.plain_modules import written_in
from lfattn.hf.surgery.subclass import Inputs, Stock
from lfattn.hf.tracing import can_read

if TYPE_CHECKING:
    from transformers.models.longt5.modeling_longt5 import LongT5LocalAttention
    from transformers.models.mpnet.modeling_mpnet import MPNetEncoder
    from transformers.models.t5.modeling_t5 import T5Attention

_MPNET_REACH = 128  # fixed in the model's code


def t5(module: T5Attention, inputs: Inputs, stock: Stock) -> Tensor:
    """The stock bias of one query in the middle of its keys. Farther keys share the last bucket."""
    reach = module.relative_attention_max_distance
    sizes = {"query_length": 1, "key_length": 2 * reach + 1, "past_seen_tokens": reach}
    bias: Tensor = stock.run(inputs | sizes)
    return bias[0, :, 0]


def older_t5(module: T5Attention, inputs: Inputs, _: Stock) -> tuple[Tensor | Weights, ...]:
    bias = inputs.get("position_bias")
    if bias is None and module.has_relative_attention_bias:
        bias = module.compute_bias(1, 1)  # which is `t5` above, and so the whole table
    out, weights = self_attention(module, inputs, inputs["hidden_states"], 1.0, bias)
    shares_bias = type(module).__name__ in ("T5Attention", "MT5Attention")
    return (out, bias, weights) if shares_bias else (out, weights)


def mpnet(module: MPNetEncoder, inputs: Inputs, _: Stock) -> Tensor:
    x, bucket = inputs["x"], module.relative_position_bucket
    can_keep = x.is_cpu and can_read(x) and written_in(bucket).startswith("transformers.")
    buckets = _kept_buckets(bucket) if can_keep else _buckets(bucket, x.device)
    bias: Tensor = module.relative_attention_bias(buckets)
    return bias.T


def _buckets(bucket: Callable[[Tensor], Tensor], device: torch.device) -> Tensor:
    return bucket(torch.arange(-_MPNET_REACH, _MPNET_REACH + 1, device=device))


@functools.cache
def _kept_buckets(bucket: Callable[[Tensor], Tensor]) -> Tensor:
    """They depend on no weight, and their twenty small ops would show in a short query's time."""
    return shielded(lambda: _buckets(bucket, torch.device("cpu")))


def longt5(
    module: LongT5LocalAttention, inputs: Inputs, _: Stock
) -> tuple[Tensor, Tensor, Weights]:
    bias = inputs.get("position_bias")
    if bias is None:
        reach = module.relative_attention_max_distance
        # A block's first query has one block of keys before it, and two from itself on.
        bias = module.compute_bias(reach)[0, 0, :, 0, : 2 * reach + 1]
    out, weights = self_attention(module, inputs, inputs["hidden_states"], 1.0, bias)
    return out, bias, weights
