"""Pieces of the attention pattern, which between them hold each allowed score once.

Ordinary rows meet ordinary keys in the band, which each backend cuts its own way. They meet the
global keys apart, and global rows meet all keys.
"""

import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from lfattn.core.band import Mode, runs_of
from lfattn.core.call import Call
from lfattn.core.mask_tables import Tokens
from lfattn.core.pattern import Pattern

ROWS = 128  # queries in a dense piece of the band
SCORES = ROWS * 1024  # the most scores in any dense piece, per example and head


class Heads(NamedTuple):
    """Query heads with one dilation, and the key heads that serve equally many of them."""

    query: slice
    key: slice
    dilation: int = 1


class Span(NamedTuple):
    """Some tokens: the same slice of each example, or each example's own global tokens."""

    positions: Tensor  # (1 or B, n), distinct within an example
    live: Tensor | None  # (B, n): which of them take part; None if all do
    cut: slice | None  # the same tokens as a slice, if they are one

    def take(self, x: Tensor, fill: float = 0.0) -> Tensor:
        """These tokens of a (B, H, N, D) tensor, with `fill` for those that take no part."""
        x = x[:, :, self.cut] if self.cut else x.gather(2, self._gather_index(x))
        return x if self.live is None else x.where(self.live[:, None, :, None], fill)

    def add(self, x: Tensor, update: Tensor) -> None:
        if self.live is not None:
            update = update.where(self.live[:, None, :, None], 0)
        if self.cut:
            x[:, :, self.cut].add_(update)
        else:
            x.scatter_add_(2, self._gather_index(x), update)

    def put(self, x: Tensor, update: Tensor) -> None:
        if self.live is not None:
            old = self._replace(live=None).take(x)
            update = update.where(self.live[:, None, :, None], old)
        if self.cut:
            x[:, :, self.cut] = update
        else:
            x.scatter_(2, self._gather_index(x), update)

    def _gather_index(self, x: Tensor) -> Tensor:
        return self.positions[:, None, :, None].expand(-1, x.shape[1], -1, x.shape[3])


class Products(Protocol):
    """A piece's three products, named as in `diagonal_mm`. Results have the accumulation dtype."""

    def __call__(self, mode: Mode, a: Tensor, b: Tensor, scale: float = 1.0) -> Tensor: ...


class DenseProducts(NamedTuple):
    dtype: torch.dtype

    def __call__(self, mode: Mode, a: Tensor, b: Tensor, scale: float = 1.0) -> Tensor:
        a, b = a.to(self.dtype), b.to(self.dtype)
        if mode == "scores":
            return (a if scale == 1 else a * scale) @ b.mT
        out = (a if mode == "context" else a.mT) @ b
        return out if scale == 1 else out.mul_(scale)


class Piece(NamedTuple):
    """Its scores are (B, H, rows, columns). A column is a key, or in a band a diagonal."""

    heads: Heads
    rows: Span
    keys: Span
    j: Tensor  # (1 or B, 1 or rows, columns): each score's key
    allowed: Tensor  # (1 or B, 1, rows, columns)
    global_rows: bool
    product: Products
    # Where `i` and `j` lie in the call's tensors, if those hold only a part of the sequence.
    stored_at: tuple[Tensor, Tensor] | None = None

    @property
    def offset(self) -> Tensor:
        """(1 or B, rows, columns): j - i."""
        return self.j - self.rows.positions[:, :, None]


def head_runs(pattern: Pattern, heads: int, key_heads: int) -> Iterator[Heads]:
    group = heads // key_heads
    for run, dilation in runs_of(pattern.per_head(heads)):
        # Cut where the run enters and leaves whole groups.
        start, stop = run.start, run.stop
        cuts = {
            start,
            min(-(-start // group) * group, stop),
            max(stop // group * group, start),
            stop,
        }
        for a, b in itertools.pairwise(sorted(cuts)):
            yield Heads(slice(a, b), slice(a // group, (b - 1) // group + 1), dilation)


def split(tokens: range, size: int) -> Iterator[range]:
    return (tokens[start : start + size] for start in range(0, len(tokens), size))


class Cutter:
    def __init__(self, call: Call) -> None:
        _, self.heads, self.length, _ = call.qkv.query.shape
        self.key_heads = call.qkv.key.shape[1]
        self.call, self.tokens = call, Tokens.of(call.masks)
        self.position = torch.arange(self.length, device=call.qkv.query.device)[None]
        self.ordinary_rows, self.ordinary_keys = self.tokens.real, self.tokens.keys
        if self.tokens.globals is not None:
            others = ~self.tokens.globals.mask
            self.ordinary_rows, self.ordinary_keys = (
                others if live is None else others & live
                for live in (self.tokens.real, self.tokens.keys)
            )

    def global_pieces(self) -> Iterator[Piece]:
        if self.tokens.globals is None:
            return
        heads = Heads(slice(0, self.heads), slice(0, self.key_heads))
        for positions in self.tokens.globals.positions.split(ROWS, 1):
            special = Span(positions, self.tokens.globals.mask.gather(1, positions), None)
            for others in split(range(self.length), SCORES // max(positions.shape[1], 32)):
                rows, keys = (
                    self.span(others, self.ordinary_rows),
                    self.span(others, self.tokens.keys),
                )
                yield self.dense_piece(heads, rows, special, "keys")
                yield self.dense_piece(heads, special, keys, "rows")

    def span(self, tokens: range, live: Tensor | None) -> Span:
        cut = slice(tokens.start, tokens.stop, tokens.step)
        return Span(self.position[:, cut], None if live is None else live[:, cut], cut)

    def dense_piece(
        self, heads: Heads, rows: Span, keys: Span, kind: Literal["band", "keys", "rows"]
    ) -> Piece:
        """A piece of the band, or one whose keys or whose rows are global."""
        i, j = rows.positions[:, :, None], keys.positions[:, None, :]
        special = self.tokens.globals and self.tokens.globals.mask
        if kind == "band":
            seen, live = (
                self.in_band(i, j, heads.dilation),
                (self.ordinary_rows, self.ordinary_keys),
            )
        else:
            seen = (i >= 0) & (j >= 0)
            live = (self.ordinary_rows, special) if kind == "keys" else (special, self.tokens.keys)
        products = DenseProducts(self.call.accumulate_dtype)
        return Piece(
            heads, rows, keys, j, self.allowed(i, j, seen, *live), kind == "rows", products
        )

    def in_band(self, i: Tensor, j: Tensor, dilation: int) -> Tensor:
        """For rows and keys of the same residue."""
        pattern = self.call.pattern
        left, right, block = pattern.left, pattern.right, pattern.block
        ahead = j - (i - i % block)
        return (ahead >= -left * dilation) & (ahead < block + right * dilation)

    def allowed(
        self, i: Tensor, j: Tensor, seen: Tensor, live_rows: Tensor | None, live_keys: Tensor | None
    ) -> Tensor:
        """`seen`, less what causality, documents and the (B, N) tables of live tokens rule out."""
        if self.call.pattern.causal:
            seen = seen & (j <= i)
        for live, position in ((live_rows, i), (live_keys, j)):
            if live is not None:
                seen = seen & _look_up(live, position)
        if self.tokens.documents is not None:
            first = self.tokens.documents.first
            seen = seen & (_look_up(first, i) == _look_up(first, j))
        return seen[:, None]


def _look_up(table: Tensor, position: Tensor) -> Tensor:
    found = table.gather(1, position.flatten(1).expand(len(table), -1))
    return found.view(len(table), *position.shape[1:])
