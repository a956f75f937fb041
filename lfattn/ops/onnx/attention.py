"""The op as ONNX loops: over the examples, and in each over tiles of queries.

An example's real tokens form two lists of positions, the ordinary and the global ones. A tile of
ordinary queries meets its neighbours in their list, and the global keys. A tile of global queries
meets every key. Only one tile's scores exist at a time, and padding is never read.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from lfattn.core.band import runs_of
from lfattn.core.call import QKV, Call
from lfattn.core.checks import MAX_LENGTH
from lfattn.ops.onnx.graph import Builder, Stacked, Symbol

TILE = 128  # queries. Fewer gather each key more often; more compute more scores outside the band.
_BOOL, _INT64 = ir.DataType.BOOL, ir.DataType.INT64


class _Rows(NamedTuple):
    """A (B, H, N, D) tensor as (B * N * H, D), which is how a model's projections lie already."""

    flat: Symbol
    heads: Symbol


class _Projections(NamedTuple):
    query: _Rows
    key: _Rows
    value: _Rows


class _Example(NamedTuple):
    first_token: Symbol  # in the whole batch
    is_ordinary: Symbol  # (N,), real and not global
    is_global: Symbol | None  # (N,), never true at padding
    document: Symbol | None  # (N,)


class _Tile(NamedTuple):
    example: _Example
    heads: Symbol  # the numbers of the query heads
    i: Symbol  # (T,), the queries' positions
    j: Symbol  # (K,), the keys'


class _Result(NamedTuple):
    out: Symbol  # (rows, heads, Dv)
    lse: Symbol  # (rows, heads)


def attend(op: Builder, call: Call) -> tuple[Symbol, Symbol]:
    """The output and `lse`. In place of tensors, `call` holds the graph's values."""
    return _Attention(op, call).whole_batch()


