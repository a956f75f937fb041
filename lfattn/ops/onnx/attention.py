"""The op as ONNX loops over tiles of queries.

The batch's real tokens form two lists, the ordinary and the global ones. A tile of ordinary queries
meets its neighbours in their list, and its example's global keys. A tile of global queries meets
all of its example's keys. Only one tile's scores exist at a time, and no result reads padding.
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
from lfattn.ops.onnx.graph import BOOL, INT64, Builder, Symbol

# Queries in a tile. Fewer gather each key more often; more compute more scores outside the band.
BAND_TILE, FULL_TILE = 128, 256


class _Flattened(NamedTuple):
    """A (B, H, N, D) tensor as (B * N * H, D), which is how a model's projections lie already."""

    flat: Symbol
    sizes: list[Symbol]  # B, N, H, D


class _Projections(NamedTuple):
    query: _Flattened
    key: _Flattened
    value: _Flattened


class _List(NamedTuple):
    tokens: Symbol  # numbered through the batch, example after example, and then a spare token 0
    bounds: Symbol  # (B + 2,), where each example's begin. An empty batch has an example 0 too.


class _QueryTile(NamedTuple):
    first_token: Symbol  # of the example
    heads: Symbol  # the numbers of the query heads
    i: Symbol  # (T,), the queries' tokens
    j: Symbol  # (K,), the keys'


class _Scores(NamedTuple):
    masked: Symbol  # (heads, T, K)
    is_empty: Symbol | None  # (heads or 1, T or 1, 1): whether the query sees no key


class _Output(NamedTuple):
    of_tile: Callable[[Symbol, _QueryTile, _Projections], Symbol]  # (heads, T, width), from scores
    width: Symbol | int
    empty: float  # what padding gets, and a query that sees no key


def attend(op: Builder, call: Call) -> tuple[Symbol, Symbol]:
    """The output and `lse`. In place of tensors, `call` holds the graph's values.

    Each has loops of its own. Few models read `lse`, and the exporter drops only whole loops.
    """
    attention = _Attention(op, call)
    return attention.out(), attention.lse()


