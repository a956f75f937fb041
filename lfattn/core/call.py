"""One call of the op, as the values that every backend takes and returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lfattn.core.dropout import Dropout
from lfattn.core.layout import empty_heads
from lfattn.core.pattern import Pattern

# Kernels divide by the cap in float32. Under this one, no weight differs from equal by a last bit.
_SMALLEST_SOFTCAP = 1e-20


class QKV(NamedTuple):
    query: Tensor  # (B, H, N, D)
    key: Tensor  # (B, Hkv, N, D)
    value: Tensor  # (B, Hkv, N, Dv)


class Masks(NamedTuple):
    """What the caller says about each token. All are (B, N)."""

    attention_mask: Tensor | None = None
    global_attention_mask: Tensor | None = None
    segment_ids: Tensor | None = None
    key_mask: Tensor | None = None  # a token that it hides is still a query

    @property
    def real_keys(self) -> Tensor | None:
        """Bool: the tokens that may be seen. Only those can be global."""
        if self.attention_mask is None or self.key_mask is None:
            given = self.attention_mask if self.key_mask is None else self.key_mask
            return None if given is None else given.bool()
        return self.attention_mask.bool() & self.key_mask.bool()

    def to(self, device: torch.device) -> Masks:
        return Masks(*[x if x is None or x.device == device else x.to(device) for x in self])


class ContentBias(NamedTuple):
    """DeBERTa's bias: adds `by_query[i, c] + by_key[j, c]` to the score of query i and key j.

    `c` is `buckets[clamp(j - i, -R, R) + R]`. Pass it to `sliding_window` as `bias`.

    Attributes:
        by_query: (B, H, N, C).
        by_key: (B, H, N, C).
        buckets: (2R + 1,) int64, from 0 to C - 1.
    """

    by_query: Tensor
    by_key: Tensor
    buckets: Tensor

    @property
    def sides(self) -> tuple[Tensor, Tensor]:
        """The two that get gradients."""
        return self.by_query, self.by_key


class Call(NamedTuple):
    qkv: QKV
    pattern: Pattern
    masks: Masks = Masks()
    global_qkv: QKV | None = None
    bias: Tensor | None = None  # (H, 2R + 1)
    scale: float | None = None
    softcap: float | None = None
    dropout: Dropout | None = None
    content: ContentBias | None = None

    @property
    def score_scale(self) -> float:
        return self.qkv.query.shape[3] ** -0.5 if self.scale is None else self.scale

    @property
    def safe_softcap(self) -> float | None:
        return None if self.softcap is None else max(self.softcap, _SMALLEST_SOFTCAP)

    @property
    def accumulate_dtype(self) -> torch.dtype:
        return torch.float64 if self.qkv.query.dtype == torch.float64 else torch.float32

    def simplified(self) -> Call:
        """The same function, with the window cut to the length and idle global tokens dropped."""
        length = self.qkv.query.shape[2]
        pattern, masks = self.pattern.clamped(length), self.masks
        if self.global_qkv is None and pattern.covers(length):
            masks = masks._replace(global_attention_mask=None)
        return self._replace(pattern=pattern, masks=masks, softcap=self.safe_softcap)

    def empty_result(self) -> Result:
        query = self.qkv.query
        lse = query.new_empty(query.shape[:3], dtype=self.accumulate_dtype)
        return Result(empty_heads(query, self.qkv.value.shape[3]), lse)


class Result(NamedTuple):
    out: Tensor  # (B, H, N, Dv)
    lse: Tensor  # (B, H, N)


class Upstream(NamedTuple):
    """What a backward pass gets besides the call."""

    result: Result
    grad_out: Tensor
    grad_lse: Tensor | None
    wants_bias: bool


class Plan(NamedTuple):
    """A backend's work for all calls that differ only in their tensors' data. Holds no tensor."""

    inputs: tuple[str, ...]  # the op's arguments that `run` takes, by name
    run: Callable[[Sequence[Tensor]], list[Tensor]]  # gives the op's results, laid out as they are


class Gradients(NamedTuple):
    qkv: QKV
    global_qkv: QKV | None = None
    bias: Tensor | None = None
    content: tuple[Tensor, ...] | None = None  # for `by_query` and `by_key`
