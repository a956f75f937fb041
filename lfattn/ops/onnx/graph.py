"""Writing ONNX nodes as Python expressions.

onnxscript's own `@script` has no branches at export time, and its tracing has no loops.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

# An int, or a list of them, stands for an int64 constant.
Operand: TypeAlias = "Symbol | int | list[int]"
Stacked: TypeAlias = tuple[ir.DataType, int]  # the dtype and rank of what a loop's turn gives
BOOL, INT64 = ir.DataType.BOOL, ir.DataType.INT64
_numbers = itertools.count()  # A loop's body sees the names around it, so none may repeat.


def _binary(op_type: str) -> Callable[[Symbol, Operand], Symbol]:
    return lambda self, other: self.builder.node(op_type, self, other)


class Symbol:
    """A tensor of the graph. Operators broadcast, and `//` and `%` are for naturals."""

    def __init__(self, builder: Builder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    __add__ = _binary("Add")
    __sub__ = _binary("Sub")
    __mul__ = _binary("Mul")
    __truediv__ = __floordiv__ = _binary("Div")
    __mod__ = _binary("Mod")
    __matmul__ = _binary("MatMul")
    __and__ = _binary("And")
    __or__ = _binary("Or")
    __lt__ = _binary("Less")
    __le__ = _binary("LessOrEqual")
    __ge__ = _binary("GreaterOrEqual")
    equals = _binary("Equal")

    def __invert__(self) -> Symbol:
        return self.builder.node("Not", self)

    def __getitem__(self, index: Operand) -> Symbol:
        return self.builder.node("Gather", self, index, axis=0)

    def size(self, axis: int) -> Symbol:
        return self.builder.node("Shape", self)[axis]

    def to(self, dtype: ir.DataType) -> Symbol:
        return self.builder.node("Cast", self, to=int(dtype))

    def permute(self, *axes: int) -> Symbol:
        return self.builder.node("Transpose", self, perm=list(axes))

    def unsqueeze(self, axis: int) -> Symbol:
        return self.builder.node("Unsqueeze", self, [axis])

    def reshape(self, *sizes: Symbol | int) -> Symbol:
        return self.builder.node("Reshape", self, self.builder.vector(*sizes), allowzero=1)

    def select(self, keep: Symbol) -> Symbol:
        """The entries of a vector at which `keep` is true."""
        return self.builder.node("Compress", self, keep, axis=0)

    def slice(self, start: Symbol | int, stop: Symbol | int) -> Symbol:
        vector = self.builder.vector
        return self.builder.node("Slice", self, vector(start), vector(stop))


class Builder:
    """`op.Softmax(x, axis=-1)` adds that node to the graph, or to the loop now being written."""

    def __init__(self, nodes: list[ir.Node], opset: int) -> None:
        self._nodes, self._opset = nodes, opset

    def __getattr__(self, op_type: str) -> Callable[..., Symbol]:
        return functools.partial(self.node, op_type)

    def node(self, op_type: str, *inputs: Operand, **attributes: int | str | list[int]) -> Symbol:
        values = [self._symbol(x).value for x in inputs]
        return self._add(ir.node(op_type, values, attributes))

    def input(self, value: object) -> Symbol:
        assert isinstance(value, ir.Value)
        return Symbol(self, value)

    def constant(self, value: float | list[int], dtype: ir.DataType = INT64) -> Symbol:
        return self._add(ir.node("Constant", [], {"value": ir.tensor(value, dtype=dtype)}))

    def vector(self, *entries: Symbol | int) -> Symbol:
        parts = [x.unsqueeze(0) if isinstance(x, Symbol) else [x] for x in entries]
        return self.node("Concat", *parts, axis=0) if len(parts) > 1 else self._symbol(*parts)

    def arange(self, stop: Symbol | int) -> Symbol:
        return self.node("Range", 0, stop, 1)

    def loop(
        self, turns: Symbol, body: Callable[[Symbol], Symbol], dtype: ir.DataType, rank: int
    ) -> Symbol:
        """`body(turn)`, which has this dtype and rank, stacked for all turns.

        There must be a turn: with none, OpenVINO keeps an earlier output. Loops must not nest: ONNX
        Runtime's `optimize_model` deletes the values that only an inner one reads.
        """
        turn = ir.val(_name(), INT64, [])
        goes_on = ir.val(_name(), BOOL, [])
        around, self._nodes = self._nodes, []
        again, found = self.Identity(Symbol(self, goes_on)).value, body(Symbol(self, turn)).value
        again.dtype, again.shape = BOOL, ir.Shape([])
        found.dtype, found.shape = dtype, ir.Shape([None] * rank)
        graph = ir.Graph([turn, goes_on], [again, found], nodes=self._nodes, name=_name())
        self._nodes = around
        # `optimize_model` also sorts nodes by their inputs alone. So the count, which no 0 or 1 can
        # raise, depends on an entry of all that the body reads. A size might be folded away.
        made = {turn, goes_on, *(x for node in graph for x in node.outputs)}
        read = dict.fromkeys(x for node in graph for x in node.inputs if x not in made)
        bits = [self.input(x).reshape(-1).slice(0, 1).to(BOOL).to(INT64) for x in read]
        turns = self.ReduceMax(self.Concat(self.vector(turns), *bits, axis=0), keepdims=0)
        inputs = [turns.value, self.constant(True, BOOL).value]
        return self._add(ir.node("Loop", inputs, {"body": graph}))

    def _symbol(self, x: Operand) -> Symbol:
        return x if isinstance(x, Symbol) else self.constant(x)

    def _add(self, node: ir.Node) -> Symbol:
        (output,) = node.outputs
        node.name, node.version, output.name = _name(), self._opset, _name()
        self._nodes.append(node)
        return Symbol(self, output)


def _name() -> str:
    return f"lfattn_{next(_numbers)}"
