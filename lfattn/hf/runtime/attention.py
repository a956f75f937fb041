"""What a patched attention module does: transformers' attention interface, led to the op."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import bidirectional_mask_function

from lfattn.call import ContentBias, Masks
from lfattn.checks import MAX_LENGTH
from lfattn.functional import sliding_window
from lfattn.hf.runtime.call import CALLS, EncoderCall, current_call
from lfattn.hf.runtime.config_view import IMPLEMENTATION
from lfattn.hf.runtime.state import layers_of
from lfattn.pattern import Pattern


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    position_bias: Tensor | ContentBias | None = None,
    s_aux: Tensor | None = None,
    lfattn_global_qkv: Sequence[Tensor] | None = None,
    lfattn_run: int = 0,
    **_: object,
) -> tuple[Tensor, None]:
    """(B, H, N, D) in, (B, N, H, D) out. `s_aux` holds each head's sink."""
    call, layer = current_call(), layers_of(module).get(lfattn_run)
    if layer is None:
        raise ValueError(
            f"This {type(module).__name__} was added after the model was patched, so it has no "
            "pattern. Call lfattn.patch(model) again."
        )
    layout = call.known_layout or call.read_layout(query[:, 0])
    real, is_global, segments = _on(query.device, layout.masks)
    pattern, causal = None if layout.is_full else layer.pattern, call.state.family.causal
    plain = not causal and all(x is None for x in (segments, softcap, position_bias, s_aux))
    if pattern is None and plain and not hasattr(query, "device_mesh"):
        seen, grouped = (
            None if real is None else real[:, None, None],
            query.shape[1] != key.shape[1],
        )
        out = nn.functional.scaled_dot_product_attention(
            query, key, value, seen, dropout, scale=scaling, enable_gqa=grouped
        )
        return out.transpose(1, 2), None

    pattern = pattern or Pattern(MAX_LENGTH, MAX_LENGTH)
    out, lse = sliding_window(
        query,
        key,
        value,
        (pattern.left, pattern.right),
        dilation=pattern.dilation,
        block=pattern.block,
        causal=causal,
        attention_mask=real,
        global_attention_mask=is_global if layer.has_globals else None,
        segment_ids=segments,
        global_qkv=lfattn_global_qkv,
        bias=position_bias,
        scale=scaling,
        softcap=softcap,
        dropout_p=dropout,
        return_lse=True,
    )
    if s_aux is not None:
        out = out * torch.sigmoid(lse - s_aux[:, None])[..., None].to(out.dtype)
    return out.transpose(1, 2), None


def _on(device: torch.device, masks: Masks) -> Masks:
    """A model's layers may lie on several devices."""
    return Masks(*[x if x is None or x.device == device else x.to(device) for x in masks])


def _no_mask(
    batch_size: int,
    mask_function: Callable[..., object],
    attention_mask: Tensor | None = None,
    **_: object,
) -> Tensor:
    """In place of transformers' N x N mask: one so empty that a stock layer would fail on it."""
    call = CALLS.peek()
    if isinstance(call, EncoderCall) and call.is_foreign:
        # This is where a `forward` that we don't know shows what it made of its arguments.
        call.inputs = call.inputs | {"attention_mask": attention_mask}
        if call.state.family.own_window is None:
            call.splits = mask_function is not bidirectional_mask_function
        call.known_layout = None
    return torch.empty(batch_size, 1, 0, 0, dtype=torch.int32)


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, _no_mask)


def head_count(module: nn.Module) -> int:
    for holder in (module, getattr(module, "config", None)):
        for name in ("num_attention_heads", "num_heads", "n_heads", "num_attn_heads"):
            if hasattr(holder, name):
                return int(getattr(holder, name))
    raise AttributeError(f"{type(module).__name__} doesn't say how many heads it has")


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.view(*x.shape[:-1], heads, x.shape[-1] // heads).transpose(1, 2)
