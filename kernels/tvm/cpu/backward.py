"""The fused backward, in one pass and without atomics.

A task owns a split of the tokens of one key head, and alone writes their gradients, as queries and
as keys. A score with both ends in the split takes five products. One that crosses its edge is
computed on both sides, each for its own gradient. Global tokens meet every task, so their
gradients are left as one partial sum for each.

Arguments after `Inputs`, with S = B * splits:
    out, grad_out (B, H, N, Dv);  lse (B, H, N);  grad_lse the same, or empty
    grad_query, grad_key, grad_value     for global rows, only the last two are written
    partial_query (S, H, G, D)           added to for global rows
    partial_key, partial_value (S, Hkv, G, ...)     added to for ordinary rows
    partial_bias (S, H, 2R + 1)          added to, unless empty
"""

import contextlib
import math
from collections.abc import Iterator

from lfattn.kernels.tvm import ir
from lfattn.kernels.tvm.cpu.arguments import Arguments, Task
from lfattn.kernels.tvm.cpu.content_bias import ContentGradient
from lfattn.kernels.tvm.cpu.interface import BACKWARD_PANEL, GLOBAL, ORDINARY, Variant
from lfattn.kernels.tvm.cpu.schedule import TILE_N, KeyTile, Panel, Schedule, Tile
from lfattn.kernels.tvm.cpu.scores import Scorer
from lfattn.kernels.tvm.cpu.simd import Simd
from lfattn.kernels.tvm.ir import Array, Expr, T, Variable, i64, let, loop, when

# A split is taken in sections of at most this many tokens, whose dK and dV are held in float32.
SECTION = 4096


def _section_length(schedule: Schedule) -> Expr:
    return T.min(schedule.arguments.inputs.split_length, SECTION)


class KeyGradient:
    """dK or dV, summed for a section. Keys with gaps between them are first summed for a tile."""

    def __init__(
        self, schedule: Schedule, tensor: ir.Buffer, partial: ir.Buffer, stride: Expr
    ) -> None:
        self.schedule, self.packer, self.simd = schedule, schedule.packer, schedule.packer.simd
        self.tensor, self.partial, self.stride = tensor, partial, stride
        self.tile_acc = self.packer.allocate(schedule.padded_tile_n * stride)
        self.section_acc = self.packer.allocate(
            (_section_length(schedule) + self.simd.rows) * stride
        )

    @contextlib.contextmanager
    def for_tile(self, section: Task, keys: KeyTile) -> Iterator[Array]:
        """Gives the rows that the products are to add to, one for each of the keys."""
        position, stride = self.schedule.key_position, self.stride
        gapless = i64(position[keys.count - 1] - position[0]) == keys.count - 1
        in_place = let(ir.all_of(gapless, ir.negate(keys.is_global)))
        via_tile = let(ir.all_of(keys.owned, ir.negate(in_place)))
        with when(via_tile):
            self.simd.fill(self.tile_acc, (keys.count + self.simd.rows) * stride, 0.0)
        in_section = self.section_acc.at((i64(position[0]) - section.begin) * stride)
        yield Array(
            self.packer.scratch, let(T.Select(in_place, in_section.offset, self.tile_acc.offset))
        )
        with when(via_tile):
            self._flush_tile(section, keys)

    def _flush_tile(self, section: Task, keys: KeyTile) -> None:
        simd, stride = self.simd, self.stride
        with loop(keys.count) as j:
            row = self.tile_acc.at(let(j * stride))
            with when(keys.is_global):
                index = (section.split, section.head, keys.first + j)
                self.packer.write(self.partial, index, row, add=True)
            with when(ir.negate(keys.is_global)):
                token = i64(self.schedule.key_position[j]) - section.begin
                acc = self.section_acc.at(let(token * stride))
                with loop(ir.div(stride, simd.lanes)) as v:
                    at = v * simd.lanes
                    simd.store(acc, at, simd.load(acc, at) + simd.load(row, at))

    def flush_section(self, section: Task) -> None:
        with loop(section.begin, section.end) as token:
            row = self.section_acc.at(let((token - section.begin) * self.stride))
            # A register tile that ran over onto padding added zeros, or a real query's NaN.
            kind = self.schedule.arguments.token_kind(section.batch, token)
            with when(kind & (ORDINARY | GLOBAL) == 0):
                self.simd.fill(row, self.stride, 0.0)
            self.packer.write(self.tensor, (section.batch, section.head, token), row)


