"""On CPUs with matrix units, is `chunks` right through them, and does `auto` keep to `tvm`?"""

import dataclasses

import pytest
import torch
from hypothesis import given, settings

import lfattn
from compile_tests.support.strategies import cases
from compile_tests.support.tools import backends_used, qkv
from lfattn.backends.common import native_half
from lfattn.tools.selftest import Sample, compare


@pytest.fixture(autouse=True)
def _matrix_units(monkeypatch):
    monkeypatch.setattr(native_half, "has_matrix_units", lambda dtype: True)


@settings(max_examples=settings().max_examples // 2)
@given(cases((torch.bfloat16, torch.float16)))
def test_matches_dense(case):
    plain = {"bias_reach": None, "softcap": None, "dropout_p": 0.0, "value_size": case.size}
    sample = Sample(dataclasses.replace(case, **plain))
    compare(sample, sample.run("chunks"))


def test_a_nan_is_not_swallowed():
    for which in range(3):
        inputs = qkv(dtype=torch.bfloat16)
        inputs[which][0, :, 9] = torch.nan
        with lfattn.use_backend("chunks"):
            assert lfattn.sliding_window(*inputs, 4)[0, :, 9].isnan().all()


@pytest.mark.sweep
def test_auto_keeps_to_tvm():
    with backends_used() as used:
        large = qkv(1, 12, 600, 64, dtype=torch.bfloat16, requires_grad=True)
        lfattn.sliding_window(*large, 512).sum().backward()
    assert used == ["tvm", "tvm"]
