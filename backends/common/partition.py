"""Pieces of the attention pattern, which between them hold each allowed score once.

Ordinary rows meet ordinary keys in the band, which each backend cuts its own way. They meet the
global keys apart, and global rows meet all keys.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lfattn.core.band import Mode, runs_of
from lfattn.core.call import Call
from lfattn.core.mask_tables import Tokens
from lfattn.core.pattern import Pattern

ROWS = 128  # queries in a dense piece of the band
SCORES = ROWS * 1024  # in a piece that stays in a CPU's cache, per example and head
_LANES = 16  # torch takes twice as long over 8 keys, which don't fill a vector


class Heads(NamedTuple):
    """Query heads with one dilation, and the key heads that serve equally many of them."""

    query: slice
    key: slice
    dilation: int = 1


class Span(NamedTuple):
    """Some tokens: the same slice of each example, or each example's own global tokens."""

    positions: Tensor  # (1 or B, n), distinct within an example
    live: Tensor | None  # (B, n): the others may hold anything. None if all can be read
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


class Chunks(NamedTuple):
    """A `number` of chunks of `size` rows. Each one's keys begin `size` after the last one's."""

    dtype: torch.dtype
    size: int
    number: int = 1

    def __call__(self, mode: Mode, a: Tensor, b: Tensor, scale: float = 1.0) -> Tensor:
        a, b = self.rows(a.to(self.dtype)), b.to(self.dtype)
        if mode == "scores":
            return ((a if scale == 1 else a * scale) @ self.keys(b).mT).flatten(2, 3)
        if mode == "context":
            out = (a @ self.keys(b)).flatten(2, 3)
        else:
            out = self.summed(a.mT @ self.rows(b))
        return out if scale == 1 else out.mul_(scale)

    def rows(self, x: Tensor) -> Tensor:
        """(B, H, rows, ...) as (B, H, chunks, size, ...)"""
        return torch.unflatten(x, 2, (self.number, self.size))

    def keys(self, x: Tensor) -> Tensor:
        """(B, H, keys, ...) as overlapping views, (B, H, chunks, columns, ...)"""
        columns = x.shape[2] - (self.number - 1) * self.size
        return x.unfold(2, columns, self.size).movedim(-1, 3)

    def summed(self, x: Tensor) -> Tensor:
        """The transpose of `keys`: adds up each key's terms, in a fixed order."""
        if self.number == 1:
            return x[:, :, 0]
        parts = x.split(self.size, 3)
        shape = (*x.shape[:2], self.number + len(parts) - 1, self.size, x.shape[4])
        total = x.new_zeros(shape, dtype=self.dtype)
        for ahead, part in enumerate(parts):
            total[:, :, ahead : ahead + self.number, : part.shape[3]].add_(part)
        return total.flatten(2, 3)[:, :, : (self.number - 1) * self.size + x.shape[3]]


class Piece(NamedTuple):
    """Its scores are (B, H, rows, columns). A column is one of a chunk's keys, or a diagonal."""

    heads: Heads
    rows: Span
    keys: Span
    # Each score's query and key. These three broadcast to (B, 1, chunks, a chunk's rows, columns).
    i: Tensor
    j: Tensor
    allowed: Tensor
    product: Products
    global_rows: bool = False
    is_first: bool = False  # no piece before it has any of its rows
    # Where `i` and `j` lie in the call's tensors, if those hold only a part of the sequence.
    stored_at: tuple[Tensor, Tensor] | None = None

    @property
    def offset(self) -> Tensor:
        """(1 or B, rows, columns): j - i."""
        return (self.j - self.i).flatten(1, 3)

    def by_chunk(self, scores: Tensor) -> Tensor:
        return torch.unflatten(scores, 2, self.i.shape[2:4])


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


Lookup = Callable[[Tensor], Tensor]  # from a (B, N) table to its entry for each row, or each key
# (B, N): the rows and the keys that take part, if not all do.
Live = tuple[Tensor | None, Tensor | None]


