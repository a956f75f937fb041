"""Is a `ContentBias` right in the Triton kernels, with sums that have one order on a real GPU?"""

import dataclasses
import math
from unittest import mock

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

import lfattn
from compile_tests.support import compiler
from compile_tests.support.backends import interpreted_with_small_tiles
from compile_tests.support.interpreter import Builder, interpreted
from compile_tests.support.tools import qkv
from lfattn.kernels.triton import content_bias
from lfattn.tools.selftest import Case, Sample, compare

CASE = Case(90, (20, 9), 1, 1, global_share=0.06, bias_reach=14, content_columns=40, seed=2)


class Additions:
    """Fails on two float atomics to one address that neither a barrier nor a launch puts in order.

    The interpreter would run them in order, and a GPU need not.
    """

    def __init__(self):
        self.count, self._since_barrier, self._owners = 0, set(), {}

    def patches(self):
        atomic = Builder.create_atomic_rmw

        def add(builder, operation, pointers, values, mask, *rest):
            if values.data.dtype == np.float32:
                for address in pointers.data[mask.data.astype(bool)].tolist():
                    assert address not in self._since_barrier
                    assert self._owners.setdefault(address, builder.grid_idx) == builder.grid_idx
                    self._since_barrier.add(address)
                    self.count += 1
            return atomic(builder, operation, pointers, values, mask, *rest)

        def launch(builder, *grid):
            self._owners.clear()
            builder.grid_dim = grid

        return mock.patch.multiple(
            Builder,
            create_atomic_rmw=add,
            create_barrier=lambda builder: self._since_barrier.clear(),
            set_grid_dim=launch,
        )


@pytest.mark.parametrize(
    "order, change",
    [
        ("falling", {"padding_share": 0.05, "dropout_p": 0.1, "dtype": torch.bfloat16}),
        ("rising", {"global_qkv": True, "group": 2, "dilation": (1, 2), "layouts": ("columns",)}),
        ("falling", {"global_share": 0.9, "length": 40}),
        ("any", {"global_qkv": True, "length": 50}),
    ],
)
def test_gradients_are_right_and_their_additions_ordered(order, change):
    sample, additions = Sample(dataclasses.replace(CASE, **change)), Additions()
    if order != "any":
        sample.buckets = sample.buckets.sort(descending=order == "falling").values
    with interpreted_with_small_tiles(), additions.patches():
        found = sample.run("triton")
    compare(sample, found)
    assert additions.count > 100


def test_nan_at_padding_stays_out_of_a_plain_bias_beside_it():
    real = torch.arange(20)[None] < 15
    sides = [x.where(real[..., None], math.nan) for x in qkv(1, 1, size=3)[:2]]
    content = dict(zip(("bias_by_query", "bias_by_key"), sides, strict=True))
    inputs, bias, grads = qkv(1, 1), torch.randn(1, 5, requires_grad=True), []
    options = {"attention_mask": real, "bias": bias, "bias_buckets": torch.arange(3), **content}
    for name in ("triton", "dense"):
        with interpreted(), lfattn.use_backend(name):
            out, _ = torch.ops.lfattn.sliding_window(*inputs, 3, 3, **options)
            grads.append(torch.autograd.grad(out.sum(), bias))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("bad", [-1, 3, 2**32])
def test_the_kernel_asserts_on_a_bucket_outside_the_columns(bad):
    def table_of(*buckets):
        table = torch.empty(4, dtype=torch.int32)
        pointers = content_bias.BucketTensors(torch.tensor(buckets), table)
        content_bias.buckets_kernel[(1,)](pointers, 3, 3, 2)
        return table.tolist()

    builder = interpreter.interpreter_builder
    with interpreted():
        with mock.patch.object(
            builder, "options", dataclasses.replace(builder.options, debug=True)
        ):
            assert table_of(2, 2, 0) == [2, 2, 0, 1]
            assert table_of(0, 2, 1) == [0, 2, 1, 0]
            with pytest.raises(Exception, match="buckets is outside"):
                table_of(0, 1, bad)


def test_the_interpreter_refuses_bad_buckets_on_a_repeated_call_too():
    inputs, sides = qkv(1, 1), qkv(1, 1, size=3)[:2]
    with interpreted(), lfattn.use_backend("triton"):
        lfattn.sliding_window(*inputs, 4, bias=lfattn.ContentBias(*sides, torch.arange(3)))
        with pytest.raises(ValueError, match="buckets goes from 1 to 3"):
            lfattn.sliding_window(*inputs, 4, bias=lfattn.ContentBias(*sides, torch.arange(1, 4)))


@pytest.mark.sweep
def test_it_compiles_with_its_assert_and_without_spills():
    with compiler.compile_only(90) as kernels:
        Sample(compiler.variant("deberta", torch.bfloat16, 64)).run("triton")
    assert "__assertfail" in kernels.pop("buckets_kernel")[0].asm["ptx"]
    for name in ("forward_kernel", "query_kernel", "key_kernel"):
        report = compiler.report(kernels[name][0])
        assert report.matrix_instructions > 0
        assert report.spilled == 0
    for name in ("query_kernel", "key_kernel"):  # or the next tile may zero a slot being read
        assert "barrier" in kernels[name][0].asm["ttir"].rpartition("isVolatile = true")[2]
