"""Declares a kernel's arguments, and looks tokens up in them."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from lfattn.kernels.tvm import ir
from lfattn.kernels.tvm.cpu import bfloat16_pairs
from lfattn.kernels.tvm.cpu.interface import (
    GLOBAL,
    ORDINARY,
    ContentGradients,
    ContentInputs,
    Inputs,
    Variant,
)
from lfattn.kernels.tvm.cpu.packing import Packer, storage_type
from lfattn.kernels.tvm.cpu.simd import Simd
from lfattn.kernels.tvm.ir import Expr, T, let, scalar_argument, tensor_argument

_TABLES = {
    "token_kind": "uint8",
    "document_first": "int64",
    "document_last": "int64",
    "global_rank": "int64",
    "global_positions": "int64",
    "bias": "float32",
}
_FLOATS = ("scale", "softcap", "dropout_scale")


class Task(NamedTuple):
    """One split of one head's tokens."""

    batch: Expr
    head: Expr
    split: (
        Expr  # counted through the whole batch: the task's place in the tensors of partial results
    )
    begin: Expr
    end: Expr


class Arguments:
    def __init__(self, variant: Variant) -> None:
        self.variant, dtype = variant, variant.dtype
        self.batch, self.heads, self.kv_heads, self.length = map(
            ir.symbol, ("batch", "heads", "kv_heads", "length")
        )
        self.head_dim, self.head_dim_v = ir.symbol("head_dim"), ir.symbol("head_dim_v")
        tensors = {
            "query": (storage_type(dtype), self._shape(self.heads, self.head_dim)),
            "key": (storage_type(dtype), self._shape(self.kv_heads, self.head_dim)),
            "value": (storage_type(dtype), self._shape(self.kv_heads, self.head_dim_v)),
            "dilation": ("int64", (self.heads,)),
            **{name: (element, (None, None)) for name, element in _TABLES.items()},
        }
        self.inputs = Inputs._make(
            tensor_argument(name, *tensors[name])
            if name in tensors
            else scalar_argument(name, "float32" if name in _FLOATS else "int64")
            for name in Inputs._fields
        )
        self.has_globals = _given(self.inputs.global_rank)
        self.has_bias = _given(self.inputs.bias)

    def per_token(self, name: str, heads: Expr, head_dim: Expr) -> ir.Buffer:
        return tensor_argument(name, storage_type(self.variant.dtype), self._shape(heads, head_dim))

    def _shape(self, heads: Expr, head_dim: Expr) -> tuple[Expr, ...]:
        return self.batch, heads, self.length, head_dim

    def content(self) -> ContentInputs | None:
        if self.variant.content_dtype is None:
            return None
        shape = self._shape(self.heads, ir.symbol("content_columns"))
        element = storage_type(self.variant.content_dtype)
        by_query, by_key = (tensor_argument(x, element, shape) for x in ("by_query", "by_key"))
        return ContentInputs(by_query, by_key, tensor_argument("buckets", "int64", (None,)))

    def content_gradients(self, content: ContentInputs) -> ContentGradients:
        element, shape = ir.dtype_of(content.by_query), ir.shape(content.by_query)
        return ContentGradients(
            grad_by_query=tensor_argument("grad_by_query", element, shape),
            grad_by_key=tensor_argument("grad_by_key", element, shape),
            partial_by_query=tensor_argument("partial_by_query", "float32", (None,) * 4),
            partial_by_key=tensor_argument("partial_by_key", "float32", (None,) * 4),
        )

    def finish(self, simd: Simd) -> Packer:
        """Declare the last arguments: one thread's scratch, and the tasks that it is to run."""
        scratch = tensor_argument("scratch", "float32", (None,))
        self.first_task, self.last_task = scalar_argument("first"), scalar_argument("last")
        return Packer(simd, self.variant.dtype, scratch)

    @contextlib.contextmanager
    def tasks(self, heads: Expr, packer: Packer) -> Iterator[Task]:
        """Loop over the tasks, then return how much scratch they need.

        With too little, nothing runs: that is how the launcher asks.
        """
        split_length = self.inputs.split_length
        num_splits = let(ir.ceil_div(self.length, split_length))
        defined = bfloat16_pairs.defined if self.variant.bfloat16_dot else contextlib.nullcontext
        with defined(), ir.when(ir.shape(packer.scratch)[0] >= packer.used):
            with ir.loop(self.first_task, self.last_task) as task:
                # Heads come first, since in a model's tensors they share pages.
                split, head = let(ir.div(task, heads)), let(ir.mod(task, heads))
                batch = let(ir.div(split, num_splits))
                begin = let(ir.mod(split, num_splits) * split_length)
                end = let(T.min(begin + split_length, self.length))
                yield Task(batch, head, split, begin, end)
        T.Return(packer.used)

    def token_kind(self, batch: Expr, position: Expr) -> Expr:
        kind = self.inputs.token_kind
        return T.if_then_else(_given(kind), ir.i32(kind[batch, position]), ORDINARY)

    def document(self, batch: Expr, position: Expr) -> tuple[Expr, Expr]:
        """The first and last position of this token's document."""
        first, last = self.inputs.document_first, self.inputs.document_last
        return (
            T.if_then_else(_given(first), first[batch, position], T.int64(0)),
            T.if_then_else(_given(last), last[batch, position], self.length - 1),
        )

    def globals_within(self, batch: Expr, first: Expr, last: Expr) -> tuple[Expr, Expr]:
        """The half-open range of `global_positions` that lies from `first` to `last`."""
        rank, first = self.inputs.global_rank, let(first)
        before = rank[batch, first] - ir.i64(self.token_kind(batch, first) == GLOBAL)
        return before, rank[batch, let(last)]


def _given(table: ir.Buffer) -> Expr:
    return ir.shape(table)[0] > 0
