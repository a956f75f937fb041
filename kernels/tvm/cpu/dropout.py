"""The dropout hash: once for each row and each key, and two multiplies for each score."""

from lfattn.core.dropout import MULTIPLIERS
from lfattn.kernels.tvm import ir
from lfattn.kernels.tvm.cpu.arguments import Task
from lfattn.kernels.tvm.cpu.schedule import TILE_N, KeyTile, Panel, Schedule, Tile
from lfattn.kernels.tvm.ir import Array, Expr, T, let, loop, when


class Dropout:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.simd = schedule, schedule.packer.simd
        self.inputs = schedule.arguments.inputs
        self.enabled = self.inputs.has_dropout != 0
        self._row_bits = Array.local(schedule.panel_rows, "uint32")
        self._key_bits = Array.local(TILE_N, "uint32")

    def hash_rows(self, task: Task, panel: Panel) -> None:
        schedule = self.schedule
        with when(self.enabled):
            seed = self._seeds(task)[0]
            with schedule.query_tiles(panel) as row, loop(row, row + self.simd.tile_m) as r:
                self._row_bits[r] = _mix(seed + T.Cast("uint32", schedule.row_position[r]))

    def hash_keys(self, task: Task, keys: KeyTile) -> None:
        with when(self.enabled):
            seed = self._seeds(task)[1]
            with loop(keys.count) as j:
                self._key_bits[j] = _mix(seed + T.Cast("uint32", self.schedule.key_position[j]))

    def keep(self, tile: Tile, j: Expr, start: Expr) -> Expr:
        """Which of key `j`'s probabilities survive, for one vector of queries."""
        simd = self.simd
        bits = simd.load(self._row_bits, tile.row + start) ^ simd.splat(self._key_bits[j])
        threshold = simd.splat(ir.i32(self.inputs.dropout_threshold))
        return T.reinterpret(simd.typed("int32"), _finish(bits)) >= threshold

    def _seeds(self, task: Task) -> tuple[Expr, Expr]:
        """For this head's rows, and for its keys."""
        seed = self.inputs.seed
        place = task.batch + self.inputs.first_example, task.head + self.inputs.first_head
        low, high, batch, head = (T.Cast("uint32", x) for x in (seed, seed >> 32, *place))
        row_seed = _mix(_mix(_mix(low) ^ batch) ^ head)
        first_token = T.Cast("uint32", self.inputs.first_token)
        return row_seed + first_token, _mix(row_seed ^ high) + first_token


def _constant(like: Expr, value: int) -> Expr:
    _, _, lanes = ir.dtype_of(like).partition("x")
    return T.broadcast(T.uint32(value), int(lanes)) if lanes else T.uint32(value)


def _finish(x: Expr) -> Expr:
    x = let(x * _constant(x, MULTIPLIERS[0]))
    return let((x ^ (x >> _constant(x, 15))) * _constant(x, MULTIPLIERS[1]))


def _mix(x: Expr) -> Expr:
    x = let(x)
    x = _finish(x ^ (x >> _constant(x, 16)))
    return let(x ^ (x >> _constant(x, 16)))