class Backward:
    def __init__(self, variant: Variant) -> None:
        self.simd = simd = Simd(variant.register_tile)
        self.arguments = a = Arguments(variant)
        self.out = a.per_token("out", a.heads, a.head_dim_v)
        self.grad_out = a.per_token("grad_out", a.heads, a.head_dim_v)
        self.lse = ir.tensor_argument("lse", "float32", (a.batch, a.heads, a.length))
        self.grad_lse = ir.tensor_argument("grad_lse", "float32", (None,) * 3)
        self.grad_query = a.per_token("grad_query", a.heads, a.head_dim)
        grad_key = a.per_token("grad_key", a.kv_heads, a.head_dim)
        grad_value = a.per_token("grad_value", a.kv_heads, a.head_dim_v)
        self.partial_query, partial_key, partial_value = (
            ir.tensor_argument(f"partial_{name}", "float32", (None,) * 4)
            for name in ("query", "key", "value")
        )
        self.partial_bias = ir.tensor_argument("partial_bias", "float32", (None,) * 3)
        content = a.content()
        content_grads = content and a.content_gradients(content)
        self.packer = packer = a.finish(simd)

        self.schedule = schedule = Schedule(a, packer, halo=True, panel_rows=BACKWARD_PANEL)
        self.scorer = scorer = Scorer(schedule, content)
        rows, dim, dim_v = schedule.panel_rows, schedule.padded_head_dim, schedule.padded_head_dim_v
        self.ds, self.softcap_slope = scorer.new_tile(), scorer.new_tile()
        # dQ sums over the keys, so it pairs K and dS the other way from S and dK.
        self.k_for_dq = scorer.products.for_pairs(schedule.k, TILE_N * schedule.k_stride)
        self.ds_for_dq = scorer.products.for_pairs(self.ds, TILE_N * simd.tile_m)
        self.staging = packer.allocate(simd.tile_m * T.max(dim, dim_v))
        # The products need a panel's Q and dO both as (tile_m, D) and, in `_t`, as (D, tile_m).
        self.q, self.q_t, self.dq_acc = (packer.allocate(rows * dim) for _ in range(3))
        self.do, self.do_t = (packer.allocate(rows * dim_v) for _ in range(2))
        self.row_lse, self.delta = Array.local(rows), Array.local(rows)
        self.dk = KeyGradient(schedule, grad_key, partial_key, dim)
        self.dv = KeyGradient(schedule, grad_value, partial_value, dim_v)
        self.dcontent = None
        if scorer.content and content_grads:
            self.dcontent = ContentGradient(
                scorer.content, content_grads, _section_length(schedule)
            )

    def emit(self) -> None:
        a = self.arguments
        group = let(ir.div(a.heads, a.kv_heads))
        with a.tasks(a.kv_heads, self.packer) as task:
            with loop(ir.ceil_div(task.end - task.begin, SECTION)) as index:
                begin = let(task.begin + index * SECTION)
                section = task._replace(begin=begin, end=let(T.min(begin + SECTION, task.end)))
                for grad in (self.dk, self.dv):
                    self.simd.fill(grad.section_acc, (section.end - begin) * grad.stride, 0.0)
                with loop(task.head * group, (task.head + 1) * group) as head:
                    self._query_head(section._replace(head=let(head)), section)
                for grad in (self.dk, self.dv):
                    grad.flush_section(section)

    def _query_head(self, task: Task, section: Task) -> None:
        schedule, dropout = self.schedule, self.scorer.dropout
        if self.dcontent:
            self.dcontent.clear_keys(task)
        with schedule.panels(task) as panel:
            dropout.hash_rows(task, panel)
            with schedule.query_tiles(panel) as row:
                self._prologue(task, row)
            with schedule.key_tiles(task, panel) as keys:
                dropout.hash_keys(task, keys)
                self._pair_keys(keys)
                with self.dk.for_tile(section, keys) as dk, self.dv.for_tile(section, keys) as dv:
                    with schedule.tiles(panel, keys) as tile:
                        self._tile_gradients(task, panel, keys, tile, dk, dv)
            with when(panel.owned), schedule.query_tiles(panel) as row:
                self._epilogue(task, panel, row)
        if self.dcontent:
            self.dcontent.flush_keys(task)

    def _pair_keys(self, keys: KeyTile) -> None:
        schedule, products = self.schedule, self.scorer.products
        products.pair_rows(self.k_for_dq, schedule.k, schedule.k_stride, keys.count)
        products.pair_columns(schedule.k, schedule.k_stride, keys.count)
        products.pair_columns(schedule.v, schedule.v_stride, keys.count)

    def _prologue(self, task: Task, row: Expr) -> None:
        simd, schedule, inputs = self.simd, self.schedule, self.arguments.inputs
        dim, dim_v = schedule.padded_head_dim, schedule.padded_head_dim_v
        q, do = self.q.at(row * dim), self.do.at(row * dim_v)
        products = self.scorer.products
        schedule.load_rows(q, dim, inputs.query, task, row, products.query_scale)
        schedule.load_rows(do, dim_v, self.grad_out, task, row)
        schedule.load_rows(self.staging, dim_v, self.out, task, row)
        simd.fill(self.dq_acc.at(row * dim), simd.tile_m * dim, 0.0)
        if self.dcontent:
            self.dcontent.clear_rows(row)

        with loop(simd.tile_m) as r:
            dot = Variable(simd.splat(0.0))
            with loop(ir.div(dim_v, simd.lanes)) as v:
                at = r * dim_v + v * simd.lanes
                dot.value = simd.fma(simd.load(do, at), simd.load(self.staging, at), dot.value)
            self.delta[row + r] = simd.sum(dot.value)
            # An infinite lse gives P = 0 to the rows that take no part or see no key.
            self.row_lse[row + r] = T.float32(math.inf)
            with when(schedule.row_valid[row + r] != 0):
                index = (task.batch, task.head, let(i64(schedule.row_position[row + r])))
                lse = let(self.lse[index])
                self.row_lse[row + r] = T.Select(lse == -math.inf, T.float32(math.inf), lse)
                with when(ir.shape(self.grad_lse)[0] > 0):
                    self.delta[row + r] -= self.grad_lse[index]

        for rows, transposed, stride in ((q, self.q_t, dim), (do, self.do_t, dim_v)):
            rows_t = transposed.at(row * stride)
            self.packer.to_lanes(rows_t, rows, stride)
            products.pair_rows(rows_t, rows_t, simd.tile_m, stride)
            products.pair_rows(rows, rows, stride, simd.tile_m)

    def _tile_gradients(
        self, task: Task, panel: Panel, keys: KeyTile, tile: Tile, dk: Array, dv: Array
    ) -> None:
        simd, schedule, scorer, a = self.simd, self.schedule, self.scorer, self.arguments
        p, ds = scorer.scores, self.ds  # which start as S and dP
        products = scorer.products
        dim, dim_v = schedule.padded_head_dim, schedule.padded_head_dim_v
        at, at_v = let(tile.row * dim), let(tile.row * dim_v)
        scorer.score(task, panel, keys, tile, self.q_t.at(at), self.softcap_slope)
        products.gemm_qk(ds, tile, schedule.v, schedule.v_stride, a.head_dim_v, self.do_t.at(at_v))
        for drops in (False, True):
            with when(scorer.dropout.enabled if drops else ir.negate(scorer.dropout.enabled)):
                self._softmax_backward(tile, drops)
        with when(ir.all_of(panel.owned, ir.shape(self.partial_bias)[0] > 0)):
            scorer.bias.accumulate_gradient(task, panel, keys, tile, ds, self.partial_bias)
        if self.dcontent:
            self.dcontent.accumulate(task, panel, keys, tile, ds)
        with when(scorer.has_softcap):
            with loop(tile.start * simd.vectors, tile.stop * simd.vectors) as v:
                slope = simd.load(self.softcap_slope, v * simd.lanes)
                simd.store(ds, v * simd.lanes, simd.load(ds, v * simd.lanes) * slope)

        with when(panel.owned):
            products.pair_rows(self.ds_for_dq, ds, simd.tile_m, tile.stop, tile.start)
            dq = self.dq_acc.at(at)
            products.gemm_pv(dq, tile, self.k_for_dq, schedule.k_stride, a.head_dim, self.ds_for_dq)
        with when(keys.owned):
            products.pair_columns(ds, simd.tile_m, tile.stop, tile.start, products.score_scale)
            products.gemm_dk(dk, tile, ds, self.q.at(at), dim)
            products.pair_columns(p, simd.tile_m, tile.stop, tile.start)
            products.gemm_dk(dv, tile, p, self.do.at(at_v), dim_v)

    def _softmax_backward(self, tile: Tile, drops: bool) -> None:
        """In place: S becomes P, after dropout, and dP becomes dS = P * (dP - delta)."""
        simd, scores = self.simd, self.scorer.scores
        with loop(tile.vectors) as v:
            start = let(v * simd.lanes)
            lse = let(simd.load(self.row_lse, tile.row + start))
            delta = let(simd.load(self.delta, tile.row + start))
            with loop(tile.start, tile.stop) as j:
                at = j * simd.tile_m + start
                p = p_dropped = let(simd.exp(simd.load(scores, at) - lse))
                dp = simd.load(self.ds, at)
                if drops:
                    keep = self.scorer.dropout.keep(tile, j, start)
                    scale = simd.splat(self.arguments.inputs.dropout_scale)
                    factor = let(T.Select(keep, scale, simd.splat(0.0)))
                    p_dropped, dp = p * factor, dp * factor
                simd.store(self.ds, at, p * (dp - delta))
                simd.store(scores, at, p_dropped)

    def _epilogue(self, task: Task, panel: Panel, row: Expr) -> None:
        simd, schedule, dim = self.simd, self.schedule, self.schedule.padded_head_dim
        row_scale = Array.local(simd.tile_m)
        for start in simd.vector_starts():
            simd.store(row_scale, start, simd.splat(self.arguments.inputs.scale))
        with when(ir.negate(panel.is_global)):
            schedule.prefetch_rows(self.grad_query, task, row)
        self.packer.to_rows(self.staging, dim, self.dq_acc.at(row * dim), row_scale)
        with loop(row, T.min(row + simd.tile_m, panel.count)) as r:
            dq = self.staging.at(let((r - row) * dim))
            with when(schedule.row_valid[r] == 0):
                simd.fill(dq, dim, 0.0)
            with when(panel.is_global):
                index = (task.split, task.head, panel.first + r)
                self.packer.write(self.partial_query, index, dq, add=True)
            with when(ir.negate(panel.is_global)):
                index = (task.batch, task.head, let(i64(schedule.row_position[r])))
                self.packer.write(self.grad_query, index, dq)
            if self.dcontent:
                self.dcontent.flush_row(task, panel, r)
