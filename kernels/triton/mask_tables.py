"""One small kernel turns the token masks into tables, so that the host never reads them.

Each example has five int32 tables of N + 1 entries, then the counters of `split`.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lfattn.kernels.triton.arguments import disguised, undisguised
from lfattn.kernels.triton.direct import Launch
from lfattn.kernels.triton.plan import Planner

REALS = tl.constexpr(0)  # [i]: how many real tokens lie before position i
GLOBALS = tl.constexpr(1)  # [i]: how many global tokens lie before position i
POSITIONS = tl.constexpr(2)  # [r]: where the r-th global token lies
DOCUMENT = tl.constexpr(3)  # [i]: the number of position i's document
STARTS = tl.constexpr(4)  # [d]: where document d starts; N for the one after the last
COUNTERS = tl.constexpr(5)

SCAN = 4096  # tokens in one step


class TableTensors(NamedTuple):
    """Pointers, or for the masks their (disguised batch stride, token stride)."""

    attention_mask: Any = None
    global_attention_mask: Any = None
    segment_ids: Any = None
    tables: Any = None


@triton.jit
def _example(tables, batch, seqlen, counters):
    return tables + batch * (COUNTERS * (seqlen.to(tl.int64) + 1) + counters)


@triton.jit
def table(program, which: tl.constexpr):
    n = program.sizes
    example = _example(program.pointers.tables, program.batch, n.seqlen, n.num_heads * n.max_splits)
    return example + which * (n.seqlen.to(tl.int64) + 1)


@triton.jit
def count_within(program, which: tl.constexpr, first, last):
    counts = table(program, which)
    return tl.load(counts + last + 1) - tl.load(counts + first)


@triton.jit
def is_real(program, position, config: tl.constexpr):
    if config.has_padding:
        real = count_within(program, REALS, position, position) > 0
    else:
        real = position >= 0
    return real


@triton.jit
def is_global(program, position, config: tl.constexpr):
    if config.has_globals:
        chosen = count_within(program, GLOBALS, position, position) > 0
    else:
        chosen = position < 0
    return chosen


@triton.jit
def document_of(program, position, config: tl.constexpr):
    """The first and last position of each token's document."""
    if config.has_documents:
        start = table(program, STARTS) + tl.load(table(program, DOCUMENT) + position)
        first, last = tl.load(start), tl.load(start + 1) - 1
    else:
        first, last = position * 0, position * 0 + program.sizes.seqlen - 1
    return first, last


@triton.jit
def _read(pointer, strides, batch, position, wanted):
    offset = batch * undisguised(strides[0]) + position.to(tl.int64) * strides[1]
    return tl.load(pointer + offset, wanted, 0)


@triton.jit(do_not_specialize=["seqlen", "counters"])
def tables_kernel(pointers, strides, seqlen, counters, scan: tl.constexpr):
    batch = tl.program_id(0).to(tl.int64)
    tables = _example(pointers.tables, batch, seqlen, counters)
    pitch = seqlen.to(tl.int64) + 1
    offsets = tl.arange(0, scan)
    for start in range(0, counters, scan):
        tl.store(tables + COUNTERS * pitch + start + offsets, 0, start + offsets < counters)

    reals, globals_, documents = 0, 0, 0
    for start in range(0, seqlen, scan):
        position = start + offsets
        in_bounds = position < seqlen
        real = in_bounds
        if pointers.attention_mask is not None:
            real = (
                _read(pointers.attention_mask, strides.attention_mask, batch, position, in_bounds)
                != 0
            )
        counts = reals + tl.cumsum(real.to(tl.int32))
        tl.store(tables + REALS * pitch + position + 1, counts, in_bounds)
        reals = tl.max(counts)
        if pointers.global_attention_mask is not None:
            marks = _read(
                pointers.global_attention_mask,
                strides.global_attention_mask,
                batch,
                position,
                in_bounds,
            )
            chosen = real & (marks != 0)
            counts = globals_ + tl.cumsum(chosen.to(tl.int32))
            tl.store(tables + GLOBALS * pitch + position + 1, counts, in_bounds)
            tl.store(tables + POSITIONS * pitch + counts - 1, position, chosen)
            globals_ = tl.max(counts)
        if pointers.segment_ids is not None:
            ids, id_strides = pointers.segment_ids, strides.segment_ids
            previous = _read(ids, id_strides, batch, position - 1, in_bounds & (position > 0))
            changes = _read(ids, id_strides, batch, position, in_bounds) != previous
            begins = in_bounds & (changes | (position == 0))
            counts = documents + tl.cumsum(begins.to(tl.int32))
            tl.store(tables + DOCUMENT * pitch + position, counts - 1, in_bounds)
            tl.store(tables + STARTS * pitch + counts - 1, position, begins)
            documents = tl.max(counts)
    tl.store(tables + REALS * pitch, 0)
    tl.store(tables + GLOBALS * pitch, 0)
    tl.store(tables + STARTS * pitch + documents, seqlen)


def add_tables(planner: Planner, masks: dict[str, Tensor], counters: int) -> None:
    strides = {}
    for name, mask in masks.items():
        planner.read(name, mask)
        batch_stride, token_stride = planner.strides[name]
        strides[name] = disguised(batch_stride), token_stride
    batch, seqlen = mask.shape
    planner.scratch("tables", batch * (COUNTERS.value * (seqlen + 1) + counters), torch.int32)
    constants = TableTensors(**strides), seqlen, counters, SCAN
    options = {"num_warps": 8, "enable_fp_fusion": True}
    planner.launches.append(Launch(tables_kernel, batch, TableTensors, constants, options))
