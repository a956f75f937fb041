"""The kernels' arguments, and how a program finds its work in them.

No field may be named `values` or `type`: Triton's tuples have attributes of those names.
"""

import dataclasses
from typing import Any, NamedTuple

import triton
import triton.language as tl


@dataclasses.dataclass(frozen=True)
class Config:
    """All that is fixed when a kernel is compiled."""

    head_dim: int
    head_dim_v: int
    padded_head_dim: int  # rounded up to powers of two
    padded_head_dim_v: int
    tile_m: int
    tile_n: int
    tile_global: int  # global tokens in one step
    precision: str
    is_causal: bool
    is_dilated: bool
    has_blocks: bool
    has_padding: bool
    has_globals: bool
    has_global_qkv: bool  # global rows have their own query, key and value
    has_documents: bool
    has_bias: bool
    has_softcap: bool
    has_dropout: bool
    scale_in_exp: bool  # the scale is positive and nothing follows it, so it can ride in the exp


class View(NamedTuple):
    """A (B, H, N, D) tensor whose last stride is 1."""

    pointer: Any
    batch_stride: Any
    head_stride: Any
    token_stride: Any


class Views(NamedTuple):
    query: Any
    key: Any
    value: Any


class Sizes(NamedTuple):
    seqlen: Any
    num_heads: Any
    group_size: Any  # query heads for each key head
    window_left: Any
    window_right: Any
    block: Any
    bias_reach: Any
    num_tiles: Any  # programs for the band, for each head
    max_splits: Any  # programs for the global tokens, for each head
    threshold_high: Any  # dropout's threshold, in two halves
    threshold_low: Any
    first_example: Any
    first_head: Any


class Problem(NamedTuple):
    qkv: Any
    global_qkv: Any
    sizes: Any
    dilation: Any  # a tuple: one for all heads, or one for each
    tables: Any
    bias: Any
    seed: Any
    scale: Any
    softcap: Any
    dropout_scale: Any


def disguised(x: int) -> int:
    """Triton compiles anew for ints that are 1 or multiples of 16, and in tuples can't be told
    not to. Sizes travel as odd numbers from 3 up, so that no size causes a compile."""
    return 2 * x + 3


@triton.jit
def undisguised(x):
    return (x >> 1) - 1


@triton.jit
def _plain_sizes(n):
    return Sizes(
        undisguised(n.seqlen),
        undisguised(n.num_heads),
        undisguised(n.group_size),
        undisguised(n.window_left),
        undisguised(n.window_right),
        undisguised(n.block),
        undisguised(n.bias_reach),
        undisguised(n.num_tiles),
        undisguised(n.max_splits),
        undisguised(n.threshold_high),
        undisguised(n.threshold_low),
        undisguised(n.first_example),
        undisguised(n.first_head),
    )


@triton.jit
def dilation_of(program, config: tl.constexpr):
    dilation = 1  # a constant, which takes the divisions out of the loop's bounds
    if config.is_dilated:
        by_head = program.problem.dilation
        dilation = by_head[0]
        for head in tl.static_range(1, len(by_head)):
            dilation = tl.where(program.head == head, by_head[head], dilation)
        dilation = undisguised(dilation)
    return dilation


class Program(NamedTuple):
    """Where a program works."""

    problem: Any
    sizes: Any
    batch: Any  # int64
    head: Any  # a query head


@triton.jit
def locate(sizes):
    """The plain sizes, this program's (example, head) pair, and its index there."""
    n = _plain_sizes(sizes)
    return (
        n,
        tl.program_id(0) // (n.max_splits + n.num_tiles),
        tl.program_id(0) % (n.max_splits + n.num_tiles),
    )
