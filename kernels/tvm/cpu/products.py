"""The three shapes of product that a tile takes part in.

Operands are packed as float32. With `bfloat16_dot`, each is then rounded into pairs along its
product's depth by `pair_rows` or `pair_columns`, which otherwise do nothing.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

from lfattn.kernels.tvm import ir
from lfattn.kernels.tvm.cpu import bfloat16_pairs
from lfattn.kernels.tvm.cpu.cache_lines import FLOATS_PER_LINE, prefetch
from lfattn.kernels.tvm.cpu.interface import NARROW_ROWS
from lfattn.kernels.tvm.cpu.schedule import Schedule, Tile
from lfattn.kernels.tvm.ir import Array, Expr, T, let, loop, when

UNROLL = 4  # steps of the depth in one turn of the innermost loop


class Products:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.simd = schedule, schedule.packer.simd
        self.paired = schedule.arguments.variant.bfloat16_dot
        self._per_step = 2 if self.paired else 1
        self._multiply_add = bfloat16_pairs.dot if self.paired else self.simd.fma
        # Scaling a query first is cheaper, but the result would not fit a bfloat16.
        scale = schedule.arguments.inputs.scale
        self.query_scale: Expr = None if self.paired else scale
        self.score_scale: Expr = scale if self.paired else None

    def for_pairs(self, array: Array, size: Expr) -> Array:
        """Room for the paired rows of an array whose columns are paired in place."""
        return self.schedule.packer.allocate(size) if self.paired else array

    def pair_rows(
        self, target: Array, source: Array, stride: Expr, stop: Expr, start: Expr = 0
    ) -> None:
        """Row i of `target`, which may be `source`, gets rows 2i and 2i + 1. `start` is even."""
        if not self.paired:
            return
        simd, stop = self.simd, let(ir.i64(stop))
        with when(ir.mod(stop, 2) == 1):
            simd.fill(source.at(stop * stride), stride, 0.0)
        with loop(ir.div(ir.i64(start), 2), ir.ceil_div(stop, 2)) as i:
            with loop(ir.div(ir.i64(stride), simd.lanes)) as v:
                even, odd = (
                    simd.load(source, (2 * i + r) * stride + v * simd.lanes) for r in (0, 1)
                )
                simd.store(target, i * stride + v * simd.lanes, bfloat16_pairs.zipped(even, odd))

    def pair_columns(
        self, array: Array, stride: Expr, stop: Expr, start: Expr = 0, scale: Expr = None
    ) -> None:
        """In place: column i gets columns 2i and 2i + 1."""
        if not self.paired:
            return
        simd = self.simd
        with loop(start, stop) as row, loop(ir.div(ir.i64(stride), 2 * simd.lanes)) as v:
            halves = [simd.load(array, row * stride + (2 * v + x) * simd.lanes) for x in (0, 1)]
            halves = halves if scale is None else [x * simd.splat(scale) for x in halves]
            simd.store(array, row * stride + v * simd.lanes, bfloat16_pairs.joined(*halves))

    def gemm_qk(
        self,
        result: Array,
        tile: Tile,
        keys: Array,
        stride: Expr,
        head_dim: Expr,
        q_t: Array,
        scale: Expr = None,
        before: Callable[[Expr], None] | None = None,
    ) -> None:
        """result (keys, tile_m) = keys (keys, head_dim) @ q_t (head_dim, tile_m). S, and dP.

        `before` is emitted before each register tile, whose arithmetic can hide a prefetch.
        """
        simd, has_steps = self.simd, self.schedule.has_steps
        # Both operands are filled up with zeros, so the loop needs no remainder.
        turns = let(ir.ceil_div(head_dim, self._per_step * UNROLL))

        def emit(start: Expr, stop: Expr, rows: int, vectors: int, lane: Expr = 0) -> None:
            with self._register_tiles(start, stop, rows) as j:
                if before:
                    before(j)
                acc = simd.microkernel(
                    turns * UNROLL,
                    lambda r, k: keys[(j + r) * stride + k],
                    lambda k, v: simd.load(q_t, k * simd.tile_m + lane + v * simd.lanes),
                    lambda r, v: simd.splat(0.0),
                    vectors=vectors,
                    rows=rows,
                    unroll=UNROLL,
                    multiply_add=self._multiply_add,
                )
                if scale is not None:
                    acc = [[x * simd.splat(scale) for x in row] for row in acc]
                idle = [simd.splat(0.0)] * (0 if has_steps else simd.vectors - vectors)
                target = result.at(j * simd.tile_m + lane)
                simd.store_tile(target, simd.tile_m, [x + idle for x in acc])

        if not has_steps:
            self._with_register_tile(tile, functools.partial(emit, tile.start, tile.stop))
            return
        middle, middle_stop = let(tile.starts[simd.vectors - 1]), let(tile.stops[0])
        emit(middle, middle_stop, simd.rows, simd.vectors)
        with loop(2 * tile.vectors) as edge:
            v, is_left = let(ir.div(edge, 2)), ir.mod(edge, 2) == 0
            start = let(T.Select(is_left, tile.starts[v], middle_stop))
            stop = let(T.Select(is_left, middle, tile.stops[v]))
            emit(start, stop, NARROW_ROWS, 1, let(v * simd.lanes))

    def gemm_pv(
        self,
        acc: Array,
        tile: Tile,
        values: Array,
        stride: Expr,
        head_dim: Expr,
        p: Array,
        rescale: Array | None = None,
    ) -> None:
        """acc (head_dim, tile_m) = rescale * acc + values.T @ p (keys, tile_m). O, and dQ."""
        simd, first = self.simd, let(ir.div(tile.start, self._per_step))
        depth = let(ir.ceil_div(tile.stop, self._per_step) - first)
        values, p = values.at(let(first * stride)), p.at(let(first * simd.tile_m))

        def emit(rows: int, vectors: int) -> None:
            parts = self._parts(tile, vectors, first) if self.schedule.has_steps else ()
            with loop(ir.ceil_div(head_dim, rows)) as group:
                column = let(group * rows)
                target = acc.at(column * simd.tile_m)
                new = simd.microkernel(
                    depth,
                    lambda r, k: values[k * stride + column + r],
                    lambda k, v: simd.load(p, k * simd.tile_m + v * simd.lanes),
                    lambda r, v: simd.splat(0.0),
                    vectors=vectors,
                    rows=rows,
                    unroll=UNROLL,
                    multiply_add=self._multiply_add,
                    parts=parts,
                )
                simd.add_tile(target, simd.tile_m, new, rescale)

        self._with_register_tile(tile, emit)

    def gemm_dk(self, acc: Array, tile: Tile, p: Array, rows: Array, stride: Expr) -> None:
        """acc (keys, head_dim) += p (keys, tile_m) @ rows (tile_m, head_dim). dK, and dV."""
        simd = self.simd
        # The last register tile runs over into keys that this tile doesn't see.
        simd.fill(p.at(tile.stop * simd.tile_m), simd.rows * simd.tile_m, 0.0)
        depth = let(tile.vectors * (simd.lanes // self._per_step))
        with self._register_tiles(tile.start, tile.stop, simd.rows) as j:
            with loop(ir.div(stride, 2 * simd.lanes)) as pair:
                column = let(pair * 2 * simd.lanes)
                target = acc.at(let(j * stride + column))
                for r in range(simd.rows, 2 * simd.rows):  # of the next register tile
                    for start in range(0, 2 * simd.lanes, FLOATS_PER_LINE):
                        prefetch(target[r * stride + start])
                new = simd.microkernel(
                    depth,
                    lambda r, k: p[(j + r) * simd.tile_m + k],
                    lambda k, v: simd.load(rows, k * stride + column + v * simd.lanes),
                    lambda r, v: simd.splat(0.0),
                    vectors=2,
                    unroll=UNROLL,
                    multiply_add=self._multiply_add,
                )
                simd.add_tile(target, stride, new)

    def _with_register_tile(self, tile: Tile, emit: Callable[[int, int], None]) -> None:
        """Calls `emit(rows, vectors)` for each shape, under the test of whether it applies."""
        with when(tile.vectors > 1):
            emit(self.simd.rows, self.simd.vectors)
        with when(tile.vectors == 1):
            emit(NARROW_ROWS, 1)

    @contextlib.contextmanager
    def _register_tiles(self, start: Expr, stop: Expr, rows: int) -> Iterator[Expr]:
        """Loop over the first key of each register tile."""
        with loop(ir.ceil_div(stop - start, rows)) as group:
            yield let(start + group * rows)

    def _parts(self, tile: Tile, vectors: int, first: Expr) -> list[tuple[Expr, Expr, range]]:
        """Along the keys, the vectors join one by one, and then leave one by one."""
        each = range(vectors)
        ends = [*(tile.starts[v] for v in each), *(tile.stops[v] for v in each)]
        steps = [let(ir.ceil_div(x, self._per_step) - first) for x in ends]
        live = [*(each[: v + 1] for v in each), *(each[v:] for v in each[1:])]
        return list(zip(steps[:-1], steps[1:], live, strict=True))
