"""The op's cost for `torch.utils.flop_counter`.

Only shapes are known there, so this counts the band's scores. Global tokens add to the real work,
and padding and document borders take from it.
"""

from typing import Any

import torch

from lfattn.core.pattern import Pattern
from lfattn.core.schema import Arguments, BackwardArguments


def band_scores(pattern: Pattern, heads: int, length: int) -> int:
    """How many (head, query, key) triples of one example lie in the band."""
    if pattern.block > 1:
        return heads * _block_scores(pattern, length)
    right = 0 if pattern.causal else pattern.right

    def side(keys: int, dilation: int) -> int:
        diagonals = max(min(keys, (length - 1) // dilation), 0)
        return diagonals * length - dilation * diagonals * (diagonals + 1) // 2

    return sum(length + side(pattern.left, d) + side(right, d) for d in pattern.per_head(heads))


def _block_scores(pattern: Pattern, length: int) -> int:
    total = 0
    for start in range(0, length, pattern.block):
        rows = min(pattern.block, length - start)
        total += rows * min(pattern.left, start)
        if pattern.causal:
            total += rows * (rows + 1) // 2
        else:
            total += rows * min(rows + pattern.right, length - start)
    return total


def _products(arguments: Arguments, over_keys: int, over_values: int) -> int:
    call = arguments.call()
    batch, heads, length, head_dim = call.qkv.query.shape
    width = over_keys * head_dim + over_values * call.qkv.value.shape[3]
    return 2 * batch * band_scores(call.pattern, heads, length) * width


def _banded_product(
    a: Any, b: Any, left: int, right: int, mode: str, dilation: Any = (1,), **_: Any
) -> int:
    batch, heads, length, head_dim = b.shape
    return int(
        2 * batch * head_dim * band_scores(Pattern(left, right, tuple(dilation)), heads, length)
    )


def register() -> None:
    # This module imports Triton, which is why `lfattn` defers the call.
    from torch.utils.flop_counter import register_flop_formula

    ops = torch.ops.lfattn
    register_flop_formula(ops.sliding_window, get_raw=True)(
        lambda *args, out_val: _products(Arguments(*args), over_keys=1, over_values=1)
    )
    register_flop_formula(ops.diagonal_mm, get_raw=True)(_banded_product)
    # The backward computes the scores again, then four gradients.
    register_flop_formula(ops._sliding_window_backward, get_raw=True)(
        lambda *args, out_val: _products(
            BackwardArguments.parse(args).forward, over_keys=3, over_values=2
        )
    )
