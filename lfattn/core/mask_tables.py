"""Tables derived from the token masks, shared by the backends that walk the band."""

from typing import NamedTuple

import torch
from torch import Tensor

from lfattn.core.call import Masks


class Globals(NamedTuple):
    mask: Tensor  # (B, N) bool; true only at tokens that may be seen
    rank: Tensor  # (B, N): how many there are up to and including each position
    positions: Tensor  # (B, G), G the most in any example: its global tokens in order, then others


class Documents(NamedTuple):
    first: Tensor  # (B, N): where each token's document begins
    last: Tensor  # (B, N): its last position


class Tokens(NamedTuple):
    real: Tensor | None  # (B, N) bool: the queries
    keys: Tensor | None  # (B, N) bool: those of them that may be seen
    globals: Globals | None  # None if no example has one
    documents: Documents | None

    @staticmethod
    def of(masks: Masks, unit: int = 1) -> "Tokens":
        """Reads the number of global tokens from the device, and rounds G up to whole `unit`s."""
        real = None if masks.attention_mask is None else masks.attention_mask.bool()
        keys = real if masks.key_mask is None else masks.real_keys
        return Tokens(
            real,
            keys,
            _globals(masks.global_attention_mask, keys, unit),
            None if masks.segment_ids is None else documents(masks.segment_ids),
        )


def documents(segment_ids: Tensor) -> Documents:
    length = segment_ids.shape[1]
    position = torch.arange(length, device=segment_ids.device)
    begins = segment_ids != segment_ids.roll(1, 1)
    first = position.where(begins, 0).cummax(1).values
    last = position.where(begins.roll(-1, 1), length - 1).flip(1).cummin(1).values.flip(1)
    return Documents(first, last)


def _globals(mask: Tensor | None, keys: Tensor | None, unit: int) -> Globals | None:
    if mask is None:
        return None
    mask = mask.bool() if keys is None else mask.bool() & keys
    rank = mask.cumsum(1)
    most = int(rank[:, -1].max())
    if most == 0:
        return None
    return Globals(mask, rank, globals_first(mask, rank)[:, : most + -most % unit])


def globals_first(mask: Tensor, rank: Tensor) -> Tensor:
    """Each example's positions. A scatter by rank takes linear time, which a sort would not."""
    position = torch.arange(mask.shape[1], device=mask.device).expand_as(mask)
    slot = torch.where(mask, rank - 1, rank[:, -1:] + position - rank)
    return torch.empty_like(slot).scatter(1, slot, position)
