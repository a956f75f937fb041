"""One tile of scores: S = mask(softcap(QK) + bias).

A tile is stored as (keys, tile_m). With queries in the lanes, softmax needs no horizontal sum.
"""

from lfattn.kernels.tvm.cpu.arguments import Task
from lfattn.kernels.tvm.cpu.content_bias import ContentBias
from lfattn.kernels.tvm.cpu.dropout import Dropout
from lfattn.kernels.tvm.cpu.interface import ContentInputs
from lfattn.kernels.tvm.cpu.products import Products
from lfattn.kernels.tvm.cpu.relative_bias import RelativeBias
from lfattn.kernels.tvm.cpu.schedule import KeyTile, Panel, Schedule, Tile
from lfattn.kernels.tvm.ir import Array, Expr, T, let, loop, when


class Scorer:
    def __init__(self, schedule: Schedule, content: ContentInputs | None) -> None:
        self.schedule, self.simd = schedule, schedule.packer.simd
        self.softcap = schedule.arguments.inputs.softcap
        self.has_softcap = self.softcap > 0
        self.products = Products(schedule)
        self.scores = self.new_tile()
        self.bias, self.dropout = RelativeBias(schedule), Dropout(schedule)
        self.content = content and ContentBias(schedule, content)

    def new_tile(self) -> Array:
        return self.schedule.packer.allocate(self.schedule.padded_tile_n * self.simd.tile_m)

    def score(
        self,
        task: Task,
        panel: Panel,
        keys: KeyTile,
        tile: Tile,
        q_t: Array,
        softcap_slope: Array | None = None,
    ) -> None:
        """Fill `scores`, and under a softcap `softcap_slope` with its derivative."""
        schedule, head_dim = self.schedule, self.schedule.arguments.head_dim

        def prefetch(j: Expr) -> None:
            schedule.prefetch_next_key(task, panel, keys)
            if self.content:
                self.content.prefetch(task, tile, j)

        if self.content:
            self.content.find_columns(panel, keys, tile)
        stride, scale = schedule.k_stride, self.products.score_scale
        self.products.gemm_qk(self.scores, tile, schedule.k, stride, head_dim, q_t, scale, prefetch)
        with when(self.has_softcap):
            self._apply_softcap(tile, softcap_slope)
        with when(schedule.arguments.has_bias):
            self.bias.add_to(self.scores, task, panel, keys, tile)
        if self.content:
            self.content.add_to(self.scores, task, tile)
        self._apply_mask(keys, tile)

    def _apply_softcap(self, tile: Tile, slope: Array | None) -> None:
        simd = self.simd
        inverse = let(simd.splat(1 / self.softcap))
        with loop(tile.start * simd.vectors, tile.stop * simd.vectors) as v:
            at = v * simd.lanes
            tanh = let(simd.tanh(simd.load(self.scores, at) * inverse))
            simd.store(self.scores, at, tanh * simd.splat(self.softcap))
            if slope is not None:
                simd.store(slope, at, simd.splat(1.0) - tanh * tanh)

    def _apply_mask(self, keys: KeyTile, tile: Tile) -> None:
        schedule = self.schedule
        with loop(tile.vectors) as v:
            start, stop = let(tile.starts[v]), let(tile.stops[v])
            first = let(T.max(T.min(schedule.keys_before(keys, tile.unmasked_low[v]), stop), start))
            beyond = schedule.keys_before(keys, tile.unmasked_high[v] + 1)
            self._mask_keys(tile, v, start, first)
            self._mask_keys(tile, v, let(T.max(beyond, first)), stop)

    def _mask_keys(self, tile: Tile, vector: Expr, start: Expr, stop: Expr) -> None:
        simd, schedule, lane = self.simd, self.schedule, let(vector * self.simd.lanes)
        sign, infinity = simd.splat(T.int32(-(2**31))), simd.splat(T.int32(0x7F800000))
        low, high = (
            let(simd.load(end, tile.row + lane)) for end in (schedule.row_low, schedule.row_high)
        )
        with loop(start, stop) as j:
            key = let(simd.splat(schedule.key_position[j]))
            # The limit is -inf outside the range. Inside it is inf, which a NaN becomes and `exp`
            # turns back. A plain select would be a masked store, slow on AMD's CPUs.
            bits = ((key - low) | (high - key)) & sign | infinity
            limit = let(T.reinterpret(simd.typed("float32"), bits))
            at = j * simd.tile_m + lane
            score = let(simd.load(self.scores, at))
            simd.store(self.scores, at, T.Select(score < limit, score, limit))
