"""What a patch adds to a layer's attention: its own masks, biases, projections and weights."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from lfattn.core.call import QKV, Call, ContentBias
from lfattn.core.checks import MAX_LENGTH
from lfattn.core.dependencies import changed
from lfattn.core.pattern import Pattern
from lfattn.hf.attention import balance, fast_paths, isolation, padding
from lfattn.hf.state.patched import layers_of
from lfattn.hf.surgery.subclass import Inputs, is_extended
from lfattn.hf.tokens import input_checks
from lfattn.hf.tokens.call import EncoderCall, current_call, running_call
from lfattn.hf.tokens.input_checks import OtherAttentionError
from lfattn.hf.tokens.masks import Layout
from lfattn.hf.tracing import can_read, clamped, is_known
from lfattn.ops import weights
from lfattn.ops.functional import compute
from lfattn.ops.global_rows import Linears
from lfattn.ops.offset_bias import BiasByHead, OffsetBias, PairBias

Weights = Tensor | weights.Banded | None
_CONVOLVED = 512  # frames. A Conformer's convolutions carry padding back less far than this
_BY_HEAD_FROM = 8192  # frames in a batch
Bias = Tensor | ContentBias | BiasByHead | OffsetBias | PairBias | None
_KNOWN_TERMS = ("scaling", "dropout", "softcap", "position_bias", "s_aux")


def is_patched(module: nn.Module) -> bool:
    return bool(layers_of(module)) or is_extended(vars(module).get("config"))


def is_patched_config(config: object) -> bool:
    """Or a copy of the running encoder's, which a model may make for each layer's mask."""
    call = running_call()
    is_copy = call is not None and isinstance(call.config, type(config))
    return is_copy or is_extended(config)


class PatchedLayer:
    """One run of a patched attention module. `options` are its keywords for the interface."""

    def __init__(
        self, module: nn.Module, qkv: QKV, attention_mask: Tensor | None, options: Inputs
    ) -> None:
        call, layer = current_call(options), layers_of(module).get(options.get("lfattn_run") or 0)
        call.note_attention()
        _check_keywords(module, call, options)
        if layer is None:
            raise ValueError(
                f"This {type(module).__name__} was added after the model was patched, so it has no "
                "pattern. Call lfattn.patch(model) again."
            )
        self.call, self.family = call, call.state.family
        self.bias: Bias = options.get("position_bias")
        if not self.family.vouches and (_is_by_head(attention_mask) or _is_by_head(self.bias)):
            raise OtherAttentionError("it adds a bias of its own for every pair of tokens")
        self.layout = call.layout_at(qkv.query, attention_mask, options.get("cu_seq_lens_q"))
        self.window = None if self.layout.is_full and layer.has_globals else layer.pattern
        self.has_globals, self.has_sinks = layer.has_globals, options.get("s_aux") is not None
        self.has_choice = call.across_ranks is None and not call.wants_weights
        self.special = None if self.window is None else options.get("lfattn_global_qkv")
        masks = (call.unpadded or self.layout).masks.to(qkv.query.device)
        if self.window is None or not layer.has_globals:
            masks = masks._replace(global_attention_mask=None)
        pattern = self.window or Pattern(MAX_LENGTH, MAX_LENGTH)
        table = self.bias if isinstance(self.bias, Tensor) else None
        self.op_call = Call(qkv, pattern._replace(causal=self.family.causal), masks, bias=table)

    def prefers_sdpa(self) -> bool:
        query, table = self.op_call.qkv.query, self.op_call.bias
        is_full = self.window is None and self.op_call.masks.segment_ids is None
        is_plain = self.has_choice and (self.bias is None or table is not None)
        return is_full and is_plain and fast_paths.prefers_sdpa(query, table, self.family)

    def compute(self, op_call: Call) -> tuple[Tensor, Tensor | None, Weights]:
        """The output, the log-sum-exp unless a faster way has none, and the weights if wanted."""
        call, family, layout, bias = self.call, self.family, self.layout, self.bias
        (query, _, value), masks, special = op_call.qkv, op_call.masks, self.special
        reach, apart = 0, None
        if isinstance(bias, OffsetBias | PairBias):
            reach = clamped(query.shape[2] - 1, 0, _reach(call, layout, self.window, bias))
            if isinstance(bias, PairBias) and masks.global_attention_mask is not None:
                apart = None if call.wants_weights else bias
            bias = None if apart else bias.within(reach)
        if isinstance(bias, BiasByHead) and (call.wants_weights or not _is_long_inference(query)):
            bias = bias.of(slice(None))
        op_call = op_call._replace(
            bias=bias if isinstance(bias, Tensor) else None,
            content=bias if isinstance(bias, ContentBias) else None,
        )
        spoilt = None
        if call.across_ranks is None:
            op_call, spoilt = isolation.isolated(op_call)
        if (
            isinstance(special, Linears)
            and self.has_choice
            and not self.has_sinks
            and spoilt is None
        ):
            most = layout.most_globals if call.unpadded is None else None
            return fast_paths.with_linears(op_call, special, most), None, None
        if isinstance(special, Linears):
            special = special.project(query.shape[1])
        if special is not None and spoilt is not None:
            special = isolation.finite(special)
        op_call = op_call._replace(global_qkv=special)

        if call.wants_weights and family.banded:
            out, banded = weights.with_band(op_call, call.copies)
            return isolation.respoilt(out, spoilt), None, banded
        if call.log_ratios is not None and self.has_globals:
            op_call = balance.balanced(op_call, call.log_ratios)
        real, square = masks.attention_mask, None
        if is_known(layout.fits == 0) or family.banded or call.across_ranks is not None:
            real = None  # padding keeps the op's zeros
        if real is not None and not family.averages_padding and special is None:
            op_call = padding.asking(op_call, real, layout.fits)
        if call.wants_weights:
            out, lse, square = weights.with_square(op_call, call.copies)
        elif apart is not None:
            out, lse = apart.attend(op_call, reach)
        elif isinstance(bias, BiasByHead):
            out, lse = bias.attend(op_call)
        else:
            out, lse = (call.across_ranks or compute)(op_call)
        if real is not None and family.averages_padding:
            out = padding.averaged(out, value, real, layout.fits)
        return isolation.respoilt(out, spoilt), lse, square


def _is_by_head(x: object) -> bool:
    """By its shape, since an untrained bias may be zero, and so pass the trial run."""
    return isinstance(x, Tensor) and x.dim() == 4 and x.shape[1] > 1


def _is_long_inference(query: Tensor) -> bool:
    is_eager = not torch.is_grad_enabled() and can_read(query)
    return is_eager and query.shape[0] * query.shape[2] > _BY_HEAD_FROM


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


def _check_keywords(module: nn.Module, call: EncoderCall, options: Inputs) -> None:
    """transformers must pass our keywords on, and bring none of its own that we would ignore."""
    family = call.state.family
    lost = options.get("lfattn_run") is None and family.schedule is not None
    if options.get("lfattn_global_qkv") is None and call.state.added_projections:
        lost |= any(name.endswith("_global") for name, _ in module.named_children())
    if lost:
        raise changed("transformers", f"A {type(module).__name__} didn't get lfattn's keywords")
    if call.is_foreign or (family.text and not family.vouches):
        return
    for name, x in options.items():
        is_term = x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, float)
        is_new = name not in call.inputs and name not in _KNOWN_TERMS
        if is_term and is_new and module.__module__.startswith("transformers."):
            raise changed("transformers", f"lfattn doesn't know attention's argument {name}")


def mask(
    batch_size: int,
    mask_function: Callable[..., object],
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    local_size: int | None = None,
    **_: object,
) -> EncoderCall | Tensor | None:
    """In place of transformers' N x N mask. A text's is so empty that a stock layer would fail.

    A family with attention of its own passes on no keywords, so there the call takes its place.
    Any other input's is (B, 1, 1, N), which the convolutions and poolers around attention read too.
    """
    if (call := running_call()) is not None:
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
        elif family.forward is not None:
            return call
    return torch.empty(batch_size, 1, 0, 0, dtype=torch.int32)
