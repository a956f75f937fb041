"""The fused forward: FlashAttention's online softmax over the keys that each tile sees.

Arguments after `Inputs`:
    out (B, H, N, Dv), lse (B, H, N)      written for ordinary rows, and blanked for the others
    partial_out (B * splits, H, G, Dv), partial_lse (B * splits, H, G)      for the global rows
"""

import math

from lfattn.kernels.tvm import ir
from lfattn.kernels.tvm.cpu.arguments import Arguments, Task
from lfattn.kernels.tvm.cpu.interface import Variant
from lfattn.kernels.tvm.cpu.schedule import Panel, Schedule, Tile
from lfattn.kernels.tvm.cpu.scores import Scorer
from lfattn.kernels.tvm.cpu.simd import Simd
from lfattn.kernels.tvm.ir import Array, Expr, T, Variable, i64, let, loop, when

LOWEST = -3.4e38  # a finite row_max, so that a row with no key yet never computes inf - inf


class Forward:
    def __init__(self, variant: Variant) -> None:
        self.simd = simd = Simd(variant.register_tile)
        self.arguments = arguments = Arguments(variant)
        self.out = arguments.per_token("out", arguments.heads, arguments.head_dim_v)
        self.lse = ir.tensor_argument("lse", "float32", (None,) * 3)
        self.partial_out = ir.tensor_argument("partial_out", "float32", (None,) * 4)
        self.partial_lse = ir.tensor_argument("partial_lse", "float32", (None,) * 3)
        content = arguments.content()
        self.packer = packer = arguments.finish(simd)

        self.schedule = schedule = Schedule(arguments, packer, halo=False)
        self.scorer = Scorer(schedule, content)
        rows, dim, dim_v = schedule.panel_rows, schedule.padded_head_dim, schedule.padded_head_dim_v
        self.staging = packer.allocate(simd.tile_m * T.max(dim, dim_v))
        self.q_t = packer.allocate(rows * dim)  # for each tile, (D, tile_m)
        self.acc = packer.allocate(rows * dim_v)  # for each tile, (Dv, tile_m)
        self.row_max, self.row_sum = Array.local(rows), Array.local(rows)

    def emit(self) -> None:
        schedule, scorer = self.schedule, self.scorer
        with self.arguments.tasks(self.arguments.heads, self.packer) as task:
            with schedule.panels(task) as panel:
                scorer.dropout.hash_rows(task, panel)
                with schedule.query_tiles(panel) as row:
                    self._prologue(task, row)
                with schedule.key_tiles(task, panel) as keys:
                    scorer.dropout.hash_keys(task, keys)
                    with schedule.tiles(panel, keys) as tile:
                        q_t = self.q_t.at(let(tile.row * schedule.padded_head_dim))
                        scorer.score(task, panel, keys, tile, q_t)
                        self._online_softmax_step(tile)
                with schedule.query_tiles(panel) as row:
                    self._epilogue(task, panel, row)

    def _prologue(self, task: Task, row: Expr) -> None:
        simd, schedule, inputs = self.simd, self.schedule, self.arguments.inputs
        dim, dim_v = schedule.padded_head_dim, schedule.padded_head_dim_v
        schedule.load_rows(self.staging, dim, inputs.query, task, row, inputs.scale)
        self.packer.to_lanes(self.q_t.at(row * dim), self.staging, dim)
        simd.fill(self.acc.at(row * dim_v), simd.tile_m * dim_v, 0.0)
        simd.fill(self.row_max.at(row), simd.tile_m, LOWEST)
        simd.fill(self.row_sum.at(row), simd.tile_m, 0.0)

    def _online_softmax_step(self, tile: Tile) -> None:
        simd, schedule, scorer = self.simd, self.schedule, self.scorer
        scores, dropout, starts = scorer.scores, scorer.dropout, simd.vector_starts()
        old_max = [let(simd.load(self.row_max, tile.row + start)) for start in starts]
        new_max = [Variable(x) for x in old_max]
        with loop(tile.start, tile.stop) as j:
            # A NaN may be lost here, but not in `exp` below.
            for start, row_max in zip(starts, new_max, strict=True):
                row_max.value = T.max(simd.load(scores, j * simd.tile_m + start), row_max.value)
        rescale = [let(simd.exp(x - new.value)) for x, new in zip(old_max, new_max, strict=True)]

        tile_sums = [Variable(simd.splat(0.0)) for _ in starts]
        for drops in (False, True):
            with when(dropout.enabled if drops else ir.negate(dropout.enabled)):
                with loop(tile.start, tile.stop) as j:
                    for start, row_max, tile_sum in zip(starts, new_max, tile_sums, strict=True):
                        at = j * simd.tile_m + start
                        p = let(simd.exp(simd.load(scores, at) - row_max.value))
                        tile_sum.value += p
                        if drops:
                            p = T.Select(dropout.keep(tile, j, start), p, simd.splat(0.0))
                        simd.store(scores, at, p)
        for start, row_max, tile_sum, alpha in zip(
            starts, new_max, tile_sums, rescale, strict=True
        ):
            at = tile.row + start
            simd.store(self.row_max, at, row_max.value)
            row_sum = simd.fma(simd.load(self.row_sum, at), alpha, tile_sum.value)
            simd.store(self.row_sum, at, row_sum)

        dim_v = schedule.padded_head_dim_v
        acc = self.acc.at(let(tile.row * dim_v))
        scorer.gemm_pv(acc, tile, schedule.v, dim_v, self.arguments.head_dim_v, scores, rescale)

    def _epilogue(self, task: Task, panel: Panel, row: Expr) -> None:
        simd, schedule, dim_v = self.simd, self.schedule, self.schedule.padded_head_dim_v
        row_scale, zero = Array.local(simd.tile_m), simd.splat(0.0)
        for start in simd.vector_starts():
            row_sum = let(simd.load(self.row_sum, row + start))
            scale = simd.splat(self.arguments.inputs.dropout_scale)
            simd.store(row_scale, start, T.Select(T.EQ(row_sum, zero), zero, scale / row_sum))
        self.packer.to_rows(self.staging, dim_v, self.acc.at(row * dim_v), row_scale)

        with loop(row, T.min(row + simd.tile_m, panel.count)) as r:
            out = self.staging.at(let((r - row) * dim_v))
            lse = Variable(self.row_max[r] + T.log(self.row_sum[r]))
            with when(schedule.row_valid[r] == 0):
                simd.fill(out, dim_v, 0.0)
                lse.value = T.float32(-math.inf)
            with when(panel.is_global):
                index = (task.split, task.head, panel.first + r)
                self.packer.write(self.partial_out, index, out)
                ir.store(self.partial_lse, index, lse.value)
            with when(ir.negate(panel.is_global)):
                index = (task.batch, task.head, let(i64(schedule.row_position[r])))
                self.packer.write(self.out, index, out)
                ir.store(self.lse, index, lse.value)
