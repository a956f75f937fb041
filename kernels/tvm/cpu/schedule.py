"""The loop nest that forward and backward share.

    for each panel of queries             up to `panel_rows` rows, packed once
        for each tile of keys             up to TILE_N keys and values, packed once for the panel
            for each tile_m rows of the panel that see any of those keys

Every pattern comes down to a sorted list of keys, and for each row a range of positions:

    rows        the list of keys                             the range
    ordinary    the ordinary tokens of the row's residue     the window, cut to the document
    ordinary    the global tokens                            the document
    global      the real tokens                              the document

With window (2, 2) and dilation 3, row 10 has the list 1, 4, 7, ... and the range 4 to 16.
Padding and hidden keys are in no list, so they are never read. Only the keys near a range's ends
need a mask.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

from lfattn.kernels.tvm import ir
from lfattn.kernels.tvm.cpu.arguments import Arguments, Task
from lfattn.kernels.tvm.cpu.cache_lines import odd_stride, prefetch_row
from lfattn.kernels.tvm.cpu.interface import GLOBAL, HIDDEN, NARROW_ROWS, ORDINARY
from lfattn.kernels.tvm.cpu.packing import Packer
from lfattn.kernels.tvm.ir import Array, Expr, T, Variable, i32, i64, let, loop, when

TILE_N = 128  # a tile of scores stays in L1
FAR = 2**30  # beyond any position


class Panel(NamedTuple):
    first: Expr  # the first row's position, or its rank among the global tokens if `is_global`
    count: Expr
    dilation: Expr
    is_global: Expr
    owned: Expr  # whether these rows' results are this task's to write


class KeyTile(NamedTuple):
    first: Expr  # the first candidate's position, or its rank if `is_global`
    count: Expr
    is_global: Expr
    owned: Expr  # whether the keys are global or lie in the task's split
    kv_head: Expr
    upcoming: Variable  # the next tile's first position that has not been prefetched
    upcoming_end: Expr


class Tile(NamedTuple):
    """`tile_m` rows of a panel against a tile of keys."""

    row: Expr  # its first row in the panel
    vectors: Expr  # 1 if its rows fit in one, as a few global rows do, and else all
    start: Expr  # the half-open range of the keys that any of its rows sees
    stop: Expr
    # For each vector of rows, the part of that range which is computed. All share its middle.
    starts: Array
    stops: Array
    unmasked_low: Array  # a vector's rows all see the keys from this position to `unmasked_high`
    unmasked_high: Array


class Schedule:
    """With `halo`, also visits the rows outside the split that see keys inside it.

    Without, a tile follows the band's edges in steps of one vector, and leaves out its corners.
    """

    def __init__(self, arguments: Arguments, packer: Packer, halo: bool, panel_rows: int) -> None:
        self.arguments, self.packer, self.halo = arguments, packer, halo
        self.tile_m, self.has_steps = packer.simd.tile_m, not halo
        self.panel_rows = panel_rows
        # For each row of the panel. It sees the keys from `row_low` to `row_high`.
        self.row_position, self.row_valid, self.row_low, self.row_high = (
            Array.local(self.panel_rows, "int32") for _ in range(4)
        )
        # For each vector of rows: the union of their ranges, then the intersection.
        self._bounds = [Array.local(panel_rows // packer.simd.lanes, "int32") for _ in range(4)]
        # A key's slot is its place among the tile's candidates, of which some were left out.
        self.key_position, self.key_slot = (Array.local(TILE_N, "int32") for _ in range(2))
        # A register tile may run over the last key. What it computes there is never used.
        self.padded_tile_n = TILE_N + NARROW_ROWS
        self.padded_head_dim = packer.padded(arguments.head_dim)
        self.padded_head_dim_v = packer.padded(arguments.head_dim_v)
        self.k_stride = odd_stride(self.padded_head_dim)
        self.v_stride = odd_stride(self.padded_head_dim_v)
        self.k = packer.allocate(self.padded_tile_n * self.k_stride)
        self.v = packer.allocate(self.padded_tile_n * self.v_stride)

    @contextlib.contextmanager
    def panels(self, task: Task) -> Iterator[Panel]:
        wanted = self.arguments.inputs.row_kinds
        with loop(ORDINARY, GLOBAL + 1) as kind, when(wanted & kind != 0):
            with self._panels(task, let(kind == GLOBAL)) as panel:
                yield panel

    @contextlib.contextmanager
    def _panels(self, task: Task, is_global: Expr) -> Iterator[Panel]:
        arguments, inputs = self.arguments, self.arguments.inputs
        # Dilation is a dense band over the tokens of each residue.
        dilation = let(T.Select(is_global, i64(1), inputs.dilation[task.head]))
        with loop(T.min(dilation, task.end - task.begin)) as residue:
            cursor, end = Variable(task.begin + residue), Variable(task.end)
            if self.halo:
                before = T.min(inputs.right + inputs.block - 1, ir.div(cursor.value, dilation))
                cursor.value -= before * dilation
                end.value = T.min(
                    task.end + inputs.left * dilation + inputs.block, arguments.length
                )
            with when(is_global):
                first = arguments.document(task.batch, task.begin)[0]
                last = arguments.document(task.batch, task.end - 1)[1]
                cursor.value, end.value = arguments.globals_within(task.batch, first, last)
            with ir.repeat(cursor.value < end.value):
                first = let(cursor.value)
                count, owned = self._next_run(
                    task, first, end.value, dilation, is_global, self.panel_rows
                )
                panel = Panel(first, count, dilation, is_global, owned)
                self._gather_rows(task, panel)
                yield panel
                cursor.value = first + count * dilation

    @contextlib.contextmanager
    def query_tiles(self, panel: Panel) -> Iterator[Expr]:
        """Loop over the first row of each `tile_m`."""
        with loop(ir.ceil_div(panel.count, self.tile_m)) as index:
            yield let(index * self.tile_m)

    @contextlib.contextmanager
    def key_tiles(self, task: Task, panel: Panel) -> Iterator[KeyTile]:
        """Loop over the keys that a panel sees, packed into `k` and `v`."""
        arguments = self.arguments
        # Global rows and the halo's meet only the keys of this split.
        all_keys = let(ir.all_of(panel.owned, ir.negate(panel.is_global)))
        kv_head = let(ir.div(task.head, ir.div(arguments.heads, arguments.kv_heads)))
        with loop(1 + i64(ir.all_of(all_keys, arguments.has_globals))) as source:
            is_global = let(source == 1)
            low, high = self._set_ranges(task, panel, ir.any_of(is_global, panel.is_global))
            low = let(T.Select(all_keys, low, T.max(low, task.begin)))
            high = let(T.Select(all_keys, high, T.min(high, task.end - 1)))
            with when(low <= high):
                dilation = let(T.Select(is_global, i64(1), panel.dilation))
                residue = ir.mod(panel.first, dilation)
                ahead = ir.mod(residue + dilation - ir.mod(low, dilation), dilation)
                cursor, end = Variable(low + ahead), Variable(high + 1)
                with when(is_global):
                    cursor.value, end.value = arguments.globals_within(task.batch, low, high)
                with ir.repeat(cursor.value < end.value):
                    first = let(cursor.value)
                    slots, owned = self._next_run(
                        task, first, end.value, dilation, is_global, TILE_N
                    )
                    count = self._list_keys(task, panel, first, slots, dilation, is_global)
                    cursor.value = first + slots * dilation
                    after = T.min(cursor.value + TILE_N * dilation, end.value)
                    upcoming = Variable(cursor.value), let(T.Select(is_global, i64(0), after))
                    with when(count > 0):
                        self._pack_keys(task, kv_head, count)
                        yield KeyTile(first, count, is_global, owned, kv_head, *upcoming)

    @contextlib.contextmanager
    def tiles(self, panel: Panel, keys: KeyTile) -> Iterator[Tile]:
        """Loop over the panel's tiles that see any of the keys."""
        position, simd = self.key_position, self.packer.simd
        each = range(simd.vectors)
        with loop(ir.ceil_div(panel.count, self.tile_m)) as index:
            lows, highs, *unmasked = (x.at(let(index * simd.vectors)) for x in self._bounds)
            # From one vector to the next, neither end moves back.
            low = [let(functools.reduce(T.min, [lows[u] for u in each[v:]])) for v in each]
            high = [let(functools.reduce(T.max, [highs[u] for u in each[: v + 1]])) for v in each]
            with when(ir.all_of(low[0] <= position[keys.count - 1], high[-1] >= position[0])):
                start, stop = (self.keys_before(keys, x) for x in (low[0], high[-1] + 1))
                with when(start < stop):
                    row, start = let(index * self.tile_m), self._in_pairs(start)
                    vectors = T.Select(panel.count - row > simd.lanes, i64(simd.vectors), i64(1))
                    steps = self._steps(keys, start, stop, low, high)
                    yield Tile(row, let(vectors), start, stop, *steps, *unmasked)

    def _steps(
        self, keys: KeyTile, start: Expr, stop: Expr, low: list[Expr], high: list[Expr]
    ) -> tuple[Array, Array]:
        count = self.packer.simd.vectors
        starts, stops = Array.local(count, "int64"), Array.local(count, "int64")
        for v in range(count):
            starts[v], stops[v] = start, stop
        if self.has_steps:
            for v in range(1, count):
                starts[v] = self._in_pairs(T.min(self.keys_before(keys, low[v]), stop))
            for v in range(count - 1):
                end = self._in_pairs(self.keys_before(keys, high[v] + 1), up=True)
                stops[v] = T.min(T.max(end, starts[count - 1]), stop)
        return starts, stops

    def _in_pairs(self, key: Expr, up: bool = False) -> Expr:
        """Rounded to an even key, for the products that take two at a time."""
        if not self.arguments.variant.bfloat16_dot:
            return key
        key = let(key + int(up))
        return let(key - ir.mod(key, 2))

    def prefetch_next_key(self, task: Task, panel: Panel, keys: KeyTile) -> None:
        """For each register tile, so that the lines are few enough to arrive behind its work."""
        # Global rows are often a single narrow tile, which must then ask for as many as it uses.
        count = T.Select(panel.is_global, i64(NARROW_ROWS), i64(1))
        with loop(count), when(keys.upcoming.value < keys.upcoming_end):
            for tensor in (self.arguments.inputs.key, self.arguments.inputs.value):
                prefetch_row(tensor, (task.batch, keys.kv_head, keys.upcoming.value))
            keys.upcoming.value += panel.dilation

    def prefetch_rows(self, tensor: ir.Buffer, task: Task, row: Expr) -> None:
        with loop(row, row + self.tile_m) as r:
            prefetch_row(tensor, (task.batch, task.head, let(i64(self.row_position[r]))))

    def load_rows(
        self,
        rows: Array,
        stride: Expr,
        tensor: ir.Buffer,
        task: Task,
        row: Expr,
        scale: Expr = None,
    ) -> None:
        """Pack `tile_m` rows of `tensor`, with zeros for those that take no part."""
        self.prefetch_rows(tensor, task, row)
        with loop(self.tile_m) as r:
            target = rows.at(r * stride)
            with when(self.row_valid[row + r] != 0):
                index = (task.batch, task.head, i64(self.row_position[row + r]))
                self.packer.read(target, stride, tensor, index, scale)
            with when(self.row_valid[row + r] == 0):
                self.packer.simd.fill(target, stride, 0.0)

    def _next_run(
        self, task: Task, first: Expr, end: Expr, dilation: Expr, is_global: Expr, most: int
    ) -> tuple[Expr, Expr]:
        """How many tokens to take next, and whether they are the task's own. Never some of each."""
        owned = T.bool(True)
        if self.halo:
            edge = T.Select(
                first < task.begin, task.begin, T.Select(first < task.end, task.end, end)
            )
            end = T.Select(is_global, end, T.min(end, edge))
            owned = let(ir.any_of(is_global, ir.all_of(task.begin <= first, first < task.end)))
        return let(T.min(ir.ceil_div(end - first, dilation), most)), owned

    def keys_before(self, keys: KeyTile, position: Expr) -> Expr:
        """How many of them lie before a position. It takes a bisection only if they have gaps."""
        first = let(self.key_position[0])
        found = Variable(T.min(T.max(i64(position - first), 0), keys.count))
        with when(i64(self.key_position[keys.count - 1] - first) >= keys.count):
            found.value = i64(0)
            with loop(TILE_N.bit_length()) as step:
                more = let(T.min(found.value + (i64(TILE_N) >> step), keys.count))
                found.value = T.Select(self.key_position[more - 1] < position, more, found.value)
        return let(found.value)

    def _position(self, task: Task, index: Expr, is_global: Expr) -> Expr:
        table = self.arguments.inputs.global_positions
        return let(T.if_then_else(is_global, table[task.batch, index], index))

    def _gather_rows(self, task: Task, panel: Panel) -> None:
        with loop(panel.count) as r:
            position = self._position(task, let(panel.first + r * panel.dilation), panel.is_global)
            self.row_position[r] = i32(position)
            ordinary = self.arguments.token_kind(task.batch, position) & (ORDINARY | HIDDEN) != 0
            self.row_valid[r] = i32(ir.any_of(panel.is_global, ordinary))
        with loop(panel.count, ir.ceil_div(panel.count, self.tile_m) * self.tile_m) as r:
            self.row_position[r], self.row_valid[r] = i32(0), i32(0)

    def _set_ranges(self, task: Task, panel: Panel, unbounded: Expr) -> tuple[Expr, Expr]:
        """Fill in each row's and each vector's range of positions, and return the panel's."""
        inputs = self.arguments.inputs
        behind = let(T.Select(unbounded, i64(FAR), inputs.left * panel.dilation))
        ahead = let(T.Select(unbounded, i64(FAR), inputs.right * panel.dilation + inputs.block - 1))
        panel_low, panel_high = Variable(i32(FAR)), Variable(i32(-1))
        lanes, vectors = self.packer.simd.lanes, self.packer.simd.vectors
        with loop(ir.ceil_div(panel.count, self.tile_m) * vectors) as index:
            bounds = [Variable(i32(start)) for start in (FAR, -1, -1, FAR)]
            with loop(index * lanes, (index + 1) * lanes) as r:
                self.row_low[r], self.row_high[r] = i32(FAR), i32(-1)
                with when(self.row_valid[r] != 0):
                    position = let(i64(self.row_position[r]))
                    first, last = self.arguments.document(task.batch, position)
                    snap = T.if_then_else(inputs.block > 1, ir.mod(position, inputs.block), i64(0))
                    start = let(position - snap)
                    last = T.Select(inputs.causal != 0, position, T.min(start + ahead, last))
                    low, high = let(i32(T.max(start - behind, first))), let(i32(last))
                    self.row_low[r], self.row_high[r] = low, high
                    for bound, pick, x in zip(
                        bounds, (T.min, T.max, T.max, T.min), (low, high, low, high), strict=True
                    ):
                        bound.value = pick(bound.value, x)
            for array, bound in zip(self._bounds, bounds, strict=True):
                array[index] = bound.value
            panel_low.value = T.min(panel_low.value, bounds[0].value)
            panel_high.value = T.max(panel_high.value, bounds[1].value)
        return let(i64(panel_low.value)), let(i64(panel_high.value))

    def _list_keys(
        self, task: Task, panel: Panel, first: Expr, slots: Expr, dilation: Expr, is_global: Expr
    ) -> Expr:
        found = Variable(i64(0))
        with loop(slots) as slot:
            position = self._position(task, let(first + slot * dilation), is_global)
            kind = let(self.arguments.token_kind(task.batch, position))
            among_all = ir.all_of(panel.is_global, kind == GLOBAL)
            with when(ir.any_of(is_global, kind == ORDINARY, among_all)):
                self.key_position[found.value] = i32(position)
                self.key_slot[found.value] = i32(slot)
                found.value += 1
        return let(found.value)

    def _pack_keys(self, task: Task, kv_head: Expr, count: Expr) -> None:
        inputs = self.arguments.inputs
        for tensor, rows, stride, dim in (
            (inputs.key, self.k, self.k_stride, self.padded_head_dim),
            (inputs.value, self.v, self.v_stride, self.padded_head_dim_v),
        ):
            with loop(count) as j:
                prefetch_row(tensor, (task.batch, kv_head, let(i64(self.key_position[j]))))
            with loop(count) as j:
                index = (task.batch, kv_head, let(i64(self.key_position[j])))
                self.packer.read(rows.at(j * stride), dim, tensor, index)
            # Stale bits here could be denormal, which some CPUs multiply very slowly.
            self.packer.simd.fill(rows.at(count * stride), NARROW_ROWS * stride, 0.0)
