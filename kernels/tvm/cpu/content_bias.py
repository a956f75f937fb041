"""`ContentBias`, which adds `by_query[i, c] + by_key[j, c]` to a score, and its gradients.

Each entry is used about once, so nothing is packed: scores gather straight from the caller's rows.
That takes a few cache lines from each of many rows, which no hardware prefetcher follows. So a
tile's columns are worked out first, and their lines are fetched while its QK product runs.
"""

import contextlib
from collections.abc import Iterator

from lfattn.kernels.tvm import ir
from lfattn.kernels.tvm.cpu.arguments import Task
from lfattn.kernels.tvm.cpu.cache_lines import CACHE_LINE, odd_stride, prefetch
from lfattn.kernels.tvm.cpu.interface import GLOBAL, ContentGradients, ContentInputs
from lfattn.kernels.tvm.cpu.packing import Packer
from lfattn.kernels.tvm.cpu.relative_bias import (
    diagonals,
    first_diagonal,
    is_toeplitz,
    offset_column,
)
from lfattn.kernels.tvm.cpu.schedule import TILE_N, KeyTile, Panel, Schedule, Tile
from lfattn.kernels.tvm.ir import Array, Expr, T, i32, i64, let, loop, when


class ContentBias:
    def __init__(self, schedule: Schedule, inputs: ContentInputs) -> None:
        dtype = str(schedule.arguments.variant.content_dtype)
        self.schedule, self.simd, self.inputs = schedule, schedule.packer.simd, inputs
        self.packer = Packer(self.simd, dtype, schedule.packer.scratch)
        self.num_columns = ir.shape(inputs.by_query)[3]
        self._per_line = CACHE_LINE // (4 if dtype == "float32" else 2)
        # The column of key j and row r is `_columns[_first[j] + r]`.
        self._columns = Array.local(TILE_N * self.simd.tile_m, "int32")
        self._first = Array.local(TILE_N, "int32")

    def find_columns(self, panel: Panel, keys: KeyTile, tile: Tile) -> None:
        schedule, tile_m = self.schedule, self.simd.tile_m
        with when(is_toeplitz(panel, keys)):
            with diagonals(schedule, panel, tile) as (diagonal, offset):
                self._columns[diagonal] = self._bucket(offset)
            with loop(tile.start, tile.stop) as j:
                self._first[j] = i32(first_diagonal(schedule, tile, j))
        with when(ir.negate(is_toeplitz(panel, keys))), loop(tile.start, tile.stop) as j:
            self._first[j] = i32(j * tile_m)
            with loop(tile_m) as r:
                offset = i64(schedule.key_position[j] - schedule.row_position[tile.row + r])
                self._columns[j * tile_m + r] = self._bucket(offset)

    def columns(self, j: Expr) -> Array:
        """Those of key `j`, for each row of the tile."""
        return self._columns.at(let(i64(self._first[j])))

    def prefetch(self, task: Task, tile: Tile, j: Expr) -> None:
        """Ask for the cache lines of the register tile at key `j`.

        It finds them all if neighbouring offsets have neighbouring columns, as DeBERTa's do.
        """
        simd, schedule, head = self.simd, self.schedule, (task.batch, task.head)
        for ahead in range(simd.rows):
            key = let(T.min(j + ahead, tile.stop - 1))
            position, columns = let(i64(schedule.key_position[key])), self.columns(key)
            for r in sorted({*range(0, simd.tile_m, self._per_line), simd.tile_m - 1}):
                prefetch(self.inputs.by_key[(*head, position, i64(columns[r]))])
        # A row moves on by one line in `_per_line` keys, so it is enough to take the rows in turn.
        turns = self._per_line // simd.rows
        count, columns = simd.tile_m // turns, self.columns(j)
        first = let(ir.mod(ir.div(j - tile.start, simd.rows), turns) * count)
        for r in range(count):
            position = i64(schedule.row_position[tile.row + first + r])
            prefetch(self.inputs.by_query[(*head, position, i64(columns[first + r]))])

    def add_to(self, scores: Array, task: Task, tile: Tile) -> None:
        simd, schedule, head = self.simd, self.schedule, (task.batch, task.head)

        def gather(tensor: ir.Buffer, tokens: list[Expr], columns: list[Expr]) -> Expr:
            entries = [tensor[(*head, x, c)] for x, c in zip(tokens, columns, strict=True)]
            return self.packer.widen(simd.vector(entries), simd.lanes)

        # With the keys innermost, a vector's rows of `by_query` stay in L1 whatever their stride.
        with loop(simd.vectors) as v:
            start = let(v * simd.lanes)
            row = let(tile.row + start)
            rows = [let(i64(schedule.row_position[row + lane])) for lane in range(simd.lanes)]
            valid = let(simd.load(schedule.row_valid, row)) > simd.splat(i32(0))
            with loop(tile.start, tile.stop) as j:
                run, key = self.columns(j).at(start), let(i64(schedule.key_position[j]))
                columns = [let(i64(run[lane])) for lane in range(simd.lanes)]
                by_query = gather(self.inputs.by_query, rows, columns)
                by_key = gather(self.inputs.by_key, [key] * simd.lanes, columns)
                # A padded row may hold NaN.
                bias = T.Select(valid, by_query + by_key, simd.splat(0.0))
                at = j * simd.tile_m + start
                simd.store(scores, at, simd.load(scores, at) + bias)

    def _bucket(self, offset: Expr) -> Expr:
        """The op refuses a column that is out of range. The clamp is for memory safety."""
        column = self.inputs.buckets[let(offset_column(self.inputs.buckets, offset))]
        return i32(ir.clamp(column, i64(0), self.num_columns - 1))


