"""One tile of scores: its two products, and S = mask(softcap(QK) + bias).

A tile is stored as (keys, tile_m). With queries in the lanes, softmax needs no horizontal sum.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

from lfattn.kernels.tvm import ir
from lfattn.kernels.tvm.cpu.arguments import Task
from lfattn.kernels.tvm.cpu.content_bias import ContentBias
from lfattn.kernels.tvm.cpu.dropout import Dropout
from lfattn.kernels.tvm.cpu.interface import ContentInputs
from lfattn.kernels.tvm.cpu.relative_bias import RelativeBias
from lfattn.kernels.tvm.cpu.schedule import KeyTile, Panel, Schedule, Tile
from lfattn.kernels.tvm.ir import Array, Expr, T, let, loop, when


class Scorer:
    def __init__(self, schedule: Schedule, content: ContentInputs | None) -> None:
        self.schedule, self.simd = schedule, schedule.packer.simd
        self.softcap = schedule.arguments.inputs.softcap
        self.has_softcap = self.softcap > 0
        self.scores = self.new_tile()
        self.bias, self.dropout = RelativeBias(schedule), Dropout(schedule)
        self.content = content and ContentBias(schedule, content)

    def new_tile(self) -> Array:
        return self.schedule.packer.allocate(self.schedule.padded_tile_n * self.simd.tile_m)

    @contextlib.contextmanager
    def register_tiles(self, tile: Tile) -> Iterator[Expr]:
        """Loop over the first key of each register tile."""
        with loop(ir.ceil_div(tile.stop - tile.start, self.simd.rows)) as group:
            yield let(tile.start + group * self.simd.rows)

    def gemm_qk(
        self,
        result: Array,
        tile: Tile,
        keys: Array,
        stride: Expr,
        head_dim: Expr,
        q_t: Array,
        prefetch: Callable[[Expr], None] | None = None,
    ) -> None:
        """result (keys, tile_m) = keys (keys, head_dim) @ q_t (head_dim, tile_m). S, and dP.

        `prefetch` is emitted before each register tile, whose arithmetic hides the wait.
        """
        simd = self.simd
        with self.register_tiles(tile) as j:
            if prefetch:
                prefetch(j)
            acc = simd.microkernel(
                head_dim,
                lambda r, k: keys[(j + r) * stride + k],
                lambda k, v: simd.load(q_t, k * simd.tile_m + v * simd.lanes),
                lambda r, v: simd.splat(0.0),
            )
            simd.store_tile(result.at(j * simd.tile_m), simd.tile_m, acc)

    def gemm_pv(
        self,
        acc: Array,
        tile: Tile,
        values: Array,
        stride: Expr,
        head_dim: Expr,
        p: Array,
        rescale: list[Expr] | None = None,
    ) -> None:
        """acc (head_dim, tile_m) = rescale * acc + values.T @ p (keys, tile_m). O, and dQ."""
        simd = self.simd
        values, p = values.at(let(tile.start * stride)), p.at(let(tile.start * simd.tile_m))
        with loop(ir.ceil_div(head_dim, simd.rows)) as group:
            column = let(group * simd.rows)
            target = acc.at(column * simd.tile_m)

            def old(r: int, v: int) -> Expr:
                value = simd.load(target, r * simd.tile_m + v * simd.lanes)
                return value if rescale is None else value * rescale[v]

            new = simd.microkernel(
                tile.stop - tile.start,
                lambda r, k: values[k * stride + column + r],
                lambda k, v: simd.load(p, k * simd.tile_m + v * simd.lanes),
                old,
            )
            simd.store_tile(target, simd.tile_m, new)

    def score(
        self,
        task: Task,
        panel: Panel,
        keys: KeyTile,
        tile: Tile,
        q_t: Array,
        softcap_slope: Array | None = None,
    ) -> None:
        """Fill `scores`, and under a softcap `softcap_slope` with its derivative."""
        schedule, head_dim = self.schedule, self.schedule.arguments.head_dim
        prefetch = None
        if self.content:
            self.content.find_columns(panel, keys, tile)
            prefetch = functools.partial(self.content.prefetch, task, tile)
        dim = schedule.padded_head_dim
        self.gemm_qk(self.scores, tile, schedule.k, dim, head_dim, q_t, prefetch)
        with when(self.has_softcap):
            self._apply_softcap(tile, softcap_slope)
        with when(schedule.arguments.has_bias):
            self.bias.add_to(self.scores, task, panel, keys, tile)
        if self.content:
            self.content.add_to(self.scores, task, tile)
        self._apply_mask(tile)

    def _apply_softcap(self, tile: Tile, slope: Array | None) -> None:
        simd = self.simd
        inverse = let(simd.splat(1 / self.softcap))
        with loop(tile.start * simd.vectors, tile.stop * simd.vectors) as v:
            at = v * simd.lanes
            tanh = let(simd.tanh(simd.load(self.scores, at) * inverse))
            simd.store(self.scores, at, tanh * simd.splat(self.softcap))
            if slope is not None:
                simd.store(slope, at, simd.splat(1.0) - tanh * tanh)

    def _apply_mask(self, tile: Tile) -> None:
        simd, schedule, position = self.simd, self.schedule, self.schedule.key_position

        def needs_mask(first: Expr, last: Expr) -> Expr:
            return ir.any_of(
                position[first] < tile.unmasked_low, position[last] > tile.unmasked_high
            )

        with when(needs_mask(tile.start, tile.stop - 1)), loop(tile.start, tile.stop) as j:
            with when(needs_mask(j, j)):
                key = let(simd.splat(position[j]))
                for start in simd.vector_starts():
                    at, row = j * simd.tile_m + start, tile.row + start
                    low, high = simd.load(schedule.row_low, row), simd.load(schedule.row_high, row)
                    score = let(simd.load(self.scores, at))
                    masked = T.Select(T.And(low <= key, key <= high), score, simd.splat(-math.inf))
                    simd.store(self.scores, at, masked)
