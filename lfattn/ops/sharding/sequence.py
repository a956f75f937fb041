"""One rank's part of a call whose sequence is sharded, on plain tensors.

Each allowed score is computed once. If its query and key lie in one slice, the op computes it
there. Otherwise the key travels to the query, except that a global query travels to the keys.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from lfattn.backends.common.partition import split
from lfattn.core.call import Result, Upstream
from lfattn.core.checks import check_buckets
from lfattn.core.nested import each, tensors_in
from lfattn.core.schema import Arguments
from lfattn.ops.sharding import within
from lfattn.ops.sharding.agreement import agreement_among
from lfattn.ops.sharding.bundles import (
    Bundle,
    Keys,
    Queries,
    TaggedKeys,
    TaggedQueries,
    Tags,
    part_of,
)
from lfattn.ops.sharding.collectives import Group
from lfattn.ops.sharding.crossing import Crossing, band_regions, full_regions
from lfattn.ops.sharding.routes import Route, global_route, halo_route, overlap, reach, slices

# A slice meets other ranks' tokens a chunk at a time, so that scratch is a small part of its size.
CHUNKS, SHORTEST_CHUNK = 32, 256


class Ranks(NamedTuple):
    groups: list[str]  # this rank's group along each dimension of the mesh
    dim: int  # the one that shards the sequence
    length: int  # of the whole sequence


class _Visitors(NamedTuple):
    """The other ranks' tokens. Each is empty if no rank has such tokens."""

    halo: TaggedKeys
    global_columns: TaggedKeys
    global_rows: TaggedQueries
    upstream: Upstream | None  # of the global rows


class _Sides(NamedTuple):
    """A slice's inputs, or their gradients. The global ones are the same without `global_qkv`."""

    queries: Queries
    keys: Keys
    global_queries: Queries
    keys_for_global_rows: Keys

    @staticmethod
    def of(x: dict[str, Tensor]) -> "_Sides":
        prefix = "global_" if x.get("global_query") is not None else ""
        by_query, by_key = x.get("bias_by_query"), x.get("bias_by_key")
        return _Sides(
            Queries(x["query"], by_query),
            Keys(x["key"], x["value"], by_key),
            Queries(x[f"{prefix}query"], by_query),
            Keys(x[f"{prefix}key"], x[f"{prefix}value"], by_key),
        )


