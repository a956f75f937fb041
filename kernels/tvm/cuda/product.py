"""The three modes of the banded product, as one tiled kernel.

Dilation is a dense band over each residue, counted in slots: token = residue + slot * dilation.
A task computes a tile of slots, looping over the tiles that it meets. Blocks stride over the tasks,
so the grid's limits never bind.
"""

import contextlib
from collections.abc import Iterator

import tvm
from tvm.tirx import compilation_pipeline, transform

from lfattn.kernels.tvm import ir
from lfattn.kernels.tvm.cuda.interface import THREADS, TILE, Variant
from lfattn.kernels.tvm.cuda.tiles import MmaAccumulator, SimtAccumulator, barrier
from lfattn.kernels.tvm.ir import Expr, T, i32, i64, let, scalar_argument, when

# TVM's own prelude wants the CUDA C++ library, which pip's CUDA lacks and these kernels don't use.
_PRELUDE = """#include <mma.h>
#ifdef __CUDACC_RTC__
typedef long long int64_t;
#else
#include <cstdint>
#endif
"""


class Tensor:
    """(B, H, N, columns), with a last stride of 1."""

    def __init__(self, name: str, dtype: str) -> None:
        self.dtype = dtype
        self.buffer = ir.tensor_argument(name, dtype, (None,))
        self.strides = [scalar_argument(f"{name}_{x}") for x in ("batch", "head", "token")]

    def enter(self, batch: Expr, head: Expr, residue: Expr, dilation: Expr) -> None:
        self.base = let(
            sum(i64(x) * n for x, n in zip((batch, head, residue), self.strides, strict=True))
        )
        self.slot_stride = let(self.strides[2] * i64(dilation))

    def read(self, wanted: Expr, slot: Expr, column: Expr) -> Expr:
        zero = T.Cast(self.dtype, T.float32(0))
        return T.if_then_else(wanted, self.buffer[self._offset(slot, column)], zero)

    def write(self, wanted: Expr, slot: Expr, column: Expr, value: Expr) -> None:
        with when(wanted):
            ir.store(self.buffer, [self._offset(slot, column)], T.Cast(self.dtype, value))

    def _offset(self, slot: Expr, column: Expr) -> Expr:
        return self.base + i64(slot) * self.slot_stride + i64(column)