class _Attention:
    def __init__(self, op: Builder, call: Call) -> None:
        self.op, self.call = op, call
        self.pattern = call.pattern.clamped(MAX_LENGTH)
        query, value = op.input(call.qkv.query), op.input(call.qkv.value)
        assert query.value.dtype is not None
        self.out_dtype = query.value.dtype
        is_double = self.out_dtype == ir.DataType.DOUBLE
        self.dtype = ir.DataType.DOUBLE if is_double else ir.DataType.FLOAT
        self.batch, self.heads, self.length, head_dim = map(query.size, range(4))
        self.value_dim = value.size(3)
        if call.scale is None:
            self.scale = op.Reciprocal(op.Sqrt(head_dim.to(self.dtype)))
        else:
            self.scale = self._number(call.scale)
        self.qkv = self._projections(call.qkv)
        self.global_qkv = self._projections(call.global_qkv) if call.global_qkv else self.qkv

    def whole_batch(self) -> tuple[Symbol, Symbol]:
        out, lse = self._loop(self.batch, self._one_example)
        rows = (self.batch, self.length, self.heads)
        out = out.reshape(*rows, self.value_dim).to(self.out_dtype)
        return out.permute(0, 2, 1, 3), lse.reshape(*rows).permute(0, 2, 1)

    def _one_example(self, number: Symbol) -> _Result:
        op, example, dilations = self.op, self._example(number), self.pattern.dilation
        if len(dilations) == 1:
            return self._some_heads(example, op.arange(self.heads), *dilations)
        runs = [
            self._some_heads(example, op.Range(run.start, run.stop, 1), dilation)
            for run, dilation in runs_of(dilations)
        ]
        return _Result(*(op.Concat(*parts, axis=1) for parts in zip(*runs, strict=True)))

    def _example(self, number: Symbol) -> _Example:
        op, masks = self.op, self.call.masks
        is_real = op.Expand(op.constant(True, _BOOL), op.vector(self.length))
        is_global = document = None
        if masks.attention_mask is not None:
            is_real = op.input(masks.attention_mask)[number].to(_BOOL)
        globals_matter = self.call.global_qkv is not None or not self.pattern.covers(MAX_LENGTH)
        if masks.global_attention_mask is not None and globals_matter:
            is_global = op.input(masks.global_attention_mask)[number].to(_BOOL) & is_real
        if masks.segment_ids is not None:
            ids = op.input(masks.segment_ids)[number].to(_INT64)
            before = ids[op.Max(op.arange(self.length) - 1, 0)]
            document = op.CumSum((~ids.equals(before)).to(_INT64), 0)
        is_ordinary = is_real if is_global is None else is_real & ~is_global
        return _Example(number * self.length, is_ordinary, is_global, document)

    def _some_heads(self, example: _Example, heads: Symbol, dilation: int) -> _Result:
        """All N rows of heads that have the same dilation."""
        op, pattern = self.op, self.pattern
        ordinary = self._by_residue(dilation)
        ordinary = ordinary.select(example.is_ordinary[ordinary])
        special = None
        if example.is_global is not None:
            special = op.arange(self.length).select(example.is_global)

        def ordinary_tile(i: Symbol, start: Symbol, stop: Symbol) -> _Result:
            # Gaps only bring tokens closer in the list, so these hold all of the band.
            left = pattern.left + pattern.block - 1
            right = 0 if pattern.causal else pattern.right + pattern.block - 1
            j = ordinary.slice(op.Max(start - left, 0), stop + right)
            j = j if special is None else op.Concat(j, special, axis=0)
            tile = self._tile(example, heads, i, j)
            return self._softmax(tile, self.qkv, self._in_band(tile, dilation))

        lists = [(ordinary, self._tiled(ordinary, heads, ordinary_tile))]
        if special is not None:
            everyone = op.Concat(ordinary, special, axis=0)

            def global_tile(i: Symbol, start: Symbol, stop: Symbol) -> _Result:
                return self._softmax(self._tile(example, heads, i, everyone), self.global_qkv, None)

            lists.append((special, self._tiled(special, heads, global_tile)))
        return self._in_order(lists, heads)

    def _by_residue(self, dilation: int) -> Symbol:
        """All positions, so ordered that a dilated band's are neighbours: 0, d, 2d, ..., 1, ..."""
        op = self.op
        if dilation == 1:
            return op.arange(self.length)
        residues = op.arange(op.Min(self.length, dilation)).unsqueeze(1)
        positions = (residues + op.Range(0, self.length, dilation)).reshape(-1)
        return positions.select(positions < self.length)

    def _tiled(
        self, queries: Symbol, heads: Symbol, one_tile: Callable[[Symbol, Symbol, Symbol], _Result]
    ) -> _Result:
        """A loop's turns must agree in shape, so the last tile may repeat the last query."""
        op, count = self.op, queries.size(0)
        tiles = (count + (TILE - 1)) // TILE
        size = (count + tiles - 1) // op.Max(tiles, 1)

        def turn(number: Symbol) -> _Result:
            start = number * size
            stop = start + size
            return one_tile(queries[op.Min(op.Range(start, stop, 1), count - 1)], start, stop)

        out, lse = self._loop(tiles, turn)
        rows = (tiles * size, heads.size(0))
        return _Result(out.reshape(*rows, self.value_dim), lse.reshape(*rows))

    def _in_order(self, lists: list[tuple[Symbol, _Result]], heads: Symbol) -> _Result:
        """Each list's rows at their positions. The rest is padding, which gets a row 0."""
        op, count = self.op, heads.size(0)
        outs = [op.Expand(self._number(0), op.vector(1, count, self.value_dim))]
        lses = [op.Expand(self._number(-math.inf), op.vector(1, count))]
        source, first = op.Expand(0, op.vector(self.length)), op.constant(1)
        for positions, result in lists:
            source = op.ScatterElements(source, positions, op.arange(positions.size(0)) + first)
            first = first + result.lse.size(0)
            outs.append(result.out)
            lses.append(result.lse)
        return _Result(op.Concat(*outs, axis=0)[source], op.Concat(*lses, axis=0)[source])

    def _tile(self, example: _Example, heads: Symbol, i: Symbol, j: Symbol) -> _Tile:
        """Leaves out the keys of other documents than the queries', and those after them all."""
        op = self.op
        if example.document is not None:
            asked, answers = example.document[i], example.document[j]
            j = j.select((answers >= op.ReduceMin(asked)) & (answers <= op.ReduceMax(asked)))
        if self.pattern.causal:
            j = j.select(j <= op.ReduceMax(i))
        return _Tile(example, heads, i, j)

    def _in_band(self, tile: _Tile, dilation: int) -> Symbol | None:
        """(T, K): whether the key is in the query's band, or global. None if all are."""
        pattern, i, j = self.pattern, tile.i.unsqueeze(1), tile.j
        if pattern.covers(MAX_LENGTH):
            return None
        start = i if pattern.block == 1 else i - i % pattern.block
        lowest = start - pattern.left * dilation
        highest = start + (pattern.block - 1 + pattern.right * dilation)
        seen = (j >= lowest) & (j <= highest)
        if dilation > 1:
            seen = seen & (i % dilation).equals(j % dilation)
        return seen if tile.example.is_global is None else seen | tile.example.is_global[j]

    def _softmax(self, tile: _Tile, qkv: _Projections, in_band: Symbol | None) -> _Result:
        op, call, document = self.op, self.call, tile.example.document
        query = self._gather(qkv.query, tile, tile.i) * self.scale
        scores = query @ self._gather(qkv.key, tile, tile.j).permute(0, 2, 1)  # (heads, T, K)
        if call.safe_softcap is not None:
            softcap = self._number(call.safe_softcap)
            scores = op.Tanh(scores / softcap) * softcap
        biases = self._biases(tile)
        scores = functools.reduce(operator.add, biases, scores)

        rules = [] if in_band is None else [in_band]
        if document is not None:
            rules.append(document[tile.i].unsqueeze(1).equals(document[tile.j]))
        if self.pattern.causal:
            rules.append(tile.j <= tile.i.unsqueeze(1))
        if rules:
            # One addition to all heads is several times as fast as a Where on each.
            seen = functools.reduce(operator.and_, rules)
            scores = scores + op.Where(seen, self._number(0), self._number(-math.inf))

        weights = op.Softmax(scores, axis=-1)
        out = weights @ self._gather(qkv.value, tile, tile.j)
        row_max = op.ReduceMax(scores, [2])
        # The largest weight is exp(row_max - lse). ReduceLogSumExp would take as long as the rest.
        lse = row_max - op.Log(op.ReduceMax(weights, [2]))
        if biases:  # Each query sees itself, so only a bias can leave it no key.
            is_empty = row_max.equals(self._number(-math.inf))
            out, lse = op.Where(is_empty, self._number(0), out), op.Where(is_empty, row_max, lse)
        return _Result(out.permute(1, 0, 2), op.Squeeze(lse, [2]).permute(1, 0))

    def _biases(self, tile: _Tile) -> list[Symbol]:
        """The terms to add to the scores, each (heads, T, K)."""
        op, call, terms = self.op, self.call, []

        def columns(width: Symbol) -> Symbol:
            reach = width // 2
            return op.Clip(tile.j - (tile.i - reach).unsqueeze(1), 0, width - 1)

        if call.bias is not None:
            # Gather is quick for whole rows only, so a row holds one column of all heads.
            table = op.input(call.bias)[tile.heads].to(self.dtype).permute(1, 0)
            terms.append(table[columns(table.size(0))].permute(2, 0, 1))
        if call.content is not None:
            by_query, by_key, buckets = map(op.input, call.content)
            # A runtime refuses an index past the end, but would count a negative one backwards.
            buckets = op.Where(buckets < 0, by_query.size(3), buckets)
            bucket = buckets[columns(buckets.size(0))]
            terms.append(self._content_term(by_query, tile, tile.i, bucket))
            terms.append(
                self._content_term(by_key, tile, tile.j, bucket.permute(1, 0)).permute(0, 2, 1)
            )
        return terms

    def _content_term(self, side: Symbol, tile: _Tile, tokens: Symbol, bucket: Symbol) -> Symbol:
        """`side` is read as it lies, (B, H, N, C): it is too large to transpose."""
        op, heads = self.op, tile.heads
        first = tile.example.first_token * self.heads + heads * self.length
        rows = side.reshape(-1, side.size(3))[first.unsqueeze(1) + tokens].to(self.dtype)
        index = op.Expand(bucket, op.vector(heads.size(0), 1, 1))
        return op.GatherElements(rows, index, axis=2)

    def _projections(self, qkv: QKV) -> _Projections:
        def rows(x: Symbol) -> _Rows:
            return _Rows(x.permute(0, 2, 1, 3).reshape(-1, x.size(3)), x.size(1))

        return _Projections(*(rows(self.op.input(x)) for x in qkv))

    def _gather(self, rows: _Rows, tile: _Tile, tokens: Symbol) -> Symbol:
        """(heads, tokens, D). A key head is read once for each query head that shares it."""
        head = tile.heads // (self.heads // rows.heads)
        index = (tokens + tile.example.first_token) * rows.heads + head.unsqueeze(1)
        return rows.flat[index].to(self.dtype)

    def _loop(self, turns: Symbol, body: Callable[[Symbol], _Result]) -> _Result:
        kinds = [Stacked(self.dtype, rank=3), Stacked(self.dtype, rank=2)]
        return _Result(*self.op.loop(turns, body, kinds))

    def _number(self, value: float) -> Symbol:
        return self.op.constant(value, self.dtype)
