"""Vector arithmetic: the GEMM microkernel, exp, tanh and transposition."""

import math
from collections.abc import Callable, Sequence

from lfattn.kernels.tvm.cpu.interface import RegisterTile
from lfattn.kernels.tvm.ir import Array, Expr, T, Variable, i64, let, loop, unrolled

Grid = Callable[[Expr, Expr], Expr]
# Fitted to 2**x from -0.5 to 0.5 for the least relative error, which is 9.2e-8.
_EXP2 = (1.0, 0.693147004, 0.240222424, 0.0555073358, 0.00967151299, 0.00132647273)


class Simd:
    def __init__(self, register_tile: RegisterTile) -> None:
        self.lanes, self.vectors, self.rows = register_tile
        self.tile_m = register_tile.tile_m

    def typed(self, dtype: str) -> str:
        return f"{dtype}x{self.lanes}"

    def splat(self, x: Expr) -> Expr:
        return T.broadcast(T.float32(x) if isinstance(x, float) else x, self.lanes)

    def vector(self, scalars: Sequence[Expr]) -> Expr:
        return T.Shuffle(list(scalars), list(range(self.lanes)))

    def ramp(self, start: Expr) -> Expr:
        """The indices of one vector."""
        return T.ramp(i64(start), T.int64(1), self.lanes)

    def load(self, array: Array, start: Expr) -> Expr:
        return array.buffer[self.ramp(array.offset + start)]

    def store(self, array: Array, start: Expr, value: Expr) -> None:
        T.buffer_store(array.buffer, value, [self.ramp(array.offset + start)])

    def fill(self, array: Array, size: Expr, value: float) -> None:
        with loop(T.truncdiv(i64(size), self.lanes)) as v:
            self.store(array, v * self.lanes, self.splat(value))

    def vector_starts(self) -> range:
        """Where each vector of a tile's row begins."""
        return range(0, self.tile_m, self.lanes)

    def fma(self, a: Expr, b: Expr, c: Expr) -> Expr:
        return T.call_llvm_pure_intrin(self.typed("float32"), "llvm.fmuladd", a, b, c)

    def microkernel(
        self,
        depth: Expr,
        scalar: Grid,
        vector: Grid,
        initial: Grid,
        vectors: int | None = None,
        rows: int | None = None,
        unroll: int = 1,
        multiply_add: Callable[[Expr, Expr, Expr], Expr] | None = None,
        parts: Sequence[tuple[Expr, Expr, range]] = (),
    ) -> list[list[Expr]]:
        """result[r][v] = initial(r, v) + the sum over k of scalar(r, k) * vector(k, v).

        One operand is only ever broadcast, so it needs no particular layout. `parts` may cut the
        depth into ranges, each with the vectors that take part in it.
        """
        columns, multiply_add = range(vectors or self.vectors), multiply_add or self.fma
        acc = [[Variable(initial(r, v)) for v in columns] for r in range(rows or self.rows)]
        for start, stop, live in parts or [(0, depth, columns)]:
            for steps in unrolled(start, stop, unroll if live == columns else 1):
                for k in steps:
                    loaded = {v: let(vector(k, v)) for v in live}
                    for r, row in enumerate(acc):
                        factor = let(self.splat(scalar(r, k)))
                        for v, operand in loaded.items():
                            row[v].value = multiply_add(factor, operand, row[v].value)
        return [[register.value for register in row] for row in acc]

    def store_tile(self, target: Array, stride: Expr, acc: list[list[Expr]]) -> None:
        for r, row in enumerate(acc):
            for v, value in enumerate(row):
                self.store(target, r * stride + v * self.lanes, value)

    def add_tile(
        self, target: Array, stride: Expr, acc: list[list[Expr]], rescale: Array | None = None
    ) -> None:
        """target = rescale * target + acc. Starting `acc` from it would wait for the cache."""
        for r, row in enumerate(acc):
            for v, value in enumerate(row):
                at = r * stride + v * self.lanes
                old = self.load(target, at)
                if rescale is None:
                    self.store(target, at, old + value)
                else:
                    self.store(target, at, self.fma(old, self.load(rescale, v * self.lanes), value))

    def sum(self, x: Expr) -> Expr:
        """Across the lanes."""
        x, lanes = let(x), self.lanes
        while lanes > 1:
            lanes //= 2
            low, high = (T.Shuffle([x], list(range(at, at + lanes))) for at in (0, lanes))
            x = let(low + high)
        return x

    def polynomial(self, x: Expr, coefficients: Sequence[float]) -> Expr:
        result = self.splat(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = self.fma(result, x, self.splat(coefficient))
        return result

    def exp(self, x: Expr) -> Expr:
        """For x below 88. Exactly 1 at 0, exactly 0 from -88 down, and NaN for NaN."""
        x, floor, log2e = let(x), self.splat(-88.0), self.splat(math.log2(math.e))
        x = let(T.Select(x < floor, floor, x))
        # Adding this rounds to an integer n, and leaves n + 127 in the low bits.
        magic = self.splat(1.5 * 2**23 + 127)
        rounded = let(self.fma(x, log2e, magic))
        fraction = let(self.fma(x, log2e, magic - rounded))
        exponent = T.reinterpret(self.typed("int32"), rounded) << self.splat(T.int32(23))
        return self.polynomial(fraction, _EXP2) * T.reinterpret(self.typed("float32"), exponent)

    def tanh(self, x: Expr) -> Expr:
        x, one = let(x), self.splat(1.0)
        magnitude = let(T.abs(x))
        decay = let(self.exp(magnitude * self.splat(-2.0)))
        far = let((one - decay) / (one + decay))
        far = T.Select(x < self.splat(0.0), self.splat(0.0) - far, far)
        # The quotient cancels near zero, where the series is exact to rounding.
        near = x * self.polynomial(let(x * x), [1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
        return T.Select(magnitude < self.splat(0.25), near, far)

    def transpose(self, target: Array, target_stride: Expr, source: Array, stride: Expr) -> None:
        """One square of `lanes` by `lanes`: log2(lanes) rounds of perfect shuffles."""
        lanes, half = self.lanes, self.lanes // 2
        rows = [let(self.load(source, r * stride)) for r in range(lanes)]
        zips = [[base + i // 2 + i % 2 * lanes for i in range(lanes)] for base in (0, half)]
        for _ in range(lanes.bit_length() - 1):
            rows = [let(T.Shuffle([rows[r], rows[r + half]], z)) for r in range(half) for z in zips]
        for r, row in enumerate(rows):
            self.store(target, r * target_stride, row)
