"""The two functions that transformers calls, for the exact backend and for patched models."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from lfattn.core.call import QKV
from lfattn.core.dropout import Dropout, draw_seed
from lfattn.hf.attention import fast_paths, patched_layer, stock, window_layer, window_mask
from lfattn.hf.attention.patched_layer import PatchedLayer, Weights
from lfattn.hf.attention.window_layer import WindowLayer
from lfattn.hf.attention.window_mask import WindowMask
from lfattn.hf.surgery.config_view import IMPLEMENTATION
from lfattn.hf.surgery.subclass import Inputs


def make_mask(short: int = window_mask.SHORT, **request: Any) -> object:
    """A `WindowMask` for the layers of a model with a window, and else stock's mask."""
    if patched_layer.is_patched_config(request.get("config")):
        return patched_layer.mask(**request)
    if isinstance(given := request.get("attention_mask"), WindowMask):
        return given  # `generate` makes the masks ahead for a static cache
    return window_mask.window_or_stock(request, short)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[Tensor, Weights]:
    """(B, H, N, D) in, (B, N, H, D) out."""
    qkv, mask = QKV(query, key, value), attention_mask
    if patched_layer.is_patched(module):
        return _attend(PatchedLayer(module, qkv, mask, options), options)
    if not isinstance(mask, WindowMask):
        return stock.attend(module, qkv, mask, options)
    if mask.pattern is None or window_layer.objection(qkv, mask, options):
        if (for_stock := mask.for_stock()) is None:  # the module may say otherwise than its mask
            options["is_causal"] = mask.request["allow_is_causal_skip"]
        return stock.attend(module, qkv, for_stock, options)
    out, _ = _attend(WindowLayer(module, qkv, mask, mask.pattern), options)
    return out[:, mask.past :].contiguous(), None


def _attend(layer: PatchedLayer | WindowLayer, options: Inputs) -> tuple[Tensor, Weights]:
    call = layer.op_call._replace(scale=options.get("scaling"), softcap=options.get("softcap"))
    share, sinks = options.get("dropout", 0.0), options.get("s_aux")
    if stock.is_plain(options) and layer.prefers_sdpa():
        return fast_paths.sdpa(call, share).transpose(1, 2), None
    if share > 0:
        call = call._replace(dropout=Dropout(share, draw_seed(call.qkv.query.device)))
    out, lse, weights = layer.compute(call)
    if sinks is not None and lse is not None:  # each is one more score of its head, with no value
        kept = torch.sigmoid(lse - sinks[:, None])[..., None].to(out.dtype)
        out, weights = out * kept, weights * kept if isinstance(weights, Tensor) else weights
    return out.transpose(1, 2), weights


def register(mask_function: Callable[..., Any], attention: Callable[..., Any]) -> None:
    AttentionMaskInterface.register(IMPLEMENTATION, mask_function)
    AttentionInterface.register(IMPLEMENTATION, attention)


register(make_mask, attend)
