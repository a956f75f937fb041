"""The public function. It only normalises its arguments; the op checks and computes."""

from collections.abc import Sequence
from typing import Literal, NoReturn, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from lfattn.core.call import QKV, Call, ContentBias, Masks
from lfattn.core.checks import refuse_nested
from lfattn.core.dropout import Dropout, draw_seed
from lfattn.core.pattern import Dilation, Pattern, Window
from lfattn.ops.op import forward_op

_OPTIONAL = ("bias", *Masks._fields, *(f"global_qkv's {name}" for name in QKV._fields))


class _Options(TypedDict, total=False):
    dilation: Dilation
    causal: bool
    block: int
    attention_mask: Tensor | None
    global_attention_mask: Tensor | None
    segment_ids: Tensor | None
    key_mask: Tensor | None
    global_qkv: Sequence[Tensor] | None
    bias: Tensor | ContentBias | None
    scale: float | None
    softcap: float | None
    dropout_p: float


@overload
def sliding_window(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: Window,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...


@overload
def sliding_window(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: Window,
    *,
    return_lse: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...


def sliding_window(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: Window,
    *,
    dilation: Dilation = 1,
    causal: bool = False,
    block: int = 1,
    attention_mask: Tensor | None = None,
    global_attention_mask: Tensor | None = None,
    segment_ids: Tensor | None = None,
    key_mask: Tensor | None = None,
    global_qkv: Sequence[Tensor] | None = None,
    bias: Tensor | ContentBias | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Longformer self-attention: a band of nearby keys, plus global tokens.

    Args:
        query: (B, H, N, D), with any strides.
        key: (B, Hkv, N, D), where Hkv divides H.
        value: (B, Hkv, N, Dv).
        window: an even int `w` for `w / 2` keys on each side, or `(left, right)`.
        dilation: the step between the band's keys, for all query heads or for each. 1 is none.
        causal: hide the keys after each query, global ones too.
        block: snap the window's edges to blocks of this many tokens. Needs dilation 1.
        attention_mask: (B, N) bool or integer, nonzero at real tokens. Padded rows give zeros.
        global_attention_mask: (B, N) bool or integer, nonzero at the tokens that see, and are
            seen by, their whole document.
        segment_ids: (B, N) integer. Each run of equal ids is one document.
        key_mask: (B, N) bool or integer, zero at the tokens that no query sees. Unlike padding,
            they still get an output.
        global_qkv: a second (query, key, value), used for the rows of global tokens.
        bias: (H, 2R + 1), added to each score at column `clamp(j - i, -R, R) + R`. Or a
            `ContentBias`.
        scale: the factor on `q . k`; `1 / sqrt(D)` by default.
        softcap: replace each score `s` by `softcap * tanh(s / softcap)`, before the bias.
        dropout_p: the share of attention weights to drop. Pass 0 in evaluation.
        return_lse: also return each row's log-sum-exp of scores, (B, H, N).

    Returns:
        The output, (B, H, N, Dv), or `(output, lse)`.
    """

    def attend() -> Tensor | tuple[Tensor, Tensor]:
        _check_numbers(scale, softcap, dropout_p)
        content, table = (bias, None) if isinstance(bias, ContentBias) else (None, bias)
        qkv, special = QKV(query, key, value), _three(global_qkv)
        masks = Masks(attention_mask, global_attention_mask, segment_ids, key_mask)
        _check_tensors(qkv, masks, special, table)
        pattern = Pattern.parse(window, dilation, causal, block)
        dropout = Dropout(dropout_p, draw_seed(query.device)) if dropout_p != 0 else None
        call = Call(qkv, pattern, masks, special, table, scale, softcap, dropout, content)
        out, lse = compute(call)
        return (out, lse) if return_lse else out

    # Under a `try`, torch 2.11's compiler would drop an error's message.
    if torch.compiler.is_compiling() or not hasattr(query, "device_mesh"):
        return attend()
    try:
        return attend()
    except Exception as error:
        from lfattn.ops.sharding import report_refusal

        report_refusal(error, query)
        raise


def compute(call: Call) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, from the registered op."""
    op, query, masks, dropout = forward_op, call.qkv.query, call.masks, call.dropout
    if torch.compiler.is_dynamo_compiling():
        if hasattr(query, "device_mesh"):
            # Each rank compiles its own code for a DTensor, but torch's disk cache is keyed without
            # the rank, and would hand one rank another's. This dead node puts the rank in the key.
            torch.empty(0, torch.distributed.get_rank())
        elif masks.global_attention_mask is not None or call.content is not None:
            from lfattn.ops.uncaptured import op_for

            op = op_for(query, call.qkv.value)
    result: tuple[Tensor, Tensor] = op(
        *call.qkv,
        *call.pattern,
        masks.attention_mask,
        masks.global_attention_mask,
        masks.segment_ids,
        *(call.global_qkv or (None, None, None)),
        call.bias,
        call.scale,
        call.softcap,
        *((0.0, None) if dropout is None else (dropout.p, dropout.seed)),
        *(call.content or (None, None, None)),
        *(() if masks.key_mask is None else (0, 0, 0, masks.key_mask)),
    )
    return result


def _check_tensors(qkv: QKV, masks: Masks, global_qkv: QKV | None, bias: Tensor | None) -> None:
    for name, x in zip(QKV._fields, qkv, strict=True):
        if not isinstance(x, Tensor):
            _refuse_as_tensor(name, x)
        refuse_nested(name, x)
    for name, given in zip(_OPTIONAL, (bias, *masks, *(global_qkv or ())), strict=False):
        if given is not None and not isinstance(given, Tensor):
            _refuse_as_tensor(name, given)


def _check_numbers(scale: float | None, softcap: float | None, dropout_p: float) -> None:
    if scale is not None:
        _check_number("scale", scale)
    if softcap is not None:
        _check_number("softcap", softcap)
    _check_number("dropout_p", dropout_p)


def _refuse_as_tensor(name: str, x: object) -> NoReturn:
    """The dispatcher's own message would print the whole value."""
    raise TypeError(
        f"{name} must be a tensor, got a {type(x).__name__}. Convert it with torch.as_tensor."
    )


def _check_number(name: str, x: object) -> None:
    """The dispatcher would take a tensor for a number."""
    if type(x) is not float and (x is None or isinstance(x, Tensor | str)):
        raise TypeError(
            f"{name} must be a Python number, got a {type(x).__name__}. It gets "
            "no gradient: for a learned scale, multiply the query by it."
        )


def _three(global_qkv: Sequence[Tensor] | None) -> QKV | None:
    if global_qkv is None:
        return None
    if len(global_qkv) != 3:
        raise ValueError(
            f"global_qkv must be (query, key, value), got {len(global_qkv)} items. "
            "Pass all three or None."
        )
    return QKV(*global_qkv)
