"""Reads the pattern that a mask function describes, by calling it on symbols in place of indices.

Keywords can't be trusted with this: a `sliding_window` of 8 means 7 keys to the left in Mistral,
8 to each side in T5Gemma, and 3 and 4 in T5Gemma 2. Symbols need no N x N tensor, and they work
while the model is being compiled. What they can't express raises a `TypeError`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lfattn.core.checks import MAX_LENGTH
from lfattn.core.pattern import Pattern
from lfattn.hf.tokens.documents import numbered
from lfattn.hf.tracing import can_read


class Reading(NamedTuple):
    pattern: Pattern
    segment_ids: Tensor | None


def read(
    mask_function: Callable[..., object], batch: int, places: Tensor, has_own_rule: bool
) -> Reading | None:
    """None unless it is a band within documents. `places` has the tokens' indices, (1, N).

    `has_own_rule` says that the model has added something to transformers' own functions.
    """
    example = _OfExample(torch.arange(batch, device=places.device)[:, None])
    try:
        with _Lookups():
            rule = mask_function(example, _Symbol(), _Index(1, 0, places), _Index(0, 1, places))
    except (TypeError, AttributeError):
        return None
    if not isinstance(rule, _Rule) or not rule.first <= 0 <= rule.last:
        return None
    # Only of transformers' tables do we know that they hold runs of equal labels, and positions
    # that count up within each run.
    if rule.uses_tables and (has_own_rule or not rule.labels):
        return None
    segment_ids = None
    for labels in rule.labels:
        runs = numbered(labels).expand(batch, -1)
        segment_ids = runs if segment_ids is None else segment_ids + runs
    return Reading(Pattern(-rule.first, rule.last, causal=rule.last == 0), segment_ids)


class _Symbol:
    def refuse(self, *_: object) -> NoReturn:
        raise TypeError

    # Left to Python, the first three would give an answer, and the rest would break a graph.
    __bool__ = __eq__ = __ne__ = refuse
    __mul__ = __rmul__ = __mod__ = __radd__ = __rsub__ = __invert__ = __xor__ = refuse


class _Rule(_Symbol):
    """A query sees the keys from `first` to `last` places after it whose labels equal its own."""

    device = None

    def __init__(
        self,
        first: int = -MAX_LENGTH,
        last: int = MAX_LENGTH,
        labels: Sequence[Tensor] = (),
        uses_tables: bool = False,
    ) -> None:
        self.first, self.last, self.labels, self.uses_tables = first, last, labels, uses_tables

    @property
    def is_empty(self) -> bool:
        return self.first > self.last and not self.uses_tables

    def to(self, _: object) -> _Rule:
        return self

    def __and__(self, other: _Rule) -> _Rule:
        if self.is_empty or other.is_empty:
            return _nothing()
        return _Rule(
            max(self.first, other.first),
            min(self.last, other.last),
            [*self.labels, *other.labels],
            self.uses_tables or other.uses_tables,
        )

    def __or__(self, other: _Rule) -> _Rule:
        if self.is_empty or other.is_empty:
            return other if self.is_empty else self
        has_gap = max(self.first, other.first) > min(self.last, other.last) + 1
        if has_gap or self.uses_tables or other.uses_tables:
            self.refuse()
        return _Rule(min(self.first, other.first), max(self.last, other.last))


def _nothing() -> _Rule:
    return _Rule(1, 0)


class _OfExample(_Symbol):
    """A number for each example, (B, 1)."""

    def __init__(self, numbers: Tensor) -> None:
        self.numbers = numbers


class _Index(_Symbol):
    """`query * q + key * k + plus`, where q and k are the two tokens' entries in `values`."""

    def __init__(
        self, query: int, key: int, values: Tensor, plus: int = 0, is_table: bool = False
    ) -> None:
        self.query, self.key, self.values, self.plus = query, key, values, plus
        self.is_table = is_table  # `values` are no longer the tokens' indices
        self.reach = MAX_LENGTH  # tokens with equal values are at most this far apart

    def of_one_token(self) -> Tensor:
        if (self.query, self.key, self.plus) not in ((1, 0, 0), (0, 1, 0)):
            self.refuse()
        return self.values

    def with_values(self, values: Tensor) -> _Index:
        return _Index(self.query, self.key, values, is_table=True)

    def new_ones(self, *_: object, **__: object) -> _Rule:
        return _Rule()

    def new_zeros(self, *_: object, **__: object) -> _Rule:
        return _nothing()

    def __neg__(self) -> _Index:
        return _Index(-self.query, -self.key, self.values, -self.plus, self.is_table)

    def __add__(self, other: _Index | int) -> _Index:
        if isinstance(other, int):
            other = _Index(0, 0, self.values, other)
        query, key, plus = self.query + other.query, self.key + other.key, self.plus + other.plus
        return _Index(query, key, self.values, plus, self.is_table or other.is_table)

    def __sub__(self, other: _Index | _OfExample | int) -> _Index:
        if isinstance(other, _OfExample):
            return self.with_values(self.of_one_token() - other.numbers)
        return self + -other

    def __floordiv__(self, size: int) -> _Index:
        chunks = self.with_values(self.of_one_token() // size)
        chunks.reach = size - 1
        return chunks

    def __abs__(self) -> _Distance:
        return _Distance(self)

    def __eq__(self, other: Any) -> _Rule:  # type: ignore[override]
        if not (self.is_table and self.query == other.key):
            self.refuse()
        return _Rule(-self.reach, self.reach, [self.of_one_token()], uses_tables=True)

    def __ge__(self, other: _Index | int) -> _Rule:
        return (self - other).is_not_negative()

    def __gt__(self, other: _Index | int) -> _Rule:
        return (self - other - 1).is_not_negative()

    def __le__(self, other: _Index | int) -> _Rule:
        return (-self + other).is_not_negative()

    def __lt__(self, other: _Index | int) -> _Rule:
        return (-self + other - 1).is_not_negative()

    def is_not_negative(self) -> _Rule:
        if (self.query, self.key) == (-1, 1):
            return _Rule(first=-self.plus, uses_tables=self.is_table)
        if (self.query, self.key) == (1, -1):
            return _Rule(last=self.plus, uses_tables=self.is_table)
        values = self.of_one_token()
        # An image's tokens see each other. A prompt with no image has -1 throughout that table.
        if self.is_table and can_read(values) and not (values >= 0).any():
            return _nothing()
        return _Rule(uses_tables=self.is_table)


class _Distance(_Symbol):
    def __init__(self, offset: _Index) -> None:
        self.offset = offset

    def __le__(self, most: int) -> _Rule:
        return (self.offset <= most) & (-self.offset <= most)

    def __lt__(self, limit: int) -> _Rule:
        return (self.offset < limit) & (-self.offset < limit)


class _Lookups(TorchFunctionMode):
    """Gives `table[example]` and `table[example, index]` a meaning, and no other use of torch."""

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        operands = [y for x in args for y in (x if isinstance(x, tuple) else [x])]
        if not any(isinstance(x, _Symbol) for x in operands):
            return function(*args, **(kwargs or {}))
        if function is Tensor.__getitem__ and isinstance(operands[1], _OfExample):
            table, example, *indices = operands
            if table.dim() == 1 and not indices:
                return _OfExample(table[example.numbers])
            if table.dim() == 2 and len(indices) == 1:
                return indices[0].with_values(table[example.numbers, indices[0].of_one_token()])
        raise TypeError
