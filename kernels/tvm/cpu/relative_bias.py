"""The (H, 2R + 1) bias, which depends on j - i alone, and its gradient.

In the band, rows and keys are evenly spaced, so a tile of it is a Toeplitz matrix: one value for
each diagonal, of which each key takes a contiguous run.
"""

import contextlib
import functools
import operator
from collections.abc import Iterator

from lfattn.kernels.tvm import ir
from lfattn.kernels.tvm.cpu.arguments import Task
from lfattn.kernels.tvm.cpu.schedule import TILE_N, KeyTile, Panel, Schedule, Tile
from lfattn.kernels.tvm.ir import Array, Expr, T, i64, let, loop, when


def is_toeplitz(panel: Panel, keys: KeyTile) -> Expr:
    return ir.negate(ir.any_of(keys.is_global, panel.is_global))


def first_diagonal(schedule: Schedule, tile: Tile, j: Expr) -> Expr:
    """That of key `j` and the tile's first row. Each further row is on the next."""
    return let(i64(schedule.key_slot[tile.stop - 1] - schedule.key_slot[j]))


@contextlib.contextmanager
def diagonals(schedule: Schedule, panel: Panel, tile: Tile) -> Iterator[tuple[Expr, Expr]]:
    """Loop over a Toeplitz tile's diagonals, each with its j - i."""
    farthest = let(i64(schedule.key_position[tile.stop - 1] - schedule.row_position[tile.row]))
    with loop(first_diagonal(schedule, tile, tile.start) + schedule.tile_m) as diagonal:
        yield diagonal, farthest - diagonal * panel.dilation


def offset_column(table: ir.Buffer, offset: Expr) -> Expr:
    """Where j - i lies in a table whose last size is 2R + 1."""
    reach = ir.div(ir.shape(table)[-1], 2)
    return ir.clamp(offset, -reach, reach) + reach


class RelativeBias:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.simd = schedule, schedule.packer.simd
        self.table = schedule.arguments.inputs.bias
        self._by_diagonal = Array.local(TILE_N + self.simd.tile_m)

    def add_to(self, scores: Array, task: Task, panel: Panel, keys: KeyTile, tile: Tile) -> None:
        simd, schedule = self.simd, self.schedule

        def bias(offset: Expr) -> Expr:
            return self.table[task.head, let(offset_column(self.table, offset))]

        with when(is_toeplitz(panel, keys)):
            with diagonals(schedule, panel, tile) as (diagonal, offset):
                self._by_diagonal[diagonal] = bias(offset)
            with loop(tile.start, tile.stop) as j:
                run = self._by_diagonal.at(first_diagonal(schedule, tile, j))
                for start in simd.vector_starts():
                    at = j * simd.tile_m + start
                    simd.store(scores, at, simd.load(scores, at) + simd.load(run, start))
        with when(ir.negate(is_toeplitz(panel, keys))), loop(tile.start, tile.stop) as j:
            offset, uniform = self._shared_offset(panel, tile, j)
            with when(uniform):
                value = let(simd.splat(bias(offset)))
                for start in simd.vector_starts():
                    at = j * simd.tile_m + start
                    simd.store(scores, at, simd.load(scores, at) + value)
            with when(ir.negate(uniform)), self._entries(panel, tile, j) as (at, offset):
                scores[at] += bias(offset)

    def accumulate_gradient(
        self, task: Task, panel: Panel, keys: KeyTile, tile: Tile, ds: Array, partial: ir.Buffer
    ) -> None:
        simd, schedule, acc = self.simd, self.schedule, self._by_diagonal

        def add(offset: Expr, grad: Expr) -> None:
            index = (task.split, task.head, let(offset_column(self.table, offset)))
            ir.store(partial, index, partial[index] + grad)

        with when(is_toeplitz(panel, keys)):
            simd.fill(acc, TILE_N + simd.tile_m, 0.0)
            # Stepping by a vector keeps each load clear of the store before it, which would stall.
            with loop(T.min(simd.lanes + 1, tile.stop - tile.start)) as phase:
                first = let(tile.start + phase)
                with loop(ir.ceil_div(tile.stop - first, simd.lanes + 1)) as turn:
                    j = let(first + turn * (simd.lanes + 1))
                    at = first_diagonal(schedule, tile, j)
                    for start in simd.vector_starts():
                        grad = simd.load(ds, j * simd.tile_m + start)
                        simd.store(acc, at + start, simd.load(acc, at + start) + grad)
            with diagonals(schedule, panel, tile) as (diagonal, offset):
                add(offset, acc[diagonal])
        with when(ir.negate(is_toeplitz(panel, keys))), loop(tile.start, tile.stop) as j:
            offset, uniform = self._shared_offset(panel, tile, j)
            with when(uniform):
                vectors = (simd.load(ds, j * simd.tile_m + start) for start in simd.vector_starts())
                add(offset, simd.sum(functools.reduce(operator.add, vectors)))
            with when(ir.negate(uniform)), self._entries(panel, tile, j) as (at, offset):
                add(offset, ds[at])

    def _shared_offset(self, panel: Panel, tile: Tile, j: Expr) -> tuple[Expr, Expr]:
        """An offset of key `j`, and whether all rows take the same bias, as far ones do."""
        schedule, last = self.schedule, T.min(panel.count, tile.row + self.simd.tile_m) - 1
        near, far = (
            let(i64(schedule.key_position[j] - schedule.row_position[r])) for r in (tile.row, last)
        )
        return near, let(offset_column(self.table, near) == offset_column(self.table, far))

    @contextlib.contextmanager
    def _entries(self, panel: Panel, tile: Tile, j: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loop over key `j`'s scores: each one's place in the tile, and its j - i."""
        schedule, rows = self.schedule, let(T.min(panel.count - tile.row, self.simd.tile_m))
        with loop(rows) as r:
            offset = i64(schedule.key_position[j] - schedule.row_position[tile.row + r])
            yield j * self.simd.tile_m + r, offset
