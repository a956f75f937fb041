"""What a patched attention module does: transformers' attention interface, led to the op."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import bidirectional_mask_function

from lfattn.core.call import QKV, Call, ContentBias, Masks
from lfattn.core.checks import MAX_LENGTH
from lfattn.core.dependencies import changed
from lfattn.core.dropout import Dropout, draw_seed
from lfattn.core.pattern import Pattern
from lfattn.hf.runtime import balance, fast_paths, padding, score_terms
from lfattn.hf.runtime.call import CALLS, EncoderCall, current_call
from lfattn.hf.runtime.config_view import IMPLEMENTATION
from lfattn.hf.runtime.input_checks import is_known
from lfattn.hf.runtime.state import layers_of
from lfattn.hf.runtime.subclass import Inputs
from lfattn.ops import weights
from lfattn.ops.functional import compute
from lfattn.ops.global_rows import Linears

Weights = Tensor | weights.Banded | None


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
    lfattn_global_qkv: QKV | Linears | None = None,
    lfattn_run: int | None = None,
    **others: object,
) -> tuple[Tensor, Weights]:
    """(B, H, N, D) in, (B, N, H, D) out. `s_aux` holds each head's sink."""
    call, layer = current_call(), layers_of(module).get(lfattn_run or 0)
    call.note_attention()
    _check_keywords(module, call, lfattn_global_qkv, lfattn_run, others)
    if layer is None:
        raise ValueError(
            f"This {type(module).__name__} was added after the model was patched, so it has no "
            "pattern. Call lfattn.patch(model) again."
        )
    layout = call.known_layout or call.read_layout(query[:, 0])
    masks = _on(query.device, layout.masks if call.unpadded is None else call.unpadded.masks)
    pattern, family = None if layout.is_full else layer.pattern, call.state.family
    special = None if pattern is None else lfattn_global_qkv
    if pattern is None or not layer.has_globals:
        masks = masks._replace(global_attention_mask=None)
    plain = all(x is None for x in (masks.segment_ids, softcap, position_bias, s_aux))
    has_choice = call.across_ranks is None and not call.wants_weights
    if (
        has_choice
        and pattern is None
        and plain
        and not family.causal
        and fast_paths.prefers_sdpa(query)
    ):
        seen = None if masks.attention_mask is None else masks.attention_mask[:, None, None]
        grouped = query.shape[1] != key.shape[1]
        out = nn.functional.scaled_dot_product_attention(
            query, key, value, seen, dropout, scale=scaling, enable_gqa=grouped
        )
        return out.transpose(1, 2), None

    op_call = Call(
        QKV(query, key, value),
        (pattern or Pattern(MAX_LENGTH, MAX_LENGTH))._replace(causal=family.causal),
        masks,
        bias=position_bias if isinstance(position_bias, Tensor) else None,
        scale=scaling,
        softcap=softcap,
        dropout=Dropout(dropout, draw_seed(query.device)) if dropout > 0 else None,
        content=position_bias if isinstance(position_bias, ContentBias) else None,
    )
    if isinstance(special, Linears) and s_aux is None and has_choice:
        most = layout.most_globals if call.unpadded is None else None
        return fast_paths.with_linears(op_call, special, most).transpose(1, 2), None
    if isinstance(special, Linears):
        special = special.project(query.shape[1])
    op_call = op_call._replace(global_qkv=special)

    if call.wants_weights and family.banded:
        out, banded = weights.with_band(op_call, call.copies)
        return out.transpose(1, 2), banded
    if call.log_ratios is not None:
        op_call = balance.balanced(op_call, call.log_ratios)
    real, square = masks.attention_mask, None
    if is_known(layout.fits == 0) or family.banded or call.across_ranks is not None:
        real = None  # padding keeps the op's zeros
    asks = real is not None and not family.averages_padding and score_terms.can_add(op_call)
    if real is not None and asks:
        op_call = padding.asking(op_call, real, layout.fits)
    if call.wants_weights:
        out, lse, square = weights.with_square(op_call, call.copies)
    else:
        out, lse = (call.across_ranks or compute)(op_call)
    if asks:
        out = padding.without_blind_rows(out, lse, op_call)
    elif real is not None and family.averages_padding:
        out = padding.averaged(out, value, real, layout.fits)
    if s_aux is not None:
        kept = torch.sigmoid(lse - s_aux[:, None])[..., None].to(out.dtype)
        out, square = out * kept, None if square is None else square * kept
    return out.transpose(1, 2), square


def _check_keywords(
    module: nn.Module, call: EncoderCall, global_qkv: object, run: int | None, others: Inputs
) -> None:
    """transformers must pass our keywords on, and bring none of its own that we would ignore."""
    state = call.state
    lost = run is None and state.family.schedule is not None
    if global_qkv is None and state.added_projections:
        lost |= any(name.endswith("_global") for name, _ in module.named_children())
    if lost:
        raise changed("transformers", f"A {type(module).__name__} didn't get lfattn's keywords")
    for name, x in others.items() if state.row and not call.is_foreign else ():
        is_term = x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, float)
        if is_term and name not in call.inputs and module.__module__.startswith("transformers."):
            raise changed("transformers", f"lfattn doesn't know attention's argument {name}")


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
