"""The self-attention of torch's own encoder layer, in torch's conventions."""

from typing import Any, cast

from torch import Tensor, nn

from lfattn.core.call import QKV, Call, Masks
from lfattn.core.checks import refuse_nested
from lfattn.core.dropout import Dropout, draw_seed
from lfattn.core.pattern import Pattern
from lfattn.hf.attention import score_terms
from lfattn.hf.attention.projections import split_heads
from lfattn.hf.state.patched import layers_of
from lfattn.hf.surgery.subclass import Inputs, Stock
from lfattn.hf.tokens import global_tokens
from lfattn.hf.tokens.documents import Documents
from lfattn.hf.tracing import can_read, on_gpu
from lfattn.ops.functional import compute

SETTINGS = "lfattn_settings"
_PADDING = -1e4  # and below, in an additive mask


def around_attention(module: Any, inputs: Inputs, _: Stock) -> tuple[Tensor, None]:
    refuse_nested("The input", first := inputs["query"])
    if inputs.get("attn_mask") is not None or inputs.get("is_causal") or inputs.get("need_weights"):
        raise ValueError(
            "A patched encoder takes no mask over pairs of tokens, causal or not, and gives no "
            "weights. Leave mask=, is_causal= and need_weights= out: window= sets the pattern."
        )
    batch_dim = 0 if module.batch_first else 1
    biases = [None] * 3 if module.in_proj_bias is None else module.in_proj_bias.chunk(3)
    qkv = []
    for name, weight, bias in zip(QKV._fields, module.in_proj_weight.chunk(3), biases, strict=True):
        x = nn.functional.linear(inputs[name], weight, bias)
        x = x[None] if x.dim() == 2 else x.movedim(batch_dim, 0)
        qkv.append(split_heads(x, module.num_heads))

    # True, or very negative, at padding. Other values are added to the keys' scores.
    mask, real, terms = inputs.get("key_padding_mask"), None, None
    if mask is not None:
        mask = (mask if mask.is_floating_point() else mask * _PADDING).view(-1, mask.shape[-1])
        terms = mask.where(real := mask > _PADDING / 2, 0)
    settings, pattern = getattr(module, SETTINGS), cast(Pattern, layers_of(module)[0].pattern)
    is_global = global_tokens.by_rule({}, Documents(qkv[0][:, 0], real, None), settings)
    share = module.dropout if module.training else 0.0
    dropout = Dropout(share, draw_seed(first.device)) if share > 0 else None
    call = Call(QKV(*qkv), pattern, Masks(real, is_global), dropout=dropout)
    if terms is not None and (on_gpu(terms) or not can_read(terms) or terms.any()):
        call = score_terms.added(call, terms.new_ones(1, 1), terms / call.score_scale)
    out = compute(call)[0].transpose(1, 2).flatten(2)
    out = nn.functional.linear(out, module.out_proj.weight, module.out_proj.bias)
    return out[0] if first.dim() == 2 else out.movedim(0, batch_dim), None