class Slice:
    def __init__(self, ranks: Ranks, arguments: Arguments) -> None:
        self.ranks, self.arguments, self.group = ranks, arguments, Group(ranks.groups[ranks.dim])
        self.positions = slices(ranks.length, self.group.size)[self.group.rank]
        self.inputs, self.device = _Sides.of(arguments._asdict()), arguments.query.device
        call = arguments.call()
        self.call = call._replace(pattern=call.pattern.clamped(ranks.length))

        shape = (len(arguments.query), len(self.positions))
        real, is_global, segment_ids, _ = call.masks
        everyone = torch.ones(shape, dtype=torch.bool, device=self.device)
        real, keys = (everyone if x is None else x != 0 for x in (real, call.masks.real_keys))
        if call.global_qkv is None and self.call.pattern.covers(ranks.length):
            is_global = None  # the band holds all that they would add
        self.halo = self.globals = None
        if len(arguments.query) and ranks.length:
            self.halo = halo_route(self.group, self.call.pattern, ranks.length, self.device)
            if is_global is not None:
                self.globals = global_route(self.group, (is_global != 0) & keys)
        is_global = torch.zeros_like(real) if is_global is None else (is_global != 0) & keys

        position = torch.arange(len(self.positions), device=self.device) + self.positions.start
        document = position * 0 if segment_ids is None else self._documents(segment_ids.long())
        self.keys, self.ordinary_keys, self.ordinary_rows, self.special = (
            Tags(*(x.expand(shape)[:, None] for x in (position, document, live)))
            for live in (keys, keys & ~is_global, real & ~is_global, is_global)
        )

    def forward(self) -> Result:
        visitors = self._receive(None)
        with self._together():
            check_buckets(self.call.content)
            result = within.forward(self.arguments, self.positions.start)
            query = visitors.global_rows.queries.query
            theirs = Result(
                result.lse.new_zeros(*query.shape[:3], result.out.shape[3]),
                result.lse.new_full(query.shape[:3], -math.inf),
            )
            for chunk in self._chunks():
                of_band, of_global_keys, of_global_rows = self._crossings(chunk, visitors)
                of_global_rows.add_to_result(theirs)
                if of_band.regions or of_global_keys.regions:
                    out, lse = part_of(result, chunk)
                    mine = Result(out.to(lse.dtype), lse)
                    of_band.add_to_result(mine)
                    of_global_keys.add_to_result(mine)
                    out.copy_(mine.out)
        if self.globals is not None:
            _merge_global_rows(self.globals, theirs, result)
        return result

    def backward(self, upstream: Upstream) -> dict[str, Tensor]:
        """The gradients by name. The bias's is this rank's term of a sum."""
        visitors = self._receive(upstream)
        halo, global_keys, global_queries = self._zeros(
            (visitors.halo.keys, visitors.global_columns.keys, visitors.global_rows.queries)
        )
        with self._together():
            found = within.backward(self.arguments, self.positions.start, upstream)
            grads, bias = _Sides.of(found), self._zeros(found.get("bias"))
            for chunk in self._chunks():
                of_band, of_global_keys, of_global_rows = self._crossings(chunk, visitors)
                if of_global_rows.regions and visitors.upstream is not None:
                    keys = self._zeros(of_global_rows.columns.keys)
                    of_global_rows.add_to_gradients(visitors.upstream, global_queries, keys, bias)
                    _add(part_of(grads.keys_for_global_rows, chunk), keys)
                if of_band.regions or of_global_keys.regions:
                    queries, mine = self._zeros(of_band.rows.queries), part_of(upstream, chunk)
                    of_band.add_to_gradients(mine, queries, halo, bias)
                    of_global_keys.add_to_gradients(mine, queries, global_keys, bias)
                    _add(part_of(grads.queries, chunk), queries)
            _add(found.get("bias"), bias)
        if self.halo is not None:
            self.halo.add_back(halo, grads.keys)
        if self.globals is not None:
            self.globals.add_back((global_keys, global_queries), (grads.keys, grads.global_queries))
        return found

    def _together(self) -> AbstractContextManager[object]:
        """A backend may refuse on one rank alone, and the others would wait for its answers."""
        return agreement_among(self.ranks.groups, self.device)

    def _receive(self, upstream: Upstream | None) -> _Visitors:
        def send(route: Route | None, mine: Bundle) -> Bundle:
            return part_of(mine, range(0)) if route is None else route.send(mine)

        if upstream is not None and upstream.grad_lse is None and self.globals is not None:
            # Another rank may have one, and all must send the same fields.
            upstream = upstream._replace(grad_lse=torch.zeros_like(upstream.result.lse))
        halo = send(self.halo, TaggedKeys(self.ordinary_keys, self.inputs.keys))
        columns = TaggedKeys(self.special, self.inputs.keys)
        rows = TaggedQueries(self.special, self.inputs.global_queries)
        return _Visitors(halo, *send(self.globals, (columns, rows, upstream)))

    def _chunks(self) -> Iterator[range]:
        count = len(self.positions) if self.halo or self.globals else 0
        return split(range(count), max(-(-count // CHUNKS), SHORTEST_CHUNK))

    def _crossings(self, chunk: range, visitors: _Visitors) -> tuple[Crossing, Crossing, Crossing]:
        """The chunk's rows with the halo and with global keys, and its keys with global rows."""
        call, mine, count = self.call, self.positions, visitors.global_rows.tags.live.shape[2]
        reached = reach(call.pattern, mine, max(call.pattern.dilation))
        halo = [
            overlap(x, reached) for x in (range(mine.start), range(mine.stop, self.ranks.length))
        ]
        band = list(band_regions(call, mine[chunk.start : chunk.stop], halo))
        rows = part_of(TaggedQueries(self.ordinary_rows, self.inputs.queries), chunk)
        columns = part_of(TaggedKeys(self.keys, self.inputs.keys_for_global_rows), chunk)
        return (
            Crossing(call, rows, visitors.halo, band),
            Crossing(call, rows, visitors.global_columns, full_regions(call, len(chunk), count)),
            Crossing(call, visitors.global_rows, columns, full_regions(call, count, len(chunk))),
        )

    def _documents(self, ids: Tensor) -> Tensor:
        """Each token's document, counted through the whole sequence."""
        begins = ids != torch.cat([ids[:, :1], ids[:, :-1]], 1)
        summary = ids.new_zeros(3, len(ids))
        if self.positions:
            summary = torch.stack([ids[:, 0], ids[:, -1], begins.sum(1)])
        first, last, inside = self.group.gather(summary)[: self.group.rank + 1].unbind(1)
        before = (inside[:-1] + (last[:-1] != first[1:])).sum(0)
        return before[:, None] + begins.cumsum(1)

    def _zeros(self, like: Bundle) -> Bundle:
        return each(lambda x: x.new_zeros(x.shape, dtype=self.call.accumulate_dtype), like)


def _add(total: Bundle, addend: Bundle) -> None:
    for x, y in zip(tensors_in(total), tensors_in(addend), strict=True):
        x.add_(y)


def _merge_global_rows(route: Route, theirs: Result, result: Result) -> None:
    """Each rank has attended to its own keys. Weigh their results by `lse`."""
    shape = (route.group.size, route.tokens.shape[1])
    out, lse = (
        torch.cat([route.take(own), returned], 2).unflatten(2, shape)
        for own, returned in zip(result, route.send_back(theirs), strict=True)
    )
    merged = lse.logsumexp(2, keepdim=True)
    weights = (lse - merged.where(merged != -math.inf, 0)).exp_()
    route.put(result.out, (out * weights[..., None]).sum(2))
    route.put(result.lse, merged[:, :, 0])
