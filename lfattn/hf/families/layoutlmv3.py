"""LayoutLMv3, whose bias goes by the boxes of two tokens, and whose image follows its text."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from lfattn.core.call import Masks
from lfattn.hf.attention.patched_layer import Weights
from lfattn.hf.families.own_attention import self_attention
from lfattn.hf.surgery.subclass import Inputs, Stock
from lfattn.hf.tokens.call import current_call
from lfattn.ops.offset_bias import PairBias


def run_layers(stack: Any, inputs: Inputs, stock: Stock) -> BaseModelOutput:
    hidden, call = inputs["hidden_states"], current_call(inputs)
    if (layout := call.known_layout) is not None:
        call.known_layout = layout.moved(_with_patches(layout.masks, hidden.shape[1]))
    bias = _bias(stack, inputs) if stack.has_relative_attention_bias else None
    others = {k: x for k, x in inputs.items() if k not in stock.signature.names}
    for layer in stack.layer:  # older releases of transformers call it `rel_pos`
        hidden = layer(hidden, call, **others, position_bias=bias, rel_pos=bias)
    return BaseModelOutput(last_hidden_state=hidden)


def attention(module: nn.Module, inputs: Inputs, _: Stock) -> tuple[Tensor, Weights]:
    return self_attention(module, inputs, inputs["hidden_states"], bias=inputs.get("rel_pos"))


def _with_patches(masks: Masks, length: int) -> Masks:
    """They are global if any token is, or only the last words would see the image."""
    if masks.segment_ids is not None and masks.segment_ids.shape[1] != length:
        raise ValueError("Packed documents can't share one image. Give each a row of the batch.")
    pad = nn.functional.pad
    return Masks(*[x if x is None else pad(x, (0, length - x.shape[1]), value=True) for x in masks])


def _bias(stack: Any, inputs: Inputs) -> PairBias:
    axes = [(inputs["position_ids"], stack.rel_pos_bias, stack.max_rel_pos)]
    if stack.has_spatial_attention_bias:
        axes.append((inputs["bbox"][:, :, 0], stack.rel_pos_x_bias, stack.max_rel_2d_pos))
        axes.append((inputs["bbox"][:, :, 3], stack.rel_pos_y_bias, stack.max_rel_2d_pos))
    scale = (stack.config.hidden_size // stack.config.num_attention_heads) ** -0.5

    def between(i: Tensor, j: Tensor) -> Tensor:
        terms: list[Tensor] = []
        for places, linear, reach in axes:
            offset = torch.arange(-reach, reach + 1, device=places.device)
            buckets = stack.relative_position_bucket(offset, True, linear.in_features, reach)
            table = linear.weight.detach()[:, buckets] * scale  # stock doesn't train it either
            terms.append(table[:, (places[:, j] - places[:, i]).clamp(-reach, reach) + reach])
        return sum(terms[1:], terms[0]).transpose(0, 1)

    return PairBias(between, inputs["hidden_states"])
