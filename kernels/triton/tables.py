"""One small kernel turns the token masks into tables, so that the host never reads them.

Each example has five int32 tables of N + 1 entries, then the counters of `split`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lfattn.call import Masks
from lfattn.kernels.triton.arguments import disguised, undisguised

REALS = tl.constexpr(0)  # [i]: how many real tokens lie before position i
GLOBALS = tl.constexpr(1)  # [i]: how many global tokens lie before position i
POSITIONS = tl.constexpr(2)  # [r]: where the r-th global token lies
DOCUMENT = tl.constexpr(3)  # [i]: the number of position i's document
STARTS = tl.constexpr(4)  # [d]: where document d starts; N for the one after the last
COUNTERS = tl.constexpr(5)

SCAN = 4096  # tokens in one step


@triton.jit
def _example(tables, batch, seqlen, counters):
    return tables + batch * (COUNTERS * (seqlen.to(tl.int64) + 1) + counters)


@triton.jit
def table(program, which: tl.constexpr):
    n = program.sizes
    example = _example(program.problem.tables, program.batch, n.seqlen, n.num_heads * n.max_splits)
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
def _read(mask, batch, position, wanted):
    pointer, batch_stride, token_stride = mask
    offset = batch * undisguised(batch_stride) + position.to(tl.int64) * token_stride
    return tl.load(pointer + offset, wanted, 0)


@triton.jit(do_not_specialize=["length", "counters"])
def tables_kernel(
    tables, real_mask, global_mask, segment_ids, seqlen, counters, scan: tl.constexpr
):
    batch = tl.program_id(0).to(tl.int64)
    tables = _example(tables, batch, seqlen, counters)
    pitch = seqlen.to(tl.int64) + 1
    offsets = tl.arange(0, scan)
    for start in range(0, counters, scan):
        tl.store(tables + COUNTERS * pitch + start + offsets, 0, start + offsets < counters)

    reals, globals_, documents = 0, 0, 0
    for start in range(0, seqlen, scan):
        position = start + offsets
        in_bounds = position < seqlen
        real = in_bounds
        if real_mask is not None:
            real = _read(real_mask, batch, position, in_bounds) != 0
        counts = reals + tl.cumsum(real.to(tl.int32))
        tl.store(tables + REALS * pitch + position + 1, counts, in_bounds)
        reals = tl.max(counts)
        if global_mask is not None:
            chosen = real & (_read(global_mask, batch, position, in_bounds) != 0)
            counts = globals_ + tl.cumsum(chosen.to(tl.int32))
            tl.store(tables + GLOBALS * pitch + position + 1, counts, in_bounds)
            tl.store(tables + POSITIONS * pitch + counts - 1, position, chosen)
            globals_ = tl.max(counts)
        if segment_ids is not None:
            previous = _read(segment_ids, batch, position - 1, in_bounds & (position > 0))
            changes = _read(segment_ids, batch, position, in_bounds) != previous
            begins = in_bounds & (changes | (position == 0))
            counts = documents + tl.cumsum(begins.to(tl.int32))
            tl.store(tables + DOCUMENT * pitch + position, counts - 1, in_bounds)
            tl.store(tables + STARTS * pitch + counts - 1, position, begins)
            documents = tl.max(counts)
    tl.store(tables + REALS * pitch, 0)
    tl.store(tables + GLOBALS * pitch, 0)
    tl.store(tables + STARTS * pitch + documents, seqlen)


def build_tables(masks: Masks, counters: int) -> Tensor | None:
    like = next((mask for mask in masks if mask is not None), None)
    if like is None:
        return None
    batch, seqlen = like.shape
    tables = like.new_empty(batch, COUNTERS.value * (seqlen + 1) + counters, dtype=torch.int32)
    views = (None if x is None else (x, disguised(x.stride(0)), x.stride(1)) for x in masks)
    tables_kernel[(batch,)](
        tables, *views, seqlen, counters, SCAN, num_warps=8, enable_fp_fusion=True
    )
    return tables
