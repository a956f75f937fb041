"""Is `chunks` right in each of its ways, with few launches and in linear memory?"""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lfattn
from compile_tests.support.efficient_attention import efficient_attention
from compile_tests.support.strategies import ALL_DTYPES, cases
from compile_tests.support.tools import backends_used, qkv
from lfattn.backends import chunks, verification
from lfattn.backends.common import fused
from lfattn.core import torch_private
from lfattn.core.call import QKV, Call, Masks, Upstream
from lfattn.core.pattern import Pattern
from lfattn.tools.selftest import Case, Sample, compare

FUSABLE = {"bias_reach": None, "softcap": None, "dropout_p": 0.0, "document_share": None}


@contextlib.contextmanager
def as_on_a_gpu(stand_in=contextlib.nullcontext):
    """With chunks so small that short inputs have many in a piece."""
    with (
        stand_in(),
        mock.patch.object(chunks, "has_small_cache", return_value=False),
        mock.patch.multiple(chunks, ROWS=8, FEWEST_ROWS=4),
    ):
        yield


WAYS = {
    "flash": lambda: mock.patch.object(fused, "has_matrix_units", return_value=True),
    "flash in float32": lambda: mock.patch.object(fused, "has_matrix_units", return_value=False),
    "efficient": lambda: as_on_a_gpu(efficient_attention),
}


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches, self.largest = 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not (func.is_view or "empty" in func.__name__ or "_unsafe_view" in func.__name__):
            self.launches += 1
            sizes = (x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
            self.largest = max([self.largest, *sizes])
        return result


@pytest.mark.parametrize("way", WAYS)
@settings(max_examples=settings().max_examples // 2)
@given(cases(ALL_DTYPES))
def test_fused_attention_matches_dense(way, case):
    sample = Sample(dataclasses.replace(case, through_lse=False, **FUSABLE))
    with WAYS[way](), mock.patch.object(fused, "attend", wraps=fused.attend) as attend:
        compare(sample, sample.run("chunks"))
    assert attend.called or not case.length or (way, case.dtype) == ("efficient", torch.float64)


@given(cases(ALL_DTYPES, content=True))
def test_products_of_many_chunks_matches_dense(case):
    sample = Sample(dataclasses.replace(case, window=tuple(x % 23 for x in case.window)))
    with as_on_a_gpu(), mock.patch.object(fused, "applies", return_value=False):
        compare(sample, sample.run("chunks"))


@pytest.mark.parametrize("way", WAYS)
def test_a_nan_is_not_swallowed(way):
    for which in range(3):
        inputs = qkv(dtype=torch.bfloat16)
        inputs[which][0, :, 9] = torch.nan
        with WAYS[way](), lfattn.use_backend("chunks"):
            assert lfattn.sliding_window(*inputs, 4)[0, :, 9].isnan().all()


@pytest.mark.parametrize("way", WAYS)
def test_an_infinite_global_key_leaves_no_row_finite_and_wrong(way):
    inputs, first = qkv(1, 1, 100), torch.arange(100)[None] == 0
    inputs[1][0, 0, 0, 0] = torch.inf
    found = {}
    for name in ("chunks", "dense"):
        with WAYS[way](), lfattn.use_backend(name):
            found[name] = lfattn.sliding_window(*inputs, 4, global_attention_mask=first)
    is_finite = found["chunks"].isfinite()
    torch.testing.assert_close(found["chunks"][is_finite], found["dense"][is_finite])


def test_rows_that_overlap():
    x = torch.randn(1, 1, 1000, dtype=torch.bfloat16).unfold(2, 32, 8)
    with WAYS["flash"](), lfattn.use_backend("chunks"):
        found, expected = (lfattn.sliding_window(y, y, y, 16) for y in (x, x.contiguous()))
    assert torch.equal(found, expected)


@pytest.mark.parametrize("fault", [None, "wrong", "raises"])
def test_torchs_gpu_kernel_is_used_only_if_its_trial_passes(fault, monkeypatch, tmp_path, recwarn):
    monkeypatch.setenv("LFATTN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(verification, "_known", {})
    monkeypatch.setattr(chunks, "_distrusted", set())
    sample, calls = Sample(Case(100, (5, 5))), []
    with efficient_attention(tries=True):
        right = torch_private.efficient_forward

        def forward(query, *others, **options):
            calls.append(query.shape)
            if fault == "raises":
                raise RuntimeError("no kernel found to launch")
            return right(query * (2 if fault else 1), *others, **options)

        with mock.patch.object(torch_private, "efficient_forward", forward):
            compare(sample, sample.run("chunks"))
            calls.clear()
            compare(sample, sample.run("chunks"))
    assert bool(calls) == (fault is None)
    assert sum("fused attention" in str(x.message) for x in recwarn) == (fault is not None)


@pytest.mark.parametrize("way", ["flash", "efficient"])
def test_a_layer_takes_few_launches(way):
    position = torch.arange(4096)[None]
    masks = Masks(position < 4090, position < 8)
    call = Call(QKV(*qkv(1, 12, 4096, 8, dtype=torch.bfloat16)), Pattern(256, 256), masks)

    def kernel(query, *_, **__):
        """One launch, with results laid out as the real one's."""
        return query.clone(), torch.empty(len(query), query.shape[2], query.shape[1] + 32)

    with efficient_attention() if way == "efficient" else WAYS[way]():
        with mock.patch.object(torch_private, "efficient_forward", kernel), Watch() as watch:
            chunks.forward(call)
    assert watch.launches < 100


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_memory_is_linear_under_a_wide_window_with_many_global_tokens(softcap):
    length = 6000
    masks = Masks(global_attention_mask=torch.arange(length)[None] % 2 == 0)
    call = Call(QKV(*qkv(1, 1, length, 4)), Pattern(4000, 4000), masks, softcap=softcap)
    with Watch() as watch:
        result = chunks.forward(call)
        chunks.backward(call, Upstream(result, result.out, None, False))
    assert 0 < watch.largest <= (1024 * length if softcap is None else 30 * length)


@pytest.mark.sweep
def test_auto_keeps_to_tvm():
    with WAYS["flash"](), backends_used() as used:
        large = qkv(1, 12, 600, 64, dtype=torch.bfloat16, requires_grad=True)
        lfattn.sliding_window(*large, 512).sum().backward()
    assert used == ["tvm", "tvm"]
