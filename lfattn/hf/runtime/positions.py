"""The positions of a call's tokens, where they are not the ones that the stock model would pick."""

import torch
from torch import Tensor

from lfattn.hf.runtime.documents import Documents
from lfattn.hf.runtime.masks import Layout, is_packed_by_name
from lfattn.hf.runtime.state import State
from lfattn.hf.runtime.subclass import Inputs


def place(
    inputs: Inputs, given: Tensor | None, layout: Layout, state: State, is_foreign: bool
) -> Tensor | None:
    """`given` is the caller's `position_ids`, if the model takes them. None leaves it to stock."""
    documents, first = layout.documents, state.first_position
    if documents is None or (given is not None and given.dim() > 2):
        return given
    period = state.settings.trained_length if state.is_absolute and not layout.is_full else None
    if given is not None:
        offsets = given.to(documents.index.device).expand_as(documents.real) - first
        if first > 0 and is_packed_by_name(inputs):
            # Collators count each document from 0, whatever the model counts from.
            from_zero = documents.at(offsets, documents.start) == -first
            offsets = torch.where(from_zero, offsets + first, offsets)
        elif period is None:
            return given
    elif is_packed_by_name(inputs):
        offsets = _from_start(inputs, documents, first)
    elif period is not None:
        offsets = _from_start(inputs, documents, first, documents.end >= period)
    elif layout.is_short is not None and state.is_absolute and not is_foreign:
        if layout.masks.attention_mask is None:
            return None
        # Padding on its left may have pushed a short document past the trained positions.
        is_pushed = layout.is_short & (documents.end >= (state.settings.full_length or 0))
        offsets = _from_start(inputs, documents, first, is_pushed)
    else:
        return None
    return (offsets if period is None else _repeated(offsets, period, layout, documents)) + first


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


def _repeated(offsets: Tensor, period: int, layout: Layout, documents: Documents) -> Tensor:
    """Below `period`. Later tokens never take the positions of the leading global ones."""
    is_global = layout.masks.global_attention_mask
    if is_global is None:
        return torch.where(offsets < period, offsets, offsets % period)
    kept = documents.at(offsets, documents.first(documents.real & ~is_global))
    kept = kept.clamp(0, period * 3 // 4)  # or the rest would share a handful of positions
    return torch.where(offsets < period, offsets, kept + (offsets - kept) % (period - kept))
