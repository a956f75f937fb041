"""What a patched attention module does: transformers' attention interface, led to the op."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from lfattn.core.call import QKV, Call, ContentBias, Masks
from lfattn.core.checks import MAX_LENGTH
from lfattn.core.dependencies import changed
from lfattn.core.dropout import Dropout, draw_seed
from lfattn.core.pattern import Pattern
from lfattn.hf.runtime import balance, fast_paths, input_checks, packing, padding, score_terms
from lfattn.hf.runtime.call import CALLS, EncoderCall, current_call
from lfattn.hf.runtime.config_view import IMPLEMENTATION
from lfattn.hf.runtime.input_checks import OtherAttentionError, is_known
from lfattn.hf.runtime.masks import Layout, clamped
from lfattn.hf.runtime.state import layers_of
from lfattn.hf.runtime.subclass import Inputs
from lfattn.ops import weights
from lfattn.ops.functional import compute
from lfattn.ops.global_rows import Linears
from lfattn.ops.offset_bias import OffsetBias, PairBias

Weights = Tensor | weights.Banded | None
_CONVOLVED = 512  # frames. A Conformer's convolutions carry padding back less far than this
Bias = Tensor | ContentBias | OffsetBias | PairBias | None


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    position_bias: Bias = None,
    s_aux: Tensor | None = None,
    lfattn_global_qkv: QKV | Linears | None = None,
    lfattn_run: int | None = None,
    **others: object,
) -> tuple[Tensor, Weights]:
    """(B, H, N, D) in, (B, N, H, D) out. `s_aux` holds each head's sink."""
    call, layer = current_call(), layers_of(module).get(lfattn_run or 0)
    family = call.state.family
    call.note_attention()
    _check_keywords(module, call, lfattn_global_qkv, lfattn_run, others)
    if layer is None:
        raise ValueError(
            f"This {type(module).__name__} was added after the model was patched, so it has no "
            "pattern. Call lfattn.patch(model) again."
        )
    # By its shape, since an untrained bias may be zero, and so pass the trial run.
    for x in () if family.vouches else (attention_mask, position_bias):
        if isinstance(x, Tensor) and x.dim() == 4 and x.shape[1] > 1:
            raise OtherAttentionError("it adds a bias of its own for every pair of tokens")
    layout = call.layout_at(query, attention_mask, others.get("cu_seq_lens_q"))
    masks = _on(query.device, layout.masks if call.unpadded is None else call.unpadded.masks)
    pattern = None if layout.is_full and layer.has_globals else layer.pattern
    special = None if pattern is None else lfattn_global_qkv
    has_choice = call.across_ranks is None and not call.wants_weights
    table = position_bias if isinstance(position_bias, Tensor) else None
    other_bias = position_bias if table is None else None
    plain = all(x is None for x in (pattern, masks.segment_ids, softcap, s_aux, other_bias))
    if has_choice and plain and fast_paths.prefers_sdpa(query, table, family):
        out = fast_paths.sdpa(QKV(query, key, value), masks.attention_mask, table, dropout, scaling)
        return out.transpose(1, 2), None

    if pattern is None or not layer.has_globals:
        masks = masks._replace(global_attention_mask=None)
    reach, apart = 0, None
    if isinstance(position_bias, OffsetBias | PairBias):
        reach = clamped(query.shape[2] - 1, 0, _reach(call, layout, pattern, position_bias))
        if isinstance(position_bias, PairBias) and masks.global_attention_mask is not None:
            apart = None if call.wants_weights else position_bias
        position_bias = None if apart else position_bias.within(reach)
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
    spoilt = None
    if masks.segment_ids is not None and call.across_ranks is None:
        op_call, spoilt = packing.isolated(op_call)
    if isinstance(special, Linears) and s_aux is None and has_choice and spoilt is None:
        most = layout.most_globals if call.unpadded is None else None
        return fast_paths.with_linears(op_call, special, most).transpose(1, 2), None
    if isinstance(special, Linears):
        special = special.project(query.shape[1])
    if special is not None and spoilt is not None:
        special = packing.finite(special)
    op_call = op_call._replace(global_qkv=special)

    if call.wants_weights and family.banded:
        out, banded = weights.with_band(op_call, call.copies)
        return packing.respoilt(out, spoilt).transpose(1, 2), banded
    if call.log_ratios is not None and layer.has_globals:
        op_call = balance.balanced(op_call, call.log_ratios)
    real, square = masks.attention_mask, None
    if is_known(layout.fits == 0) or family.banded or call.across_ranks is not None:
        real = None  # padding keeps the op's zeros
    asks = real is not None and not family.averages_padding and score_terms.can_add(op_call)
    if real is not None and asks:
        op_call = padding.asking(op_call, real, layout.fits)
    if call.wants_weights:
        out, lse, square = weights.with_square(op_call, call.copies)
    elif apart is not None:
        out, lse = apart.attend(op_call, reach)
    else:
        out, lse = (call.across_ranks or compute)(op_call)
    if asks:
        out = padding.without_blind_rows(out, lse, op_call)
    elif real is not None and family.averages_padding:
        out = padding.averaged(out, value, real, layout.fits)
    if s_aux is not None:
        kept = torch.sigmoid(lse - s_aux[:, None])[..., None].to(out.dtype)
        out, square = out * kept, None if square is None else square * kept
    return packing.respoilt(out, spoilt).transpose(1, 2), square