class Kernel:
    def __init__(self, variant: Variant) -> None:
        self.mode = variant.mode
        self.a, self.b = Tensor("a", variant.dtype), Tensor("b", variant.dtype)
        self.out = Tensor("out", variant.out_dtype)
        self.heads, self.length, self.head_dim = _integers("heads", "length", "head_dim")
        self.first, self.columns, self.dilation = _integers("first", "columns", "dilation")
        self.tiles, self.blocks = _integers("tiles", "blocks")
        self.tasks, self.scale = scalar_argument("tasks"), scalar_argument("scale", "float32")
        self.block = T.launch_thread("blockIdx.x", self.blocks)
        self.accumulator_type = SimtAccumulator if variant.dtype == "float32" else MmaAccumulator
        self.dtype = variant.dtype

    def emit(self) -> None:
        with self.block as block, T.launch_thread("threadIdx.x", THREADS) as self.thread:
            transposed = (self.mode == "transposed", self.mode == "scores")
            self.acc = self.accumulator_type(self.dtype, self.thread, transposed)
            with T.serial(ir.ceil_div(self.tasks - i64(block), i64(self.blocks))) as turn:
                task = let(i64(block) + turn * i64(self.blocks))
                batch_head, tile = (
                    let(ir.div(task, i64(self.tiles))),
                    let(i32(ir.mod(task, i64(self.tiles)))),
                )
                residue = let(ir.mod(tile, self.dilation))
                for tensor in (self.a, self.b, self.out):
                    tensor.enter(
                        ir.div(batch_head, i64(self.heads)),
                        ir.mod(batch_head, i64(self.heads)),
                        residue,
                        self.dilation,
                    )
                self.num_slots = let(ir.ceil_div(self.length - residue, self.dilation))
                start = let(ir.div(tile, self.dilation) * TILE)
                with when(start < self.num_slots):
                    (self._scores if self.mode == "scores" else self._apply)(start)

    def _scores(self, start: Expr) -> None:
        acc = self.acc
        with _tile_starts(start + self.first, start + self.first + self.columns + TILE - 1) as key:
            acc.clear()
            with _tile_starts(0, self.head_dim) as dim:
                barrier()
                # A head that fits in one tile stays there.
                with when(ir.any_of(key == start + self.first, self.head_dim > TILE)):
                    acc.left.fill(self.thread, lambda r, c: self._row(self.a, start + r, dim + c))
                acc.right.fill(self.thread, lambda r, c: self._row(self.b, key + r, dim + c))
                barrier()
                acc.mma()

            def store(r: Expr, c: Expr, value: Expr) -> None:
                column = let(key + c - start - r - self.first)
                score = T.Select(self._exists(key + c), value * self.scale, T.float32(0))
                self.out.write(self._in_band(start + r, column), start + r, column, score)

            acc.epilogue(store)

    def _apply(self, start: Expr) -> None:
        acc, is_transposed = self.acc, self.mode == "transposed"
        nearest = start + (1 - self.first - self.columns if is_transposed else self.first)
        with _tile_starts(0, self.head_dim) as dim:
            acc.clear()
            stop = T.min(nearest + self.columns + TILE - 1, self.num_slots)
            # At least one tile, since its barriers also separate this epilogue from the one before.
            with _tile_starts(T.max(nearest, 0), T.max(stop, T.max(nearest, 0) + 1)) as other:
                row, key = (other, start) if is_transposed else (start, other)
                barrier()
                acc.left.fill(self.thread, lambda r, c: self._weight(row + r, key + c))
                acc.right.fill(self.thread, lambda r, c: self._row(self.b, other + r, dim + c))
                barrier()
                acc.mma()

            def store(r: Expr, c: Expr, value: Expr) -> None:
                wanted = ir.all_of(start + r < self.num_slots, dim + c < self.head_dim)
                self.out.write(wanted, start + r, dim + c, value * self.scale)

            acc.epilogue(store)

    def _exists(self, slot: Expr) -> Expr:
        return ir.all_of(slot >= 0, slot < self.num_slots)

    def _in_band(self, slot: Expr, column: Expr) -> Expr:
        return ir.all_of(slot < self.num_slots, column >= 0, column < self.columns)

    def _row(self, tensor: Tensor, slot: Expr, column: Expr) -> Expr:
        return tensor.read(ir.all_of(self._exists(slot), column < self.head_dim), slot, column)

    def _weight(self, row: Expr, key: Expr) -> Expr:
        column = let(key - row - self.first)
        return self.a.read(ir.all_of(self._in_band(row, column), key < self.num_slots), row, column)


def _integers(*names: str) -> list[Expr]:
    return [scalar_argument(name, "int32") for name in names]


@contextlib.contextmanager
def _tile_starts(start: Expr, stop: Expr) -> Iterator[Expr]:
    start = let(i32(start))
    with T.serial(let(ir.ceil_div(stop - start, TILE))) as index:
        yield let(start + index * TILE)


def _pipeline() -> tuple[object, object, object]:
    # Barriers are placed by hand, and NVRTC optimises, so few of TVM's passes are needed.
    passes = [
        transform.FlattenBuffer(),
        transform.AnnotateEntryFunc(),
        tvm.s_tir.transform.InferFragment(),
        transform.SplitHostDevice(),
        transform.MakePackedAPI(),
        transform.BF16StorageLegalize(),  # for the launcher that TVM also builds
    ]
    finish = (
        compilation_pipeline.finalize_host_passes,
        compilation_pipeline.finalize_device_passes_tirx,
    )
    return tvm.transform.Sequential(passes), *finish


compilation_pipeline.register_tir_pipeline("lfattn_cuda", _pipeline)


def generate(variant: Variant) -> str:
    """CUDA source with one kernel. It needs no GPU, and suits any from sm_80 on."""
    function = ir.function(variant.mode, lambda: Kernel(variant).emit())
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"}, host="cuda_host")
    module = tvm.tirx.build(function, target, pipeline="lfattn_cuda")
    source = str(module.imports[0].inspect_source("cuda"))
    # Asked for three blocks at once, ptxas takes up to 168 registers. Unasked, it may spill at 80.
    source = source.replace(f"__launch_bounds__({THREADS})", f"__launch_bounds__({THREADS}, 3)")
    return _PRELUDE + source[source.index('extern "C" __global__') :]
