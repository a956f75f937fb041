"""Moves rows between the caller's tensors and float32 scratch.

Packing makes the inner loops blind to dtype and strides, and keeps a model's wide rows from
fighting over a few cache sets.
"""

import math
from collections.abc import Callable, Sequence

from lfattn.kernels.tvm import ir
from lfattn.kernels.tvm.cpu.interface import NARROW_ROWS
from lfattn.kernels.tvm.cpu.simd import Simd
from lfattn.kernels.tvm.ir import Array, Buffer, Expr, T, let, loop


def storage_type(dtype: str) -> str:
    return "float32" if dtype == "float32" else "int16"


class Packer:
    def __init__(self, simd: Simd, dtype: str, scratch: Buffer) -> None:
        self.simd, self.dtype, self.scratch = simd, dtype, scratch
        self.used: Expr = T.int64(0)

    def allocate(self, size: Expr) -> Array:
        array = Array(self.scratch, self.used)
        self.used = let(self.used + size)
        return array

    def padded(self, head_dim: Expr) -> Expr:
        """The length of a packed row: whole register tiles, whichever way it is read."""
        unit = math.lcm(2 * self.simd.lanes, NARROW_ROWS)
        return let(ir.ceil_div(head_dim, unit) * unit)

    def read(
        self, row: Array, stride: Expr, tensor: Buffer, index: Sequence[Expr], scale: Expr = None
    ) -> None:
        """row = scale * tensor[index], filled up with zeros."""
        columns = ir.shape(tensor)[-1]
        with ir.when(columns != stride):
            self.simd.fill(row, stride, 0.0)
        self.read_columns(row, tensor, index, 0, columns, scale)

    def read_columns(
        self,
        row: Array,
        tensor: Buffer,
        index: Sequence[Expr],
        first: Expr,
        count: Expr,
        scale: Expr = None,
    ) -> None:
        def copy(start: Expr, lanes: int) -> None:
            value = self.widen(tensor[(*index, self._columns(first + start, lanes))], lanes)
            value = value if scale is None else value * scale
            ir.store(row.buffer, [self._columns(row.offset + start, lanes)], value)

        self._over(count, copy)

    def write(self, tensor: Buffer, index: Sequence[Expr], row: Array, add: bool = False) -> None:
        """tensor[index] = row, or += row."""
        self.write_columns(tensor, index, 0, ir.shape(tensor)[-1], row, add)

    def write_columns(
        self,
        tensor: Buffer,
        index: Sequence[Expr],
        first: Expr,
        count: Expr,
        row: Array,
        add: bool = False,
    ) -> None:
        exact = str(tensor.ty.dtype) == "float32"

        def copy(start: Expr, lanes: int) -> None:
            where = (*index, self._columns(first + start, lanes))
            value = row.buffer[self._columns(row.offset + start, lanes)]
            if add:
                value = value + (tensor[where] if exact else self.widen(tensor[where], lanes))
            ir.store(tensor, where, value if exact else self._narrow(value, lanes))

        self._over(count, copy)

    def to_lanes(self, target: Array, rows: Array, stride: Expr) -> None:
        """(tile_m, stride) -> (stride, tile_m), which puts each query in a lane."""
        simd = self.simd
        with loop(simd.vectors) as v, loop(ir.div(stride, simd.lanes)) as c:
            row, column = v * simd.lanes, c * simd.lanes
            source = rows.at(row * stride + column)
            simd.transpose(target.at(column * simd.tile_m + row), simd.tile_m, source, stride)

    def to_rows(self, rows: Array, stride: Expr, source: Array, row_scale: Array) -> None:
        """The inverse of `to_lanes`, with each query's row scaled. Spoils `source`."""
        simd = self.simd
        with loop(stride) as column:
            for start in simd.vector_starts():
                at = column * simd.tile_m + start
                simd.store(source, at, simd.load(source, at) * simd.load(row_scale, start))
        with loop(simd.vectors) as v, loop(ir.div(stride, simd.lanes)) as c:
            row, column = v * simd.lanes, c * simd.lanes
            square = source.at(column * simd.tile_m + row)
            simd.transpose(rows.at(row * stride + column), stride, square, simd.tile_m)

    def _columns(self, start: Expr, lanes: int) -> Expr:
        return start if lanes == 1 else self.simd.ramp(start)

    def _over(self, columns: Expr, copy: Callable[[Expr, int], None]) -> None:
        lanes = self.simd.lanes
        # With one vector in a turn, LLVM would call memcpy, which is slow for so few bytes.
        whole = let(ir.div(columns, 2 * lanes))
        with loop(whole) as pair:
            for v in (0, 1):
                copy((2 * pair + v) * lanes, lanes)
        with ir.when(columns >= (2 * whole + 1) * lanes):
            copy(2 * whole * lanes, lanes)
        with loop(ir.div(columns, lanes) * lanes, columns) as column:
            copy(column, 1)

    def widen(self, x: Expr, lanes: int) -> Expr:
        if self.dtype == "float32":
            return x
        if self.dtype == "float16":
            return T.Cast(_type("float32", lanes), T.reinterpret(_type("float16", lanes), x))
        return T.reinterpret(_type("float32", lanes), T.Cast(_type("int32", lanes), x) << 16)

    def _narrow(self, x: Expr, lanes: int) -> Expr:
        if self.dtype == "float16":
            return T.reinterpret(_type("int16", lanes), T.Cast(_type("float16", lanes), x))
        # Round to nearest even. The carry would turn some NaNs into zeros, so they go apart.
        x = let(x)
        bits = let(T.reinterpret(_type("uint32", lanes), x))
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        is_nan = (bits & 0x7FFFFFFF) > 0x7F800000
        return T.Cast(_type("int16", lanes), T.Select(is_nan, (bits >> 16) | 0x40, rounded))


def _type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"
