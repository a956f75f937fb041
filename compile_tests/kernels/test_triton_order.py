"""Do the kernels that merge across programs give the same bits, whichever program ends last?"""

from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from compile_tests.support import interpreter
from compile_tests.support.backends import interpreted_with_small_tiles
from lfattn.kernels.triton import forward
from lfattn.tools.selftest import Case, Sample, compare

ORDERS = (range, lambda count: range(count)[::-1], interpreter.shuffled)
_ONE_HEAD = {"batch": 1, "key_heads": 1, "global_share": 0.05, "bias_reach": 3}
CASES = {
    "a table's bias, shared keys": Case(100, (3, 3), group=2, global_qkv=True, **_ONE_HEAD),
    "a content bias": Case(100, (3, 3), content_columns=4, **_ONE_HEAD),
    "two tiles of global tokens": Case(170, (1, 1), **_ONE_HEAD | {"global_share": 0.25}),
}


def run(sample, order):
    """Scratch starts as NaN, or a merge that came too early could find the last run's sums."""

    def allocator(device):
        return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype).fill_(
            torch.nan if dtype.is_floating_point else 1
        )

    with (
        interpreted_with_small_tiles(order),
        mock.patch("lfattn.kernels.triton.plan.allocator", allocator),
    ):
        return sample.run("triton")


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_any_order_gives_the_same_bits(case):
    sample = Sample(case)
    first, *others = (run(sample, order) for order in ORDERS)
    compare(sample, first)
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)


@triton.jit
def is_highest(split, config: tl.constexpr):
    return split.number == split.num_splits - 1


def test_a_merge_that_counts_on_the_order_is_caught(monkeypatch):
    monkeypatch.setattr(forward, "is_last", is_highest)
    sample = Sample(Case(100, (3, 3), 1, 1, global_share=0.05))
    compare(sample, run(sample, ORDERS[0]))
    with pytest.raises(AssertionError, match="errors over"):
        compare(sample, run(sample, ORDERS[1]))