class Cutter:
    """`most` bounds the scores in a piece, per example and head."""

    def __init__(self, call: Call, most: int = SCORES) -> None:
        _, self.heads, self.length, _ = call.qkv.query.shape
        self.key_heads, self.most = call.qkv.key.shape[1], most
        self.call, self.tokens = call, Tokens.of(call.masks, _LANES)
        self.position = torch.arange(self.length, device=call.qkv.query.device)[None]
        real, keys, special, _ = self.tokens
        if special is not None:
            real = ~special.mask if real is None else real ^ special.mask
            keys = real if keys is None or keys is self.tokens.real else keys ^ special.mask
        self.ordinary: Live = real, keys

    def global_pieces(self) -> Iterator[Piece]:
        if self.tokens.globals is None:
            return
        heads = Heads(slice(0, self.heads), slice(0, self.key_heads))
        is_global = self.tokens.globals.mask
        for positions in self.tokens.globals.positions.split(self.most * ROWS // SCORES, 1):
            special = Span(positions, None, None)
            for others in split(range(self.length), self.most // max(positions.shape[1], 32)):
                span = self.span(others)
                yield self._piece(heads, span, special, (self.ordinary[0], is_global))
                rows = self._piece(heads, special, span, (is_global, self.tokens.keys))
                yield rows._replace(global_rows=True)

    def band_piece(self, heads: Heads, rows: range, keys: range, count: int = 1) -> Piece:
        """Of `count` chunks, which must all lie alike to the pattern's blocks."""
        return self._piece(heads, self.span(rows), self.span(keys), self.ordinary, count)

    def span(self, tokens: range) -> Span:
        cut = slice(tokens.start, tokens.stop, tokens.step)
        return Span(self.position[:, cut], None, cut)

    def _piece(self, heads: Heads, rows: Span, keys: Span, live: Live, count: int = 1) -> Piece:
        chunks = Chunks(self.call.accumulate_dtype, rows.positions.shape[1] // count, count)

        def of_rows(table: Tensor) -> Tensor:
            return chunks.rows(_entries(table, rows))[..., None]

        def of_keys(table: Tensor) -> Tensor:
            return chunks.keys(_entries(table, keys))[:, :, :, None]

        i = chunks.rows(rows.positions[:, None])[..., None]
        j = chunks.keys(keys.positions[:, None])[:, :, :, None]
        seen = None
        if rows.cut and keys.cut:
            seen = self.in_band(i[:, :, :1], j[:, :, :1], heads.dilation)
        elif self.call.pattern.causal:
            seen = j <= i
        allowed = self.allowed(seen, live, of_rows, of_keys)
        return Piece(heads, rows, keys, i, j, allowed, chunks)

    def in_band(self, i: Tensor, j: Tensor, dilation: int) -> Tensor:
        """For rows and keys of the same residue."""
        left, right, _, causal, block = self.call.pattern
        ahead = j - (i if block == 1 else i - i % block)
        seen = ahead == ahead.clamp(-left * dilation, block - 1 + right * dilation)
        return seen & (j <= i) if causal and block > 1 else seen

    def allowed(self, seen: Tensor | None, live: Live, of_rows: Lookup, of_keys: Lookup) -> Tensor:
        """`seen`, less the tokens that take no part and the pairs from different documents."""
        rules = [] if seen is None else [seen]
        rules += [of(x) for of, x in zip((of_rows, of_keys), live, strict=True) if x is not None]
        if self.tokens.documents is not None:
            first = self.tokens.documents.first
            rules.append(of_rows(first) == of_keys(first))
        return functools.reduce(operator.and_, rules)


def _entries(table: Tensor, span: Span) -> Tensor:
    """(B, 1, tokens)"""
    return (table[:, span.cut] if span.cut else table.gather(1, span.positions))[:, None]
