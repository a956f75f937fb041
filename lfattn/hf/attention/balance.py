"""Keeps the global tokens' share of each row's attention what it was at the trained length.

There, a row saw the question beside one trained length of text. In a long document the question's
own rows see far more text, and the others less. Adding the log of that ratio to the scores of the
global keys evens this out. A balance of less than 1 adds that part of it.
"""

import torch
from torch import Tensor

from lfattn.core.call import Call, Masks
from lfattn.hf.attention import score_terms
from lfattn.hf.state.settings import Settings
from lfattn.hf.tokens.documents import Documents, numbered


def log_ratios(masks: Masks, settings: Settings) -> Tensor | None:
    """By row. They are 0 in a document that fits."""
    real, is_global, segments, _ = masks
    if is_global is None:
        return None
    assert settings.full_length is not None and isinstance(settings.window, int)
    trained, reach = settings.trained_length or settings.full_length, settings.window // 2
    documents = Documents(is_global, real, None if segments is None else numbered(segments))
    start, end, index = documents.start, documents.end, documents.index

    def count(flags: Tensor, first: Tensor, last: Tensor) -> Tensor:
        so_far = flags.cumsum(1)
        return documents.at(so_far, last) - documents.at(so_far - flags.long(), first)

    first = torch.where(is_global, start, torch.maximum(index - reach, start))
    last = torch.where(is_global, end, torch.minimum(index + reach, end))
    seen = count(documents.real & ~is_global, first, last).clamp(min=1)
    usual = (trained - count(documents.real & is_global, start, end)).clamp(min=trained // 4 + 1)
    return float(settings.balance) * (seen / usual).log() * (end - start >= settings.full_length)


def balanced(call: Call, ratios: Tensor) -> Call:
    is_global = call.masks.global_attention_mask
    if is_global is None or not score_terms.can_add(call):
        raise ValueError(
            "The balance can't be kept with tensor parallelism, capped scores or heads of over "
            "255 dimensions. Patch the model with balance=False."
        )
    return score_terms.added(call, ratios / call.score_scale, is_global)
