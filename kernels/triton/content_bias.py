"""`ContentBias`: its table of buckets, its terms of the scores, and its gradient.

A row of either gradient belongs to the program that has that token as a row. Within a step no two
additions go to one address, and a barrier parts the steps. So sums have one order, and repeat.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from lfattn.core.call import ContentBias
from lfattn.kernels.triton.direct import Launch
from lfattn.kernels.triton.mask_tables import is_global
from lfattn.kernels.triton.memory import head_of
from lfattn.kernels.triton.plan import Planner
from lfattn.kernels.triton.split import finish_stores

SCAN = 1024  # buckets in one step
CHUNK = tl.constexpr(32)  # columns of a split's gradient in one step


class BucketTensors(NamedTuple):
    bias_buckets: Any
    bucket_table: Any  # the buckets in int32, and then whether they are monotonic


class Target(NamedTuple):
    """Where a program adds up its rows' gradients."""

    rows: Any  # (tile_m,) pointers to each row's column 0
    wanted: Any  # (tile_m,)


@triton.jit(debug=True, do_not_specialize=["size", "num_columns"])  # only `debug` keeps asserts
def buckets_kernel(pointers, size, num_columns, scan: tl.constexpr):
    rises, falls = 0, 0
    for start in range(0, size, scan):
        index = start + tl.arange(0, scan)
        bucket = tl.load(pointers.bias_buckets + tl.minimum(index, size - 1))
        following = tl.load(pointers.bias_buckets + tl.minimum(index + 1, size - 1))
        tl.device_assert(
            (bucket >= 0) & (bucket < num_columns),
            "lfattn: ContentBias.buckets is outside the C columns of by_query. Clamp it to 0..C-1.",
        )
        clamped = tl.minimum(tl.maximum(bucket, 0), num_columns - 1)
        tl.store(pointers.bucket_table + index, clamped.to(tl.int32), index < size)
        rises |= tl.max((following > bucket).to(tl.int32))
        falls |= tl.max((following < bucket).to(tl.int32))
    tl.store(pointers.bucket_table + size, 1 - (rises & falls))


def add_content(planner: Planner, content: ContentBias) -> None:
    """The buckets are checked on the device, so that the host need not wait to read them."""
    by_query, by_key, buckets = content
    planner.read("bias_by_query", by_query)
    planner.read("bias_by_key", by_key)
    planner.read("bias_buckets", buckets, buckets.is_contiguous())
    planner.scratch("bucket_table", len(buckets) + 1, torch.int32)
    constants = len(buckets), by_query.shape[3], SCAN
    options = {"num_warps": 4, "enable_fp_fusion": True}
    planner.launches.append(Launch(buckets_kernel, 1, BucketTensors, constants, options))


@triton.jit
def _columns(program, i, j):
    reach = program.sizes.bucket_reach
    offset = tl.minimum(tl.maximum(j - i, -reach), reach)
    return tl.load(program.pointers.bucket_table + reach + offset)


@triton.jit
def _rows(program, pointer, strides, position):
    head = head_of(pointer, strides, program.batch, program.head)
    return head.pointer + position.to(tl.int64) * head.token_stride


@triton.jit
def terms(program, i, j):
    p, s = program.pointers, program.problem.strides
    column = _columns(program, i, j).to(tl.int64)
    by_query = _rows(program, p.bias_by_query, s.bias_by_query, i) + column * s.bias_by_query.column
    by_key = _rows(program, p.bias_by_key, s.bias_by_key, j) + column * s.bias_by_key.column
    return tl.load(by_query).to(tl.float32) + tl.load(by_key).to(tl.float32)


@triton.jit
def _gradient_rows(program, rows, transposed: tl.constexpr):
    p, s = program.pointers, program.problem.strides
    if transposed:
        pointers = _rows(program, p.grad_bias_by_key, s.grad_bias_by_key, rows.position)
    else:
        pointers = _rows(program, p.grad_bias_by_query, s.grad_bias_by_query, rows.position)
    return pointers


@triton.jit
def band_target(program, rows, transposed: tl.constexpr, config: tl.constexpr):
    """The gradient itself, which starts as zeros. Global tokens are left to their splits."""
    if config.has_content:
        wanted = rows.valid & ~is_global(program, rows.position, config)
        target = Target(_gradient_rows(program, rows, transposed), wanted)
    else:
        target = Target(0, 0)  # a Triton function can't return None
    return target


@triton.jit
def _slot_rows(program, slot, config: tl.constexpr):
    row = slot * config.tile_m + tl.arange(0, config.tile_m)
    return program.pointers.content_partials + row * program.sizes.num_columns


@triton.jit
def split_target(program, split, rows, config: tl.constexpr):
    """The split's own slot, set to zeros."""
    if config.has_content:
        target = Target(_slot_rows(program, split.first_slot + split.number, config), rows.valid)
        for start in range(0, program.sizes.num_columns, CHUNK):
            column = start + tl.arange(0, CHUNK)[None, :]
            mask = rows.valid[:, None] & (column < program.sizes.num_columns)
            tl.store(target.rows[:, None] + column, 0.0, mask)
        finish_stores(config)
    else:
        target = Target(0, 0)  # a Triton function can't return None
    return target


@triton.jit
def combine(program, split, rows, transposed: tl.constexpr, config: tl.constexpr):
    """For the last split of a tile: the sum of the slots, in order, is the gradient."""
    gradient = _gradient_rows(program, rows, transposed)
    for start in range(0, program.sizes.num_columns, CHUNK):
        column = start + tl.arange(0, CHUNK)[None, :]
        mask = rows.valid[:, None] & (column < program.sizes.num_columns)
        acc = tl.zeros(mask.shape, tl.float32)
        for number in range(split.num_splits):
            slot = _slot_rows(program, split.first_slot + number, config)
            acc += tl.load(slot[:, None] + column, mask, 0.0, volatile=True)
        tl.store(gradient[:, None] + column, acc, mask)
    tl.debug_barrier()  # the next tile zeroes a slot, which another warp may still be reading


@triton.constexpr_function
def _log2(x):
    return x.bit_length() - 1


@triton.jit
def add_tile(program, target, grads, i, j):
    """`grads` is (tile_m, tile_n). Along a row the offset `j - i` only rises, or only falls."""
    tile_n: tl.constexpr = grads.shape[1]
    column = _columns(program, i, j)
    index = tl.broadcast_to(tl.arange(0, tile_n)[None, :], grads.shape)
    addresses, wanted = target.rows[:, None] + column, target.wanted[:, None]
    if tl.load(program.pointers.bucket_table + 2 * program.sizes.bucket_reach + 1) != 0:
        # Monotonic buckets, as DeBERTa's are, put equal columns side by side. A scan leaves each
        # run's sum in its last place.
        sums = grads
        for power in tl.static_range(_log2(tile_n)):
            earlier = tl.maximum(index - (1 << power), 0)
            same = (index >= (1 << power)) & (tl.gather(column, earlier, 1) == column)
            sums += tl.where(same, tl.gather(sums, earlier, 1), 0.0)
        following = tl.gather(column, tl.minimum(index + 1, tile_n - 1), 1)
        last = (following != column) | (index == tile_n - 1)
        tl.atomic_add(addresses, sums, wanted & last & (sums != 0), sem="relaxed")
        tl.debug_barrier()
    else:
        for turn in range(tile_n):
            tl.atomic_add(addresses, grads, wanted & (index == turn) & (grads != 0), sem="relaxed")
            tl.debug_barrier()
