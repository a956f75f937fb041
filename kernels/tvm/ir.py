"""A thin layer over TVM's IR builder, so that a kernel is made of ordinary Python functions.

`with loop(...)`, `with repeat(...)` and `with when(...)` are control flow in the kernel.
Python's own `for` and `if` run while the kernel is generated: they unroll and specialise.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tvm
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

__all__ = ["T"]

Expr = Any  # a TVM expression, or a Python number
Buffer = Any
PrimFunc = Any

all_of, any_of, negate = tvm.tirx.all, tvm.tirx.any, tvm.tirx.Not
# Chained floor division by symbolic values hangs TVM's simplifier. These round towards zero.
div, mod = T.truncdiv, T.truncmod


def function(name: str, body: Callable[[], None]) -> PrimFunc:
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        T.func_name(name)
        T.func_attr({"tirx.noalias": True})
        body()
    return builder.get()


def scalar_argument(name: str, dtype: str = "int64") -> Expr:
    return T.arg(name, tvm.tirx.Var(name, dtype))


def tensor_argument(name: str, dtype: str, shape: Sequence[Expr | None]) -> Buffer:
    """A tensor with any strides but the last. A size of None is read from the tensor."""
    sizes = [symbol(f"{name}_{i}") if size is None else size for i, size in enumerate(shape)]
    strides = [symbol(f"{name}_stride_{i}") for i in range(len(sizes) - 1)]
    handle = T.arg(name, T.handle())
    # TVM assumes 64-byte alignment unless told otherwise, and a view need not have it.
    align = tvm.DataType(dtype).bits // 8
    buffer = T.match_buffer(handle, sizes, dtype, strides=[*strides, T.int64(1)], align=align)
    return IRBuilder.name(name, buffer)


def symbol(name: str) -> Expr:
    return tvm.tirx.Var(name, "int64")


def shape(buffer: Buffer) -> list[Expr]:
    return list(buffer.ty.shape)


def dtype_of(x: Expr) -> str:
    return str(x.ty.dtype)


def element_size(buffer: Buffer) -> int:
    return int(tvm.DataType(dtype_of(buffer)).bits) // 8


def let(value: Expr) -> Expr:
    """Evaluate `value` here, once."""
    return T.Bind(value)


def i64(value: Expr) -> Expr:
    return T.int64(value) if isinstance(value, int) else T.Cast("int64", value)


def i32(value: Expr) -> Expr:
    return T.int32(value) if isinstance(value, int) else T.Cast("int32", value)


def ceil_div(a: Expr, b: Expr) -> Expr:
    return div(a + b - 1, b)


def clamp(x: Expr, low: Expr, high: Expr) -> Expr:
    return T.min(T.max(x, low), high)


def store(buffer: Buffer, index: Sequence[Expr], value: Expr) -> None:
    T.buffer_store(buffer, value, list(index))


@contextlib.contextmanager
def loop(start: Expr, stop: Expr | None = None) -> Iterator[Expr]:
    start, stop = (0, start) if stop is None else (start, stop)
    start = let(i64(start))
    with T.serial(let(i64(stop) - start)) as offset:
        yield start + offset


def unrolled(start: Expr, stop: Expr, count: int) -> Iterator[list[Expr]]:
    """For a `for`, whose body is emitted twice: for `count` indices at once, and for the rest."""
    start, stop = let(i64(start)), let(i64(stop))
    turns = let(div(stop - start, count))
    with loop(turns) as turn:
        first = let(start + turn * count)
        yield [first + step for step in range(count)]
    if count > 1:
        with loop(start + turns * count, stop) as index:
            yield [index]


@contextlib.contextmanager
def repeat(condition: Expr) -> Iterator[None]:
    with T.While(condition):
        yield


@contextlib.contextmanager
def when(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


class Array:
    """A run of elements in a flat buffer."""

    def __init__(self, buffer: Buffer, offset: Expr = 0) -> None:
        self.buffer, self.offset = buffer, offset

    @staticmethod
    def local(size: int, dtype: str = "float32") -> "Array":
        """On the stack. Without the annotation, TVM would call its runtime's allocator."""
        annotations = {"disable_lower_builtin": True}
        return Array(T.alloc_buffer((size,), dtype, scope="local", annotations=annotations))

    def __getitem__(self, index: Expr) -> Expr:
        return self.buffer[self.offset + index]

    def __setitem__(self, index: Expr, value: Expr) -> None:
        store(self.buffer, [self.offset + index], value)

    def at(self, index: Expr) -> "Array":
        return Array(self.buffer, self.offset + index)


class Variable:
    """A mutable scalar or vector, which LLVM keeps in a register."""

    def __init__(self, value: Expr) -> None:
        self._cell = Array.local(1, dtype_of(value))
        self.value = value

    @property
    def value(self) -> Expr:
        return self._cell[0]

    @value.setter
    def value(self, value: Expr) -> None:
        self._cell[0] = value
