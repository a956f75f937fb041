"""The scores whose query and key lie on different ranks, as pieces for `piecewise`.

The kernels take queries and keys of the same tokens only, so these run in plain PyTorch.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lfattn.backends.common import piecewise
from lfattn.backends.common.partition import (
    ROWS,
    SCORES,
    Chunks,
    Heads,
    Piece,
    Span,
    head_runs,
    split,
)
from lfattn.core.call import QKV, Call, ContentBias, Gradients, Result, Upstream
from lfattn.ops.sharding.bundles import Keys, Queries, TaggedKeys, TaggedQueries, Tags
from lfattn.ops.sharding.routes import overlap, reach


class Region(NamedTuple):
    """Some of a crossing's rows and columns, counted from its first."""

    heads: Heads
    rows: range
    columns: range
    is_band: bool


class Crossing(NamedTuple):
    call: Call  # for its options
    rows: TaggedQueries
    columns: TaggedKeys
    regions: list[Region]

    def add_to_result(self, result: Result) -> None:
        call = self._call()
        for region in self.regions:
            piecewise.add_to_result(call, self._piece(region), result)

    def add_to_gradients(
        self, upstream: Upstream, queries: Queries, keys: Keys, bias: Tensor | None
    ) -> None:
        content = None if queries.bias is None or keys.bias is None else (queries.bias, keys.bias)
        grads = Gradients(QKV(queries.query, keys.key, keys.value), None, bias, content)
        call = self._call()
        for region in self.regions:
            piecewise.add_to_gradients(call, self._piece(region), upstream, grads)

    def _call(self) -> Call:
        (query, by_query), (key, value, by_key) = self.rows.queries, self.columns.keys
        content = self.call.content
        if content is not None and by_query is not None and by_key is not None:
            content = ContentBias(by_query.contiguous(), by_key.contiguous(), content.buckets)
        return self.call._replace(qkv=QKV(query, key, value), global_qkv=None, content=content)

    def _piece(self, region: Region) -> Piece:
        pattern, device = self.call.pattern, self.rows.queries.query.device
        row_cut, column_cut = (
            slice(x.start, x.stop, x.step) for x in (region.rows, region.columns)
        )
        row = Tags(*(x[:, 0, row_cut, None] for x in self.rows.tags))
        column = Tags(*(x[..., column_cut] for x in self.columns.tags))
        i, j = row.position, column.position
        allowed = row.live & column.live & (row.document == column.document)
        if pattern.causal:
            allowed &= j <= i
        if region.is_band:
            ahead, dilation = j - (i - i % pattern.block), region.heads.dilation
            allowed &= ahead >= -pattern.left * dilation
            allowed &= ahead < pattern.block + pattern.right * dilation
        row_index, column_index = (
            torch.arange(x.start, x.stop, x.step, device=device)[None]
            for x in (region.rows, region.columns)
        )
        return Piece(
            region.heads,
            rows=Span(i[..., 0], row.live[..., 0], row_cut),
            keys=Span(j[:, 0], column.live[:, 0], column_cut),
            i=i[:, None, None],
            j=j[:, None, None],
            allowed=allowed[:, None, None],
            product=Chunks(self.call.accumulate_dtype, len(region.rows)),
            stored_at=(row_index[:, :, None], column_index),
        )


def full_regions(call: Call, rows: int, columns: int) -> list[Region]:
    """For global rows, or global columns, which meet all the others."""
    heads = Heads(slice(0, call.qkv.query.shape[1]), slice(0, call.qkv.key.shape[1]))
    side = SCORES // max(min(rows, columns, ROWS), 1)
    height, width = (ROWS, side) if rows <= columns else (side, ROWS)
    cuts = itertools.product(split(range(rows), height), split(range(columns), width))
    return [Region(heads, i, j, is_band=False) for i, j in cuts]


def band_regions(call: Call, rows: range, halo: list[range]) -> Iterator[Region]:
    """`rows` are positions, and so are the runs of `halo`, which are stored one after another."""
    for heads in head_runs(call.pattern, call.qkv.query.shape[1], call.qkv.key.shape[1]):
        dilation, stored = heads.dilation, 0
        for run in halo:
            near = overlap(rows, _rows_near(call, run, dilation))
            # Dilation is a dense band over the tokens of each residue.
            for residue in range(min(dilation, len(near))):
                for i in split(near[residue::dilation], ROWS):
                    keys = overlap(reach(call.pattern, i, dilation)[::dilation], run)
                    for j in split(keys, SCORES // ROWS):
                        columns = _shifted(j, stored - run.start)
                        yield Region(heads, _shifted(i, -rows.start), columns, is_band=True)
            stored += len(run)


def _rows_near(call: Call, keys: range, dilation: int) -> range:
    """No row outside these has any of `keys` in its band."""
    pattern = call.pattern
    left, right, block = pattern.left, pattern.right, pattern.block
    return range(keys.start - right * dilation - block + 1, keys.stop + left * dilation + block - 1)


def _shifted(tokens: range, by: int) -> range:
    return range(tokens.start + by, tokens.stop + by, tokens.step)
