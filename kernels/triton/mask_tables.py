"""One small kernel turns the token masks into tables, so that the host never reads them.

Each example has six int32 tables of N + 1 entries, then the counters of `split`.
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
KEYS = tl.constexpr(5)  # [i]: how many tokens that may be seen lie before position i
COUNTERS = tl.constexpr(6)

SCAN = 1024  # tokens in one step
MAX_SPANS = 32  # programs for each example. Each reads the masks up to its own tokens.


class TableTensors(NamedTuple):
    """Pointers, or for the masks their (disguised batch stride, token stride)."""

    attention_mask: Any = None
    global_attention_mask: Any = None
    segment_ids: Any = None
    key_mask: Any = None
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
def count_real(program, first, last, as_keys: tl.constexpr, config: tl.constexpr):
    return count_within(program, KEYS if as_keys and config.has_key_mask else REALS, first, last)


@triton.jit
def is_real(program, position, as_key: tl.constexpr, config: tl.constexpr):
    if config.has_padding:
        real = count_real(program, position, position, as_key, config) > 0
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


@triton.jit
def _flags(pointers, strides, batch, position, stop):
    """Whether each token before `stop` is real, may be seen, is global, and begins a document."""
    p, s, in_bounds = pointers, strides, position < stop
    real, chosen, begins = in_bounds, position < 0, position < 0
    if p.attention_mask is not None:
        real = _read(p.attention_mask, s.attention_mask, batch, position, in_bounds) != 0
    seen = real
    if p.key_mask is not None:
        seen = real & (_read(p.key_mask, s.key_mask, batch, position, in_bounds) != 0)
    if p.global_attention_mask is not None:
        marks = _read(p.global_attention_mask, s.global_attention_mask, batch, position, in_bounds)
        chosen = seen & (marks != 0)
    if p.segment_ids is not None:
        ids = _read(p.segment_ids, s.segment_ids, batch, position, in_bounds)
        has_previous = in_bounds & (position > 0)
        previous = _read(p.segment_ids, s.segment_ids, batch, position - 1, has_previous)
        begins = in_bounds & ((ids != previous) | (position == 0))
    return real, seen, chosen, begins


@triton.jit
def _counts_before(pointers, strides, batch, stop, step: tl.constexpr):
    """Each program counts for itself, which is quicker than waiting for the others."""
    reals = tl.zeros((step,), tl.int32)
    keys, globals_, documents = reals, reals, reals
    for start in range(0, stop, step):
        position = start + tl.arange(0, step)
        real, seen, chosen, begins = _flags(pointers, strides, batch, position, stop)
        reals += real.to(tl.int32)
        keys += seen.to(tl.int32)
        globals_ += chosen.to(tl.int32)
        documents += begins.to(tl.int32)
    return tl.sum(reals), tl.sum(keys), tl.sum(globals_), tl.sum(documents)


@triton.jit(do_not_specialize=["seqlen", "counters", "span"])
def tables_kernel(pointers, strides, seqlen, counters, span, scan: tl.constexpr):
    """A program fills in `span` tokens of one example."""
    spans = tl.cdiv(seqlen, span)
    batch, first = (tl.program_id(0) // spans).to(tl.int64), tl.program_id(0) % spans * span
    stop = tl.minimum(first + span, seqlen)
    tables = _example(pointers.tables, batch, seqlen, counters)
    pitch = seqlen.to(tl.int64) + 1
    offsets = tl.arange(0, scan)
    if first == 0:
        tl.store(tables + REALS * pitch, 0)
        tl.store(tables + KEYS * pitch, 0)
        tl.store(tables + GLOBALS * pitch, 0)
        for start in range(0, counters, scan):
            tl.store(tables + COUNTERS * pitch + start + offsets, 0, start + offsets < counters)

    reals, keys, globals_, documents = _counts_before(pointers, strides, batch, first, 4 * scan)
    for start in range(first, stop, scan):
        position = start + offsets
        in_bounds = position < stop
        real, seen, chosen, begins = _flags(pointers, strides, batch, position, stop)
        counts = reals + tl.cumsum(real.to(tl.int32))
        tl.store(tables + REALS * pitch + position + 1, counts, in_bounds)
        reals = tl.max(counts)
        if pointers.key_mask is not None:
            counts = keys + tl.cumsum(seen.to(tl.int32))
            tl.store(tables + KEYS * pitch + position + 1, counts, in_bounds)
            keys = tl.max(counts)
        if pointers.global_attention_mask is not None:
            counts = globals_ + tl.cumsum(chosen.to(tl.int32))
            tl.store(tables + GLOBALS * pitch + position + 1, counts, in_bounds)
            tl.store(tables + POSITIONS * pitch + counts - 1, position, chosen)
            globals_ = tl.max(counts)
        if pointers.segment_ids is not None:
            counts = documents + tl.cumsum(begins.to(tl.int32))
            tl.store(tables + DOCUMENT * pitch + position, counts - 1, in_bounds)
            tl.store(tables + STARTS * pitch + counts - 1, position, begins)
            documents = tl.max(counts)
    if stop == seqlen:
        tl.store(tables + STARTS * pitch + documents, seqlen)


def add_tables(planner: Planner, masks: dict[str, Tensor], counters: int) -> None:
    strides = {}
    for name, mask in masks.items():
        planner.read(name, mask)
        batch_stride, token_stride = planner.strides[name]
        strides[name] = disguised(batch_stride), token_stride
    batch, seqlen = mask.shape
    planner.scratch("tables", batch * (COUNTERS.value * (seqlen + 1) + counters), torch.int32)
    span = SCAN * -(-seqlen // (SCAN * MAX_SPANS))
    constants = TableTensors(**strides), seqlen, counters, span, SCAN
    options = {"num_warps": 8, "enable_fp_fusion": True}
    programs = batch * -(-seqlen // span)
    planner.launches.append(Launch(tables_kernel, programs, TableTensors, constants, options))
