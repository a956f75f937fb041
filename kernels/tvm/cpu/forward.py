"""The fused forward: FlashAttention's online softmax over the keys that each tile sees.

Arguments after `Inputs`:
    out (B, H, N, Dv), lse (B, H, N)      written for ordinary rows, and blanked for the others
    partial_out (B * splits, H, G, Dv), partial_lse (B * splits, H, G)      for the global rows
"""

import functools
import math

from lfattn.kernels.tvm import ir
from lfattn.kernels.tvm.cpu.arguments import Arguments, Task
from lfattn.kernels.tvm.cpu.interface import FORWARD_PANEL, Variant
from lfattn.kernels.tvm.cpu.schedule import Panel, Schedule, Tile
from lfattn.kernels.tvm.cpu.scores import Scorer
from lfattn.kernels.tvm.cpu.simd import Simd
from lfattn.kernels.tvm.ir import Array, Expr, T, Variable, i64, let, loop, when

# The least float32. With a finite row_max, a row with no key yet never computes inf - inf.
LOWEST = -(2 - 2**-23) * 2.0**127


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

        self.schedule = schedule = Schedule(arguments, packer, halo=False, panel_rows=FORWARD_PANEL)
        self.scorer = Scorer(schedule, content)
        rows, dim, dim_v = schedule.panel_rows, schedule.padded_head_dim, schedule.padded_head_dim_v
        self.staging = packer.allocate(simd.tile_m * T.max(dim, dim_v))
        self.q_t = packer.allocate(rows * dim)  # for each tile, (D, tile_m)
        self.acc = packer.allocate(rows * dim_v)  # for each tile, (Dv, tile_m)
        self.row_max, self.row_sum = Array.local(rows), Array.local(rows)

    def emit(self) -> None:
        schedule, scorer, products = self.schedule, self.scorer, self.scorer.products
        with self.arguments.tasks(self.arguments.heads, self.packer) as task:
            with schedule.panels(task) as panel:
                scorer.dropout.hash_rows(task, panel)
                with schedule.query_tiles(panel) as row:
                    self._prologue(task, row)
                with schedule.key_tiles(task, panel) as keys:
                    scorer.dropout.hash_keys(task, keys)
                    products.pair_columns(schedule.k, schedule.k_stride, keys.count)
                    products.pair_rows(schedule.v, schedule.v, schedule.v_stride, keys.count)
                    with schedule.tiles(panel, keys) as tile:
                        q_t = self.q_t.at(let(tile.row * schedule.padded_head_dim))
                        scorer.score(task, panel, keys, tile, q_t)
                        self._online_softmax_step(tile)
                with schedule.query_tiles(panel) as row:
                    self._epilogue(task, panel, row)

    def _prologue(self, task: Task, row: Expr) -> None:
        simd, schedule, inputs = self.simd, self.schedule, self.arguments.inputs
        dim, dim_v = schedule.padded_head_dim, schedule.padded_head_dim_v
        q_t, products = self.q_t.at(row * dim), self.scorer.products
        schedule.load_rows(self.staging, dim, inputs.query, task, row, products.query_scale)
        self.packer.to_lanes(q_t, self.staging, dim)
        products.pair_rows(q_t, q_t, simd.tile_m, dim)
        simd.fill(self.acc.at(row * dim_v), simd.tile_m * dim_v, 0.0)
        simd.fill(self.row_max.at(row), simd.tile_m, LOWEST)
        simd.fill(self.row_sum.at(row), simd.tile_m, 0.0)

    def _online_softmax_step(self, tile: Tile) -> None:
        simd, schedule = self.simd, self.schedule
        p, products, rescale = self.scorer.scores, self.scorer.products, Array.local(simd.tile_m)
        with loop(tile.vectors) as v:
            start = let(v * simd.lanes)
            at = let(tile.row + start)
            old_max = let(simd.load(self.row_max, at))
            own = tile._replace(start=let(tile.starts[v]), stop=let(tile.stops[v]))
            new_max = self._row_max(own, start, old_max)
            alpha = let(simd.exp(old_max - new_max))
            tile_sum = self._exponentiate(own, start, new_max)
            simd.store(self.row_max, at, new_max)
            simd.store(self.row_sum, at, simd.fma(simd.load(self.row_sum, at), alpha, tile_sum))
            simd.store(rescale, start, alpha)
        acc = self.acc.at(let(tile.row * schedule.padded_head_dim_v))
        products.pair_rows(p, p, simd.tile_m, tile.stop, tile.start)
        products.gemm_pv(
            acc, tile, schedule.v, schedule.v_stride, self.arguments.head_dim_v, p, rescale
        )

    def _row_max(self, tile: Tile, start: Expr, old_max: Expr) -> Expr:
        """For one vector of rows. A NaN may be lost here, but not in `exp`."""
        simd, scores = self.simd, self.scorer.scores
        partials = [Variable(old_max) for _ in range(4)]  # so that no step waits for the last
        for keys in ir.unrolled(tile.start, tile.stop, len(partials)):
            for j, partial in zip(keys, partials, strict=False):
                partial.value = T.max(partial.value, simd.load(scores, j * simd.tile_m + start))
        return let(functools.reduce(T.max, (x.value for x in partials)))

    def _exponentiate(self, tile: Tile, start: Expr, row_max: Expr) -> Expr:
        """For one vector of rows: S becomes P, after dropout. Returns P's sum before it."""
        simd, scores, dropout = self.simd, self.scorer.scores, self.scorer.dropout
        tile_sum = Variable(simd.splat(0.0))
        for drops in (False, True):
            with when(dropout.enabled if drops else ir.negate(dropout.enabled)):
                with loop(tile.start, tile.stop) as j:
                    at = j * simd.tile_m + start
                    p = let(simd.exp(simd.load(scores, at) - row_max))
                    tile_sum.value += p
                    if drops:
                        p = T.Select(dropout.keep(tile, j, start), p, simd.splat(0.0))
                    simd.store(scores, at, p)
        return tile_sum.value

    def _epilogue(self, task: Task, panel: Panel, row: Expr) -> None:
        simd, schedule, dim_v = self.simd, self.schedule, self.schedule.padded_head_dim_v
        row_scale, zero = Array.local(simd.tile_m), simd.splat(0.0)
        for start in simd.vector_starts():
            row_sum = let(simd.load(self.row_sum, row + start))
            scale = simd.splat(self.arguments.inputs.dropout_scale)
            simd.store(row_scale, start, T.Select(T.EQ(row_sum, zero), zero, scale / row_sum))
        with when(ir.negate(panel.is_global)):
            schedule.prefetch_rows(self.out, task, row)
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
