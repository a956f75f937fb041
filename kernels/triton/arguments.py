"""The kernels' arguments, and how a program finds its work in them.

Each kernel takes (pointers, problem, config), and only the first changes between equal calls. No
field may be named `values` or `type`: Triton's tuples have attributes of those names.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl


class Config(NamedTuple):
    """All that is fixed when a kernel is compiled. Triton's JIT hooks write it out as JSON."""

    head_dim: int
    head_dim_v: int
    padded_head_dim: int  # rounded up to powers of two
    padded_head_dim_v: int
    precision: str
    is_gfx9: bool
    has_long_heads: bool  # offsets within a head need 64 bits
    is_causal: bool
    is_dilated: bool
    has_blocks: bool
    has_padding: bool
    has_key_mask: bool
    has_globals: bool
    has_global_qkv: bool  # global rows have their own query, key and value
    has_documents: bool
    has_content: bool  # a `ContentBias`
    has_softcap: bool
    has_dropout: bool
    scale_in_exp: bool  # the scale is positive and nothing follows it, so it can ride in the exp
    tile_m: int
    tile_n: int
    tile_global: int
    partial_dim: int  # numbers that a split leaves for each row


class Tensors(NamedTuple):
    """A pointer for each tensor, or its `Strides`. None for those that a launch goes without."""

    # (B, H, N, D), with a last stride of 1
    query: Any = None
    key: Any = None
    value: Any = None
    global_query: Any = None
    global_key: Any = None
    global_value: Any = None
    out: Any = None
    grad_out: Any = None
    grad_query: Any = None
    grad_key: Any = None
    grad_value: Any = None
    grad_global_query: Any = None
    grad_global_key: Any = None
    grad_global_value: Any = None
    # (B, H, N, C). Only the gradients' last stride is always 1.
    bias_by_query: Any = None
    bias_by_key: Any = None
    grad_bias_by_query: Any = None
    grad_bias_by_key: Any = None
    # Contiguous, so they have no `Strides`
    lse: Any = None
    grad_lse: Any = None
    bias: Any = None
    seed: Any = None
    tables: Any = None  # of `tables`
    partials: Any = None  # of `split`
    statistics: Any = None  # of `backward_query`
    bias_bins: Any = None  # of `bias_gradient`
    bucket_table: Any = None  # of `content_bias`, as is the next
    content_partials: Any = None


STRIDED = Tensors._fields[: Tensors._fields.index("lse")]


class Strides(NamedTuple):
    batch: Any
    head: Any
    token: Any
    column: Any
    is_doubled: Any = None  # or 1, for the first three

    @staticmethod
    def of(strides: tuple[int, ...]) -> "Strides":
        """Triton learns of an int only whether 16 divides it, and else loads element by element.

        Multiples of 8, as at head size 72, allow its widest loads too. So those travel doubled.
        """
        batch, head, token, column = strides
        if math.gcd(16, batch, head, token) == 8:
            return Strides(2 * batch, 2 * head, 2 * token, column, 1)
        return Strides(batch, head, token, column)


class Sizes(NamedTuple):
    seqlen: Any
    num_heads: Any
    group_size: Any  # query heads for each key head
    window_left: Any
    window_right: Any
    block: Any
    bias_reach: Any
    bucket_reach: Any  # a `ContentBias`'s R and C
    num_columns: Any
    threshold_high: Any  # dropout's threshold, in two halves
    threshold_low: Any
    first_example: Any
    first_head: Any
    first_token: Any
    max_splits: Any  # programs for the global tokens, for each head
    num_tiles: Any  # programs for the band, for each head


class Problem(NamedTuple):
    strides: Tensors
    sizes: Sizes  # disguised, as is `dilation`
    dilation: tuple[Any, ...]  # one for all heads, or one for each
    heads_per_program: Any  # Triton makes a constant of 1, which removes the loops over it
    scale: Any
    softcap: Any
    dropout_scale: Any


class Program(NamedTuple):
    """Where a program works."""

    pointers: Any
    problem: Any
    sizes: Any
    batch: Any  # int64
    head: Any  # a query head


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
        undisguised(n.bucket_reach),
        undisguised(n.num_columns),
        undisguised(n.threshold_high),
        undisguised(n.threshold_low),
        undisguised(n.first_example),
        undisguised(n.first_head),
        undisguised(n.first_token),
        undisguised(n.max_splits),
        undisguised(n.num_tiles),
    )


@triton.jit
def locate(problem):
    """(sizes, batch, first head, index). A head's splits come just before its band's tiles in
    `index`, so that both find its keys in the L2 cache."""
    n = _plain_sizes(problem.sizes)
    per_head = n.max_splits + n.num_tiles
    batch_head = tl.program_id(0) // per_head * problem.heads_per_program
    batch = (batch_head // n.num_heads).to(tl.int64)
    return n, batch, batch_head % n.num_heads, tl.program_id(0) % per_head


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