def _reach(
    call: EncoderCall, layout: Layout, pattern: Pattern | None, bias: OffsetBias | PairBias
) -> int:
    """The farthest offset that the op will look up."""
    if pattern is None or call.wants_weights:
        return MAX_LENGTH
    band = max(pattern.left, pattern.right) * max(pattern.dilation) + pattern.block - 1
    if isinstance(bias, PairBias):
        return band
    if call.inputs.get("global_attention_mask") is not None:
        raise OtherAttentionError(f"{input_checks.NO_GLOBALS}. Leave global_attention_mask out")
    # A short recording beside a long one has full attention, also from the padding after it.
    margin = 0 if call.state.family.averages_padding else _CONVOLVED
    short = (call.state.settings.full_length or 0) + margin
    return band if layout.is_short is None else max(band, short)


def _check_keywords(
    module: nn.Module, call: EncoderCall, global_qkv: object, run: int | None, others: Inputs
) -> None:
    """transformers must pass our keywords on, and bring none of its own that we would ignore."""
    family = call.state.family
    lost = run is None and family.schedule is not None
    if global_qkv is None and call.state.added_projections:
        lost |= any(name.endswith("_global") for name, _ in module.named_children())
    if lost:
        raise changed("transformers", f"A {type(module).__name__} didn't get lfattn's keywords")
    is_ours = (family.vouches or not family.text) and not call.is_foreign
    for name, x in others.items() if is_ours else ():
        is_term = x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, float)
        if is_term and name not in call.inputs and module.__module__.startswith("transformers."):
            raise changed("transformers", f"lfattn doesn't know attention's argument {name}")


def _on(device: torch.device, masks: Masks) -> Masks:
    """A model's layers may lie on several devices."""
    return Masks(*[x if x is None or x.device == device else x.to(device) for x in masks])


def _mask(
    batch_size: int,
    mask_function: Callable[..., object],
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    local_size: int | None = None,
    **_: object,
) -> Tensor | None:
    """In place of transformers' N x N mask. A text's is so empty that a stock layer would fail.

    Any other is (B, 1, 1, N), which the convolutions and poolers around attention read too.
    """
    call = CALLS.peek()
    if isinstance(call, EncoderCall):
        family = call.state.family
        if mask_function is causal_mask_function and not family.causal:
            raise OtherAttentionError(f"its mask is causal. {input_checks.TWO_WAY}")
        if not family.text:
            if mask_function is not bidirectional_mask_function:
                raise OtherAttentionError(input_checks.PAIR_MASK)
            real = attention_mask
            real = None if real is None else input_checks.real_tokens(real, call.may_wait)[0]
            return real if real is None else real[:, None, None].to(dtype).log()
        if call.is_foreign:
            # This is where a `forward` that we don't know shows what it made of its arguments.
            call.inputs = call.inputs | {"attention_mask": attention_mask}
            if local_size is None and not (family.vouches and family.own_window):
                call.splits = mask_function is not bidirectional_mask_function
            call.known_layout = None
    return torch.empty(batch_size, 1, 0, 0, dtype=torch.int32)


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)


def head_count(module: nn.Module) -> int:
    for holder in (module, getattr(module, "config", None)):
        for name in ("num_attention_heads", "num_heads", "n_heads", "num_attn_heads"):
            if hasattr(holder, name):
                return int(getattr(holder, name))
    raise AttributeError(f"{type(module).__name__} doesn't say how many heads it has")


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.view(*x.shape[:-1], heads, x.shape[-1] // heads).transpose(1, 2)