class ContentGradient:
    """Scatters dS into float32 rows, for a panel's queries and for a section's keys.

    One thread adds in one order, so the sums repeat bit for bit.
    """

    def __init__(self, bias: ContentBias, outputs: ContentGradients, section_length: Expr) -> None:
        self.bias, self.outputs, self.schedule, self.simd = bias, outputs, bias.schedule, bias.simd
        self.stride = odd_stride(bias.num_columns)
        allocate = self.schedule.packer.allocate
        self.query_acc = allocate(self.schedule.panel_rows * self.stride)
        self.key_acc = allocate(section_length * self.stride)

    def clear_keys(self, task: Task) -> None:
        self.simd.fill(self.key_acc, (task.end - task.begin) * self.stride, 0.0)

    def clear_rows(self, row: Expr) -> None:
        self.simd.fill(self.query_acc.at(row * self.stride), self.simd.tile_m * self.stride, 0.0)

    def accumulate(self, task: Task, panel: Panel, keys: KeyTile, tile: Tile, ds: Array) -> None:
        with when(panel.owned), self._entries(tile, ds) as (_, entries):
            for r, column, grad in entries:
                self.query_acc[(tile.row + r) * self.stride + column] += grad
        with when(keys.is_global), self._entries(tile, ds) as (j, entries):
            partial = self.outputs.partial_by_key
            for _, column, grad in entries:
                index = (task.split, task.head, keys.first + j, column)
                ir.store(partial, index, partial[index] + grad)
        with when(ir.all_of(keys.owned, ir.negate(keys.is_global))):
            with self._entries(tile, ds) as (j, entries):
                token = i64(self.schedule.key_position[j]) - task.begin
                acc = self.key_acc.at(let(token * self.stride))
                for _, column, grad in entries:
                    acc[column] += grad

    @contextlib.contextmanager
    def _entries(self, tile: Tile, ds: Array) -> Iterator[tuple[Expr, list[tuple[Expr, ...]]]]:
        """Loop over a key and, for one vector of rows, each one's (row, column, dS).

        These are read before any is scattered, so that no store's address waits for a load.
        """
        simd = self.simd
        with loop(simd.vectors) as v, loop(tile.start, tile.stop) as j:
            rows = [v * simd.lanes + lane for lane in range(simd.lanes)]
            columns = self.bias.columns(j)
            yield j, [(r, let(i64(columns[r])), let(ds[j * simd.tile_m + r])) for r in rows]

    def flush_row(self, task: Task, panel: Panel, r: Expr) -> None:
        acc, write = self.query_acc.at(let(r * self.stride)), self.bias.packer.write
        with when(self.schedule.row_valid[r] == 0):
            self.simd.fill(acc, self.stride, 0.0)
        with when(panel.is_global):
            index = (task.split, task.head, panel.first + r)
            write(self.outputs.partial_by_query, index, acc, add=True)
        with when(ir.negate(panel.is_global)):
            index = (task.batch, task.head, let(i64(self.schedule.row_position[r])))
            write(self.outputs.grad_by_query, index, acc)

    def flush_keys(self, task: Task) -> None:
        # Global rows with projections of their own come in a second launch, which adds.
        second = self.schedule.arguments.inputs.row_kinds == GLOBAL
        for add in (False, True):
            with when(second if add else ir.negate(second)), loop(task.begin, task.end) as token:
                acc = self.key_acc.at(let((token - task.begin) * self.stride))
                index = (task.batch, task.head, token)
                self.bias.packer.write(self.outputs.grad_by_key, index, acc, add)
