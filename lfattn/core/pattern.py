"""The band: which keys a query sees for their position alone."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import torch

Window = int | Sequence[int]
Dilation = int | Sequence[int]
_LARGEST = 2**62


class Pattern(NamedTuple):
    left: int
    right: int
    dilation: tuple[int, ...] = (1,)  # one for all query heads, or one for each
    causal: bool = False
    block: int = 1

    @staticmethod
    def parse(
        window: Window, dilation: Dilation = 1, causal: bool = False, block: int = 1
    ) -> Pattern:
        """Normalise the arguments as users write them. `check` judges the values."""
        if _is_sequence(window) and not isinstance(window, str):
            if len(window) != 2:
                raise ValueError(f"window must be an even int or (left, right), got {window}.")
            left, right = (as_integer("window", side) for side in window)
        else:
            width = as_integer("window", window)
            if width < 0:
                raise ValueError(f"window must not be negative, got {width}. Try window=512.")
            if width % 2:
                raise ValueError(
                    f"window must be even, since half of it lies on each side, got {width}. "
                    f"Pass window={width - 1}, or (left, right) for unequal sides."
                )
            left = right = width // 2
        if _is_sequence(dilation):
            steps = tuple([as_integer("dilation", step) for step in dilation])
        else:
            steps = (as_integer("dilation", dilation),)
        return Pattern(left, right, steps, causal, as_integer("block", block))

    def check(self, heads: int) -> None:
        if self.left < 0 or self.right < 0:
            raise ValueError(
                f"window must not be negative, got (left, right) = ({self.left}, {self.right}). "
                "Use 0 for a side that sees no keys."
            )
        if len(self.dilation) not in (1, heads):
            raise ValueError(
                f"dilation has {len(self.dilation)} entries but there are {heads} query heads. "
                "Pass one int, or one for each query head."
            )
        if min(self.dilation) < 1:
            raise ValueError(
                f"dilation must be at least 1, got {min(self.dilation)}. "
                "Use 1 for no gaps: the Longformer paper's value plus 1."
            )
        if self.block < 1:
            raise ValueError(f"block must be at least 1, got {self.block}. Use 1 for no blocks.")
        if self.block > 1 and max(self.dilation) > 1:
            raise ValueError(
                f"block={self.block} needs dilation 1, got {max(self.dilation)}. "
                "Drop one of the two."
            )

    def clamped(self, length: int) -> Pattern:
        """The same band on `length` tokens, with no value larger than the length."""
        limit = max(length, 1)
        dilation = tuple(min(step, limit) for step in self.dilation)
        steps = (limit - 1) // min(dilation)
        right = 0 if self.causal else min(self.right, steps)
        left = min(self.left, steps)
        if left == right == 0 or len(set(dilation)) == 1:
            dilation = dilation[:1] if left or right else (1,)
        return Pattern(left, right, dilation, self.causal, min(self.block, limit))

    def covers(self, length: int) -> bool:
        """Whether the band holds every key that causality allows."""
        wide = self.left >= length - 1 and (self.causal or self.right >= length - 1)
        return wide and max(self.dilation) == 1

    def per_head(self, heads: int) -> tuple[int, ...]:
        return self.dilation * heads if len(self.dilation) == 1 else self.dilation


def _is_sequence(x: Window | Dilation) -> TypeGuard[Sequence[int]]:
    return type(x) is not int and isinstance(x, Sequence)  # the second test alone is slow


def as_integer(name: str, value: Any) -> int:
    if type(value) is int and -_LARGEST <= (exact := operator.index(value)) <= _LARGEST:
        return exact
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral | torch.SymInt):
        raise TypeError(f"{name} must hold Python ints, got a {type(value).__name__}.")
    # Past int64 the dispatcher would refuse it, and it means the same as any value past the length.
    return max(min(operator.index(value), _LARGEST), -_LARGEST)