class _Attention:
    def __init__(self, op: Builder, call: Call) -> None:
        self.op, self.call = op, call
        self.pattern = call.pattern.clamped(MAX_LENGTH)
        shown = call.masks.key_mask
        self.is_shown = None if shown is None else op.input(shown).reshape(-1).to(BOOL)
        self.qkv = self._projections(call.qkv)
        self.global_qkv = self._projections(call.global_qkv) if call.global_qkv else self.qkv
        out_dtype = op.input(call.qkv.query).value.dtype
        assert out_dtype is not None
        self.out_dtype = out_dtype
        self.dtype = out_dtype if out_dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
        self.batch, self.length, self.heads, head_dim = self.qkv.query.sizes
        self.total, self.value_dim = self.batch * self.length, self.qkv.value.sizes[3]
        if call.scale is None:
            self.scale = op.Reciprocal(op.Sqrt(head_dim.to(self.dtype)))
        else:
            self.scale = self._number(call.scale)
        self.is_ordinary, self.is_global, self.document = self._masks()

    def out(self) -> Symbol:
        op = self.op

        def of_tile(scores: Symbol, tile: _QueryTile, qkv: _Projections) -> Symbol:
            # Rows of a matrix, or OpenVINO would fuse the products and the softmax. That kernel
            # stays wrong after a first call with one key.
            rows = scores.reshape(scores.size(0) * scores.size(1), scores.size(2))
            weights = op.Reshape(op.Softmax(rows, axis=-1), op.Shape(scores), allowzero=1)
            return weights @ self._gather(qkv.value, tile, tile.j)

        return self._whole_batch(_Output(of_tile, self.value_dim, 0)).to(self.out_dtype)

    def lse(self) -> Symbol:
        op = self.op

        def of_tile(scores: Symbol, *_: object) -> Symbol:
            # The largest weight is exp(row_max - lse), which is quicker than ReduceLogSumExp.
            # The sum is 1 or NaN. OpenVINO's ReduceMax gives no NaN.
            weights = op.Softmax(scores, axis=-1)
            largest = op.ReduceMax(weights, [2]) / op.ReduceSum(weights, [2])
            return op.ReduceMax(scores, [2]) - op.Log(largest)

        return op.Squeeze(self._whole_batch(_Output(of_tile, 1, -math.inf)), [3])

    def _whole_batch(self, output: _Output) -> Symbol:
        """(B, H, N, width)."""
        op, dilations = self.op, self.pattern.dilation
        if len(dilations) == 1:
            rows = self._some_heads(output, op.arange(self.heads), *dilations)
        else:
            runs = [
                self._some_heads(output, op.Range(run.start, run.stop, 1), dilation)
                for run, dilation in runs_of(dilations)
            ]
            rows = op.Concat(*runs, axis=1)
        return rows.reshape(self.batch, self.length, self.heads, output.width).permute(0, 2, 1, 3)

    def _masks(self) -> tuple[Symbol, Symbol | None, Symbol | None]:
        """Of each token: whether it is ordinary, whether global, and its document."""
        op, masks, tokens = self.op, self.call.masks, self.op.arange(self.total)
        is_real, is_global, document = tokens >= 0, None, None
        if masks.attention_mask is not None:
            is_real = op.input(masks.attention_mask).reshape(-1).to(BOOL)
        globals_matter = self.call.global_qkv is not None or not self.pattern.covers(MAX_LENGTH)
        if masks.global_attention_mask is not None and globals_matter:
            is_global = op.input(masks.global_attention_mask).reshape(-1).to(BOOL) & is_real
            is_global = is_global if self.is_shown is None else is_global & self.is_shown
        if masks.segment_ids is not None:
            ids = op.input(masks.segment_ids).reshape(-1).to(INT64)
            document = op.CumSum((~ids.equals(ids[op.Max(tokens - 1, 0)])).to(INT64), 0)
        return is_real if is_global is None else is_real & ~is_global, is_global, document

    def _some_heads(self, output: _Output, heads: Symbol, dilation: int) -> Symbol:
        """(B * N, heads, width), of heads that have the same dilation."""
        op = self.op
        ordinary = self._list(self.is_ordinary, dilation)
        special = None if self.is_global is None else self._list(self.is_global, 1)
        lists = [(ordinary, self._tiled(output, ordinary, special, heads, dilation))]
        if special is not None:
            lists.append((special, self._tiled(output, special, ordinary, heads, None)))

        # Each list's rows go to their tokens. The rest is padding, which gets a row 0.
        parts = [op.Expand(self._number(output.empty), op.vector(1, heads.size(0), output.width))]
        source, first = op.Expand(0, op.vector(self.total)), op.constant(1)
        for queries, (part, rows) in lists:
            source = op.ScatterElements(source, queries.tokens.slice(0, -1), rows + first)
            first = first + part.size(0)
            parts.append(part)
        return op.Concat(*parts, axis=0)[source]

    def _list(self, is_listed: Symbol, dilation: int) -> _List:
        op, firsts = self.op, self.op.arange(self.batch + 2) * self.length
        order = (firsts.slice(0, -2).unsqueeze(1) + self._by_residue(dilation)).reshape(-1)
        before = op.CumSum(op.Concat([0], is_listed.to(INT64), axis=0), 0)
        tokens = op.Concat(order.select(is_listed[order]), [0], axis=0)
        return _List(tokens, before[op.Min(firsts, self.total)])

    def _by_residue(self, dilation: int) -> Symbol:
        """All positions, so ordered that a dilated band's are neighbours: 0, d, 2d, ..., 1, ..."""
        op = self.op
        if dilation == 1:
            return op.arange(self.length)
        residues = op.arange(op.Min(self.length, dilation)).unsqueeze(1)
        positions = (residues + op.Range(0, self.length, dilation)).reshape(-1)
        return positions.select(positions < self.length)

    def _tiled(
        self, output: _Output, own: _List, other: _List | None, heads: Symbol, dilation: int | None
    ) -> tuple[Symbol, Symbol]:
        """The tiles' rows, and the row of each of `own`'s tokens. Global ones have no dilation.

        Turns must agree in shape, so an example's last tile may repeat its last query. The one turn
        of an empty list has the spare token as a query and a key, unless the batch is empty too.
        """
        op, pattern = self.op, self.pattern
        counts = own.bounds.slice(1, self.batch + 2) - own.bounds.slice(0, -1)
        most = op.Max(op.ReduceMax(counts, keepdims=0), op.Min(self.total, 1))
        full_size = FULL_TILE if dilation is None or pattern.covers(MAX_LENGTH) else BAND_TILE
        tiles = op.Max((most + (full_size - 1)) // full_size, 1)
        size = (most + tiles - 1) // tiles
        grid = op.arange(self.batch * tiles)
        busy = grid.select(grid % tiles * size < counts[grid // tiles])
        turns = op.Concat(busy, [0], axis=0).slice(0, op.Max(busy.size(0), 1))
        examples = turns // tiles
        starts = own.bounds[examples] + turns % tiles * size

        def turn(number: Symbol) -> Symbol:
            example, start = examples[number], starts[number]
            low, high = own.bounds[example], op.Max(own.bounds[example + 1], 1)
            i = own.tokens[op.Min(op.arange(size) + start, high - 1)]
            if dilation is not None:
                # Gaps only bring tokens closer in the list, so these hold all of the band.
                right = 0 if pattern.causal else pattern.right + pattern.block - 1
                low = op.Max(low, start - self._capped(pattern.left + pattern.block - 1))
                high = op.Min(high, start + size + self._capped(right))
            j = own.tokens.slice(low, op.Min(high, self.total))
            if other is not None:
                others = other.tokens.slice(other.bounds[example], other.bounds[example + 1])
                j = op.Concat(j, others, axis=0)
            tile = _QueryTile(example * self.length, heads, i, self._in_reach(i, j))
            qkv = self.global_qkv if dilation is None else self.qkv
            in_band = None if dilation is None else self._in_band(tile, dilation)
            scores, is_empty = self._scores(tile, qkv, in_band)
            found = output.of_tile(scores, tile, qkv)
            if is_empty is not None:
                found = op.Where(is_empty, self._number(output.empty), found)
            return found.permute(1, 0, 2)

        stacked = op.loop(turns.size(0), turn, self.dtype, rank=3)
        is_own = (op.arange(size) < (own.bounds[examples + 1] - starts).unsqueeze(1)).reshape(-1)
        rows = stacked.reshape(is_own.size(0), heads.size(0), output.width)
        return rows, op.arange(is_own.size(0)).select(is_own)

    def _in_reach(self, i: Symbol, j: Symbol) -> Symbol:
        """Leaves out the keys of other documents, those after all the queries, and hidden ones."""
        op = self.op
        if self.document is not None:
            asked, answers = self.document[i], self.document[j]
            j = j.select((answers >= op.ReduceMin(asked)) & (answers <= op.ReduceMax(asked)))
        if self.pattern.causal:
            j = j.select(j <= op.ReduceMax(i))
        if self.is_shown is not None:  # If all are hidden, they stay: OpenVINO can't reduce none.
            j = j.select(self.is_shown[j] | self._has_none(self.is_shown[j], 0))
        return j

    def _in_band(self, tile: _QueryTile, dilation: int) -> Symbol | None:
        """(T, K): whether the key is in the query's band, or global. None if all are."""
        pattern, i, j = self.pattern, tile.i.unsqueeze(1), tile.j
        if pattern.covers(MAX_LENGTH):
            return None
        start = i if pattern.block == 1 else i - (i - tile.first_token) % pattern.block
        lowest = start - self._capped(pattern.left * dilation)
        highest = start + self._capped(pattern.block - 1 + pattern.right * dilation)
        seen = (j >= lowest) & (j <= highest)
        if dilation > 1:
            seen = seen & (i % dilation).equals(j % dilation)
        return seen if self.is_global is None else seen | self.is_global[j]

    def _scores(self, tile: _QueryTile, qkv: _Projections, in_band: Symbol | None) -> _Scores:
        op, call, document = self.op, self.call, self.document
        query = self._gather(qkv.query, tile, tile.i) * self.scale
        key = self._gather(qkv.key, tile, tile.j)
        if self.dtype == ir.DataType.DOUBLE:  # ONNX Runtime 1.23 fuses a MatMul that it can't run.
            scores = op.Einsum(query, key, equation="htd,hkd->htk")
        else:
            scores = query @ key.permute(0, 2, 1)  # (heads, T, K)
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
        seen = functools.reduce(operator.and_, rules) if rules else None
        if seen is not None:
            # One addition to all heads is several times as fast as a Where on each.
            scores = scores + op.Where(seen, self._number(0), self._number(-math.inf))

        if self.is_shown is None and not biases:  # each query sees at least itself
            return _Scores(scores, None)
        if biases:  # which may be -inf
            seen = ~scores.equals(self._number(-math.inf))
        tests = [] if seen is None else [self._has_none(seen, 2 if biases else 1)]
        tests += [] if self.is_shown is None else [self._has_none(self.is_shown[tile.j], 0)]
        return _Scores(scores, functools.reduce(operator.or_, tests))

    def _has_none(self, flags: Symbol, axis: int) -> Symbol:
        """The axis is kept. ONNX Runtime 1.23 ignores a negative one if the tensor is empty."""
        return ~self.op.ReduceMax(flags.to(ir.DataType.UINT8), [axis]).to(BOOL)

    def _biases(self, tile: _QueryTile) -> list[Symbol]:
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

    def _content_term(
        self, side: Symbol, tile: _QueryTile, tokens: Symbol, bucket: Symbol
    ) -> Symbol:
        """`side` is read as it lies, (B, H, N, C): it is too large to transpose."""
        op, heads = self.op, tile.heads
        first = tile.first_token * (self.heads - 1) + heads * self.length
        rows = side.reshape(-1, side.size(3))[first.unsqueeze(1) + tokens].to(self.dtype)
        index = op.Expand(bucket, op.vector(heads.size(0), 1, 1))
        return op.GatherElements(rows, index, axis=2)

    def _projections(self, qkv: QKV) -> _Projections:
        def rows(x: Symbol) -> _Flattened:
            return _Flattened(x.reshape(-1, x.size(3)), [x.size(axis) for axis in range(4)])

        # Nothing else reads them: `optimize_model` drops a model's transposition with this one.
        return _Projections(*(rows(self.op.input(x).permute(0, 2, 1, 3)) for x in qkv))

    def _gather(self, rows: _Flattened, tile: _QueryTile, tokens: Symbol) -> Symbol:
        """(heads, tokens, D). A key head is read once for each query head that shares it."""
        head = tile.heads // (self.heads // rows.sizes[2])
        index = tokens * rows.sizes[2] + head.unsqueeze(1)
        return rows.flat[index].to(self.dtype)

    def _capped(self, distance: int) -> Symbol:
        """OpenVINO computes int64 in 32 bits, where a token plus a huge window would overflow."""
        return self.op.Min(self.length, min(distance, MAX_LENGTH))

    def _number(self, value: float) -> Symbol:
        return self.op.constant(value, self.dtype)
