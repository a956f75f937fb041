"""Merges the splits' partial results into the global tokens' rows. A task is one head.

Arguments:
    target (B, H, N, D), partial (B * splits, H, G, D)
    lse (B, H, N), partial_lse (B * splits, H, G)
    global_rank (B, N), global_positions (B, G)

With an `lse`, the parts are softmaxes over some of the keys each, and their whole is written.
With an empty one they are gradients, and are added to `target`.
"""

import math

from lfattn.kernels.tvm import ir
from lfattn.kernels.tvm.cpu.forward import LOWEST
from lfattn.kernels.tvm.cpu.interface import Variant
from lfattn.kernels.tvm.cpu.packing import Packer, storage_type
from lfattn.kernels.tvm.cpu.simd import Simd
from lfattn.kernels.tvm.ir import Expr, T, Variable, let, loop, tensor_argument, when


class Merge:
    def __init__(self, variant: Variant) -> None:
        self.target = tensor_argument("target", storage_type(variant.dtype), (None,) * 4)
        self.partial = tensor_argument("partial", "float32", (None,) * 4)
        self.lse = tensor_argument("lse", "float32", (None,) * 3)
        self.partial_lse = tensor_argument("partial_lse", "float32", (None,) * 3)
        self.global_rank = tensor_argument("global_rank", "int64", (None,) * 2)
        self.global_positions = tensor_argument("global_positions", "int64", (None,) * 2)
        scratch = tensor_argument("scratch", "float32", (None,))
        self.tasks = ir.scalar_argument("first_task"), ir.scalar_argument("last_task")
        self.packer = Packer(Simd(variant.register_tile), variant.dtype, scratch)
        self.padded_dim = self.packer.padded(ir.shape(self.target)[3])
        self.row = self.packer.allocate(self.padded_dim)

    def emit(self) -> None:
        batch_size, heads, length, _ = ir.shape(self.target)
        with when(ir.shape(self.packer.scratch)[0] >= self.packer.used), loop(*self.tasks) as task:
            batch, head = let(ir.div(task, heads)), let(ir.mod(task, heads))
            num_splits = let(ir.div(ir.shape(self.partial)[0], batch_size))
            splits = batch * num_splits, (batch + 1) * num_splits
            with loop(let(self.global_rank[batch, length - 1])) as rank:
                position = let(self.global_positions[batch, rank])
                self._merge_row((batch, head, position), splits, rank)
        T.Return(self.packer.used)

    def _merge_row(self, token: tuple[Expr, ...], splits: tuple[Expr, Expr], rank: Expr) -> None:
        head, columns = token[1], ir.shape(self.target)[3]
        is_softmax, row_lse = let(ir.shape(self.lse)[0] > 0), Variable(T.float32(0))
        with when(is_softmax):
            row_lse.value = self._logsumexp(splits, head, rank)
            ir.store(self.lse, token, row_lse.value)
        self.packer.simd.fill(self.row, self.padded_dim, 0.0)
        with loop(*splits) as split:
            weight = Variable(T.float32(1))
            with when(is_softmax):
                shift = T.Select(row_lse.value == -math.inf, T.float32(0), row_lse.value)
                weight.value = T.exp(self.partial_lse[split, head, rank] - shift)
            with loop(columns) as column:
                self.row[column] += weight.value * self.partial[split, head, rank, column]
        with when(is_softmax):
            self.packer.write(self.target, token, self.row)
        with when(ir.negate(is_softmax)):
            self.packer.write(self.target, token, self.row, add=True)

    def _logsumexp(self, splits: tuple[Expr, Expr], head: Expr, rank: Expr) -> Expr:
        """A NaN may be lost in the maximum, but not in the sum."""
        most, total = Variable(T.float32(LOWEST)), Variable(T.float32(0))
        with loop(*splits) as split:
            most.value = T.max(most.value, self.partial_lse[split, head, rank])
        with loop(*splits) as split:
            total.value += T.exp(self.partial_lse[split, head, rank] - most.value)
        return most.value + T.log(total.value)
