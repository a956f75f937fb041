"""One block's accumulator, over tiles in shared memory: on tensor cores, or in float32 FMAs."""

import contextlib
from collections.abc import Callable, Iterator

from lfattn.kernels.tvm import ir
from lfattn.kernels.tvm.cuda.interface import THREADS, TILE
from lfattn.kernels.tvm.ir import Expr, T, let

FRAGMENT = 16  # the side of a tensor-core product
Store = Callable[[Expr, Expr, Expr], None]  # gets a row, a column and their sum


def barrier() -> None:
    T.evaluate(T.tvm_storage_sync("shared"))


@contextlib.contextmanager
def unrolled(count: int) -> Iterator[Expr]:
    with T.unroll(count) as index:
        yield index


@contextlib.contextmanager
def elements(thread: Expr) -> Iterator[tuple[Expr, Expr]]:
    """A thread's (row, column)s of a tile. Neighbouring threads get neighbouring columns."""
    with T.serial(TILE * TILE // THREADS, unroll=8) as turn:
        yield let(turn * (THREADS // TILE) + ir.div(thread, TILE)), ir.mod(thread, TILE)


class SharedTile:
    """`transposed` says that the product reads it transposed."""

    def __init__(self, dtype: str, padding: int, transposed: bool = False) -> None:
        # The padding spreads a column over the banks.
        self.stride, self.transposed = TILE + padding, transposed
        self.buffer = T.alloc_buffer((TILE * self.stride,), dtype, scope="shared", align=32)

    def fill(self, thread: Expr, value: Callable[[Expr, Expr], Expr]) -> None:
        with elements(thread) as (row, column):
            ir.store(self.buffer, [row * self.stride + column], value(row, column))

    def offset(self, row: Expr, column: Expr) -> Expr:
        return column * self.stride + row if self.transposed else row * self.stride + column

    def __getitem__(self, at: tuple[Expr, Expr]) -> Expr:
        return self.buffer[self.offset(*at)]

    def pointer(self, row: Expr, column: Expr) -> Expr:
        return T.address_of(self[row, column])

    @property
    def layout(self) -> str:
        return "col_major" if self.transposed else "row_major"


class SimtAccumulator:
    """Each thread keeps 8 rows by 4 columns in registers."""

    ROWS, COLUMNS = 8, 4

    def __init__(self, dtype: str, thread: Expr, transposed: tuple[bool, bool]) -> None:
        self.left, self.right = (SharedTile(dtype, 1, x) for x in transposed)
        self.threads_n = TILE // self.COLUMNS
        self.row, self.column = (
            ir.div(thread, self.threads_n) * self.ROWS,
            ir.mod(thread, self.threads_n),
        )
        self.acc = T.alloc_buffer((self.ROWS * self.COLUMNS,), "float32", scope="local")

    def clear(self) -> None:
        with self._each() as (at, _, _):
            ir.store(self.acc, [at], T.float32(0))

    def mma(self) -> None:
        with T.serial(TILE, unroll=4) as k, self._each() as (at, row, column):
            ir.store(self.acc, [at], self.acc[at] + self.left[row, k] * self.right[k, column])

    def epilogue(self, store: Store) -> None:
        with self._each() as (at, row, column):
            store(row, column, self.acc[at])

    @contextlib.contextmanager
    def _each(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        with unrolled(self.ROWS) as r, unrolled(self.COLUMNS) as c:
            yield r * self.COLUMNS + c, self.row + r, self.column + c * self.threads_n


class MmaAccumulator:
    """Each warp keeps a strip of 16 rows in fragments."""

    def __init__(self, dtype: str, thread: Expr, transposed: tuple[bool, bool]) -> None:
        self.left, self.right = (SharedTile(dtype, 8, x) for x in transposed)
        self.result, self.thread = SharedTile("float32", 4), thread
        self.row = ir.div(thread, 32) * FRAGMENT
        shape = (FRAGMENT * FRAGMENT,)
        self.a, self.b = (T.alloc_buffer(shape, dtype, scope=f"wmma.matrix_{x}") for x in "ab")
        self.acc = {
            column: T.alloc_buffer(shape, "float32", scope="wmma.accumulator")
            for column in range(0, TILE, FRAGMENT)
        }

    def clear(self) -> None:
        for fragment in self.acc.values():
            T.evaluate(T.tvm_fill_fragment(fragment.data, *[FRAGMENT] * 3, 0, T.float32(0)))

    def mma(self) -> None:
        with unrolled(TILE // FRAGMENT) as k:
            self._move(T.tvm_load_matrix_sync, self.a, self.left, self.row, k * FRAGMENT)
            for column, fragment in self.acc.items():
                self._move(T.tvm_load_matrix_sync, self.b, self.right, k * FRAGMENT, column)
                T.evaluate(
                    T.tvm_mma_sync(
                        fragment.data, 0, self.a.data, 0, self.b.data, 0, fragment.data, 0
                    )
                )

    def epilogue(self, store: Store) -> None:
        """A fragment's layout is opaque, so the result passes through shared memory."""
        for column, fragment in self.acc.items():
            self._move(T.tvm_store_matrix_sync, fragment, self.result, self.row, column)
        barrier()
        with elements(self.thread) as (row, column):
            store(row, column, self.result[row, column])

    @staticmethod
    def _move(
        how: Callable[..., Expr], fragment: ir.Buffer, tile: SharedTile, *corner: Expr
    ) -> None:
        sizes = [FRAGMENT] * 3
        T.evaluate(how(fragment.data, *sizes, 0, tile.pointer(*corner), tile.stride, tile.layout))
