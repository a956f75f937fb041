"""The positions of a call's tokens, where they are not the ones that the stock model would pick."""

from typing import NamedTuple

import torch
from torch import Tensor

from lfattn.hf.state.patched import State
from lfattn.hf.state.settings import ANY, Settings
from lfattn.hf.surgery.subclass import Inputs
from lfattn.hf.tokens.documents import Documents
from lfattn.hf.tokens.masks import Layout, is_packed_by_name
from lfattn.hf.tracing import is_known


class Restarts(NamedTuple):
    """Where positions start again with an overlap. Both broadcast to (B, N)."""

    doubled: Tensor  # how many of the tokens before this one are read again first
    stride: Tensor  # how far the positions go back there


def place(
    inputs: Inputs, given: Tensor | None, layout: Layout, state: State, is_foreign: bool
) -> tuple[Tensor | None, Restarts | None]:
    """`given` is the caller's `position_ids`, if the model takes them. None leaves it to stock."""
    documents, first = layout.documents, state.first_position
    if documents is None or (given is not None and given.dim() > 2):
        return given, None
    settings, is_any = state.settings, state.settings.asked_length == ANY
    period = settings.trained_length if state.is_absolute and not layout.is_full else None
    if given is not None:
        offsets = given.to(documents.index.device).expand_as(documents.real) - first
        if first > 0 and is_packed_by_name(inputs):
            # Collators count each document from 0, whatever the model counts from.
            from_zero = documents.at(offsets, documents.start) == -first
            offsets = torch.where(from_zero, offsets + first, offsets)
        elif period is None:
            return given, None
    elif is_packed_by_name(inputs):
        offsets = _from_start(inputs, documents, first)
    elif period is not None:
        offsets = _from_start(inputs, documents, first, documents.end >= _most_stock(settings))
    elif (
        ((is_short := layout.is_short) is not None or is_any)
        and state.is_absolute
        and not is_foreign
    ):
        if layout.masks.attention_mask is None or layout.is_full:
            return None, None
        # Padding on its left may have pushed a document past the trained positions.
        is_pushed = documents.end >= (settings.full_length or settings.stock_length or 0)
        is_pushed = is_pushed & (documents.real if is_any or is_short is None else is_short)
        offsets = _from_start(inputs, documents, first, is_pushed)
    else:
        return None, None
    if period is None:
        return offsets + first, None
    offsets, restarts = _repeated(offsets, period, settings, layout, documents)
    is_needless = settings.overlap == 0 or is_known(offsets.shape[1] <= period)
    return offsets + first, None if is_needless else restarts


def as_stock(inputs: Inputs, tokens: Tensor, state: State) -> Tensor:
    """The positions that the model picks when it is given none."""
    documents, first = Documents(tokens, None, None), state.first_position
    return _from_start(inputs, documents, first, ~documents.real) + first


def _from_start(
    inputs: Inputs, documents: Documents, first: int, only: Tensor | None = None
) -> Tensor:
    """Counted from each document's first real token. Outside `only`, as stock counts."""
    counts, stock, padding = documents.real, documents.index.expand_as(documents.real), 0
    if first > 0 and inputs.get("input_ids") is not None:
        # Models whose positions start after the padding id don't count that token.
        counts, padding = inputs["input_ids"] != first - 1, -1
        before = counts.cumsum(1) - counts.long()
        start, stock = documents.at(before, documents.start), torch.where(counts, before, padding)
    else:
        start = documents.start
    offsets = torch.where(counts & documents.real, stock - start, padding)
    return offsets if only is None else torch.where(only, offsets, stock)


def _most_stock(settings: Settings) -> int:
    """The longest document that keeps the stock positions."""
    return max(settings.full_length or 0, settings.trained_length or 0)


def _repeated(
    offsets: Tensor, period: int, settings: Settings, layout: Layout, documents: Documents
) -> tuple[Tensor, Restarts]:
    """Below `period`. The document never takes the positions of a question before or after it."""
    is_global, index = layout.masks.global_attention_mask, documents.index
    is_long = documents.last(documents.real & (offsets >= _most_stock(settings))) >= 0
    before = after = offsets.new_zeros(1, 1)
    text_end = documents.end
    if is_global is not None:
        in_text, most = documents.real & ~is_global, period * 3 // 4  # the rest need some too
        before = documents.at(offsets, documents.first(in_text)).clamp(0, most)
        if settings.global_tokens == "question":
            text_end = documents.last(in_text)
            after = documents.end - text_end  # of which one alone is the end, and no question
            after = torch.minimum(after, most - before) * (is_long & (after > 1) & (text_end >= 0))
    room = period - after
    # The whole overlap beside one global token, and in proportion beside more.
    overlap = settings.overlap * (room - before.clamp(min=1)) // max(period - 1, 1)
    stride = room - before - overlap
    is_later = offsets >= room.where(is_long, _most_stock(settings))
    since = (offsets - room).clamp(min=0) % stride
    offsets = torch.where(is_later, room - stride + since, offsets)
    is_after = (after > 0) & (index > text_end) & documents.real
    offsets = torch.where(
        is_after, room + (index - text_end - 1).clamp(min=0) % after.clamp(min=1), offsets
    )
    return offsets, Restarts(
        overlap * (is_later & (since == 0) & documents.real & ~is_after), stride
    )
