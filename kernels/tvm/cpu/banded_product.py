"""The banded product on the CPU. A task computes `BAND_TILE` rows of one residue.

Dilation is a dense band over each residue, counted in slots: token = residue + slot * dilation.
In a tile of the `band`, rows are the band's rows and columns are keys, so each row is contiguous.
"""

import contextlib
from collections.abc import Iterator

from lfattn.kernels.tvm import ir
from lfattn.kernels.tvm.cpu.interface import BAND_TILE, Variant
from lfattn.kernels.tvm.cpu.packing import Packer, storage_type
from lfattn.kernels.tvm.cpu.simd import Simd
from lfattn.kernels.tvm.ir import Array, Expr, T, let, loop, when


class BandedProduct:
    def __init__(self, variant: Variant) -> None:
        self.mode, self.simd = variant.name, Simd(variant.register_tile)
        lead = [ir.symbol(name) for name in ("batch", "heads", "length")]
        self.heads, self.length, head_dim = lead[1], lead[2], ir.symbol("head_dim")
        last_sizes = (
            (head_dim, head_dim, None) if self.mode == "scores" else (None, head_dim, head_dim)
        )
        self.a, self.b, self.out = (
            ir.tensor_argument(name, storage_type(variant.dtype), (*lead, last))
            for name, last in zip(("a", "b", "out"), last_sizes, strict=True)
        )
        self.first, self.columns = ir.scalar_argument("first"), ir.scalar_argument("columns")
        self.dilation = ir.scalar_argument("dilation")
        self.scale = ir.scalar_argument("scale", "float32")
        self.num_tiles = ir.scalar_argument("num_tiles")
        scratch = ir.tensor_argument("scratch", "float32", (None,))
        self.packer = packer = Packer(self.simd, variant.dtype, scratch)
        self.tasks = ir.scalar_argument("first_task"), ir.scalar_argument("last_task")

        self.head_dim, self.padded_head_dim = head_dim, packer.padded(head_dim)
        # (BAND_TILE, D) each: the task's rows, of `a` or of the result, and one tile of `b`.
        self.rows, self.b_tile = (
            packer.allocate(BAND_TILE * self.padded_head_dim) for _ in range(2)
        )
        self.b_t = packer.allocate(self.simd.tile_m * self.padded_head_dim)
        self.band = packer.allocate(BAND_TILE * BAND_TILE)

    def emit(self) -> None:
        with when(ir.shape(self.packer.scratch)[0] >= self.packer.used), loop(*self.tasks) as task:
            batch_head, tile = let(ir.div(task, self.num_tiles)), let(ir.mod(task, self.num_tiles))
            self.head = let(ir.div(batch_head, self.heads)), let(ir.mod(batch_head, self.heads))
            self.residue = let(ir.mod(tile, self.dilation))
            self.num_slots = let(ir.ceil_div(self.length - self.residue, self.dilation))
            start = let(ir.div(tile, self.dilation) * BAND_TILE)
            with when(start < self.num_slots):
                (self._scores if self.mode == "scores" else self._apply)(start)
        T.Return(self.packer.used)

    def _token(self, slot: Expr) -> tuple[Expr, ...]:
        return (*self.head, let(self.residue + slot * self.dilation))

    def _pack(self, rows: Array, tensor: ir.Buffer, start: Expr, scale: Expr = None) -> None:
        stride = self.padded_head_dim
        with loop(BAND_TILE) as r:
            inside = let(ir.all_of(start + r >= 0, start + r < self.num_slots))
            with when(inside):
                self.packer.read(rows.at(r * stride), stride, tensor, self._token(start + r), scale)
            with when(ir.negate(inside)):
                self.simd.fill(rows.at(r * stride), stride, 0.0)

    @contextlib.contextmanager
    def _runs(self, row: Expr, key: Expr, low: Expr, high: Expr) -> Iterator[tuple[Expr, ...]]:
        """For the tile at (row, key): each row's (token, column, count, place in the tile).

        Only keys from `low` up to `high` count.
        """
        with loop(T.max(-row, 0), T.min(self.num_slots - row, BAND_TILE)) as r:
            zero = let(row + r + self.first)  # the key of the row's column 0
            begin = let(T.max(T.max(zero, key), low))
            count = let(T.min(T.min(zero + self.columns, key + BAND_TILE), high) - begin)
            with when(count > 0):
                yield (
                    self._token(row + r),
                    begin - zero,
                    count,
                    self.band.at(let(r * BAND_TILE + begin - key)),
                )

    def _scores(self, start: Expr) -> None:
        simd, stride = self.simd, self.padded_head_dim
        self._pack(self.rows, self.a, start, self.scale)
        with loop(ir.ceil_div(self.columns + BAND_TILE - 1, BAND_TILE)) as index:
            key = let(start + self.first + index * BAND_TILE)
            self._pack(self.b_tile, self.b, key)
            with loop(BAND_TILE // simd.tile_m) as n:
                self.packer.to_lanes(self.b_t, self.b_tile.at(n * simd.tile_m * stride), stride)
                ahead = let(index * BAND_TILE + n * simd.tile_m)
                low = ir.div(T.max(ahead - self.columns + 1, 0), simd.rows)
                high = ir.ceil_div(T.min(ahead + simd.tile_m, BAND_TILE), simd.rows)
                with loop(low, high) as group:
                    row = let(group * simd.rows)
                    acc = simd.microkernel(
                        self.head_dim,
                        lambda r, k: self.rows[(row + r) * stride + k],
                        lambda k, v: simd.load(self.b_t, k * simd.tile_m + v * simd.lanes),
                        lambda r, v: simd.splat(0.0),
                    )
                    simd.store_tile(self.band.at(row * BAND_TILE + n * simd.tile_m), BAND_TILE, acc)
            # Keys outside the sequence score exactly zero, even against a NaN.
            with when(ir.any_of(key < 0, key + BAND_TILE > self.num_slots)), loop(BAND_TILE) as c:
                with when(ir.any_of(key + c < 0, key + c >= self.num_slots)), loop(BAND_TILE) as r:
                    self.band[r * BAND_TILE + c] = T.float32(0)
            with self._runs(start, key, key, key + BAND_TILE) as (token, column, count, run):
                self.packer.write_columns(self.out, token, column, count, run)

    def _apply(self, start: Expr) -> None:
        simd, stride, transposed = self.simd, self.padded_head_dim, self.mode == "transposed"
        nearest = let(-(self.first + self.columns - 1) if transposed else self.first)
        low = let(T.max(start + nearest, 0))
        high = let(T.min(start + nearest + self.columns + BAND_TILE - 1, self.num_slots))
        simd.fill(self.rows, BAND_TILE * stride, 0.0)
        with loop(ir.ceil_div(high - low, BAND_TILE)) as index:
            other = let(low + index * BAND_TILE)
            self._pack(self.b_tile, self.b, other, self.scale)
            simd.fill(self.band, BAND_TILE * BAND_TILE, 0.0)
            corner = (other, start) if transposed else (start, other)
            with self._runs(*corner, 0, self.num_slots) as (token, column, count, run):
                self.packer.read_columns(run, self.a, token, column, count)
            with (
                loop(BAND_TILE // simd.rows) as group,
                loop(ir.div(stride, 2 * simd.lanes)) as pair,
            ):
                row, column = let(group * simd.rows), let(pair * 2 * simd.lanes)
                skip = let(T.max(start + row + nearest - other, 0))
                stop = T.min(
                    start + row + nearest - other + self.columns + simd.rows - 1, BAND_TILE
                )
                strides = (1, BAND_TILE) if transposed else (BAND_TILE, 1)
                target = self.rows.at(let(row * stride + column))
                acc = simd.microkernel(
                    stop - skip,
                    lambda r, k: self.band[(row + r) * strides[0] + (skip + k) * strides[1]],
                    lambda k, v: simd.load(
                        self.b_tile, (skip + k) * stride + column + v * simd.lanes
                    ),
                    lambda r, v: simd.load(target, r * stride + v * simd.lanes),
                    vectors=2,
                )
                simd.store_tile(target, stride, acc)
        with loop(T.min(self.num_slots - start, BAND_TILE)) as r:
            self.packer.write(self.out, self._token(start + r), self.rows.at(r * stride))
