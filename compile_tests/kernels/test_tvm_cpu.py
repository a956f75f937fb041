"""Are the CPU kernels right for every instruction set and thread count?"""

import dataclasses
import math
import re
from pathlib import Path

import pytest
import torch

import lfattn
from compile_tests.semantics.test_properties import EVERYTHING
from compile_tests.support.tools import qkv
from lfattn.kernels.tvm import toolchain
from lfattn.kernels.tvm.cpu import library, pages, threads
from lfattn.kernels.tvm.cpu.interface import RegisterTile, Variant
from lfattn.tools.selftest import TOLERANCE, Case, Sample, compare, errors


@pytest.mark.sweep
@pytest.mark.parametrize("level", library.PROCESSORS)
def test_every_register_tile_is_right(monkeypatch, level):
    # LLVM splits vectors that are too wide for this CPU, so any shape runs here.
    here = library.PROCESSORS[library.host()]
    name = f"{level}-on-host"
    monkeypatch.setitem(
        library.PROCESSORS,
        name,
        here._replace(register_tile=library.PROCESSORS[level].register_tile),
    )
    monkeypatch.setattr(library, "host", lambda: name)
    case = dataclasses.replace(EVERYTHING, length=700, size=21, value_size=40)
    for content_columns in (None, 19) if level in ("avx512", "neon") else (None,):
        sample = Sample(dataclasses.replace(case, content_columns=content_columns))
        compare(sample, sample.run("tvm"))


@pytest.mark.parametrize(
    "tile, dot, need",
    [
        ((16, 3, 6), False, "rows that divide 8"),
        ((16, 2, 12), False, "rows that divide 8"),
        ((16, 4, 4), False, "a tile_m that divides"),
        ((16, 1, 8), False, "at least two vectors"),
        ((6, 2, 4), False, "4, 8 or 16 lanes"),
        ((16, 3, 8), True, "an even number of vectors"),
    ],
)
def test_a_register_tile_that_would_be_wrong_is_refused(tile, dot, need):
    builder = toolchain.import_generator("lfattn.kernels.tvm.cpu.build")
    variant = Variant("forward", "bfloat16", RegisterTile(*tile), bfloat16_dot=dot)
    with pytest.raises(ValueError, match=need):
        builder.build(variant, dict(library.PROCESSORS["avx512"].target))


@pytest.mark.sweep_after_first
@pytest.mark.parametrize(
    "level, triple, instruction",
    [
        ("avx512", "x86_64-linux-gnu", r"vfmadd\d+ps.*zmm"),
        ("avx2", "x86_64-linux-gnu", r"vfmadd\d+ps.*ymm"),
        ("neon", "aarch64-linux-gnu", r"fmla\s+v\d+\.4s"),
    ],
)
def test_every_instruction_set_gets_vector_code(level, triple, instruction):
    target, tile = library.PROCESSORS[level]
    builder = toolchain.import_generator("lfattn.kernels.tvm.cpu.build")
    module = builder.build(
        Variant("forward", "float16", tile, "bfloat16"), dict(target, mtriple=triple)
    )
    assert len(re.findall(instruction, module.inspect_source("asm"))) >= tile.rows * tile.vectors


def test_bfloat16_pairs_compile_to_dot_products(monkeypatch):
    monkeypatch.setattr(library, "host", lambda: "avx512")
    monkeypatch.setattr(library, "has_bfloat16_dot", lambda: True)
    target, tile = library.PROCESSORS["avx512"].target, library.register_tile(torch.bfloat16)
    builder = toolchain.import_generator("lfattn.kernels.tvm.cpu.build")
    variant = Variant("forward", "bfloat16", tile, bfloat16_dot=True)
    module = builder.build(variant, dict(target, mtriple="x86_64-linux-gnu"))
    assert module.inspect_source("asm").count("vdpbf16ps") >= tile.rows * tile.vectors


@pytest.mark.parametrize("dot", {False, library.has_bfloat16_dot()})
def test_bfloat16_is_right_and_repeats_with_and_without_dot_products(monkeypatch, dot):
    monkeypatch.setattr(library, "has_bfloat16_dot", lambda: dot)
    monkeypatch.setattr(library, "_loaded", {})
    torch.set_num_threads(3)
    odd = {"length": 801, "size": 21, "value_size": 41, "window": (151, 98)}
    sample = Sample(dataclasses.replace(EVERYTHING, dtype=torch.bfloat16, **odd))
    first, second = sample.run("tvm"), sample.run("tvm")
    compare(sample, first)
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_padding_has_no_gradient_beside_a_real_nan():
    query, key, value = qkv(length=40)
    query[:, :, 28] = math.nan
    leaves = [x.requires_grad_() for x in (key, value)]
    real = (torch.arange(40) < 29).expand(len(query), -1)
    out = lfattn.sliding_window(query, *leaves, 8, attention_mask=real)
    for grad in torch.autograd.grad(out.sum(), leaves):
        assert grad[:, :, 28].isnan().all()
        assert not grad[:, :, 29:].any()


def test_a_row_whose_every_score_is_the_least_float():
    query, key, value = qkv()
    bias = torch.full((query.shape[1], 1), torch.finfo(torch.float32).min)
    out = lfattn.sliding_window(query, key, value, (0, 0), bias=bias)
    torch.testing.assert_close(out, value)


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("count", [3, 1, 8])
@pytest.mark.parametrize("content_columns", [None, 7])
def test_any_thread_count(count, content_columns):
    torch.set_num_threads(count)
    change = {"length": 1500, "batch": 1, "key_heads": 1, "dilation": (1, 2), "window": (200, 150)}
    change["content_columns"] = content_columns
    sample = Sample(dataclasses.replace(EVERYTHING, size=32, document_share=0.002, **change))
    compare(sample, sample.run("tvm"))


@pytest.mark.parametrize("content_columns", [None, 7])
def test_a_head_longer_than_one_section(content_columns):
    torch.set_num_threads(1)
    case = Case(9000, (70, 40), 1, 1, 2, dilation=(1, 3), global_share=0.001, bias_reach=5)
    case = dataclasses.replace(case, content_columns=content_columns)
    # Too long for `dense`, so `chunks` in float64 is the reference.
    expected = Sample(dataclasses.replace(case, dtype=torch.float64)).run("chunks")
    assert max(errors(Sample(case).run("tvm"), expected).values()) < TOLERANCE[case.dtype]


def test_content_gradients_repeat_bit_for_bit_on_many_threads():
    torch.set_num_threads(4)
    case = dataclasses.replace(EVERYTHING, length=3000, window=(99, 99), content_columns=3)
    first, second = Sample(case).run("tvm"), Sample(case).run("tvm")
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_content_bias_keeps_its_own_dtype_and_strides(dtype):
    def results(backend):
        bias = lfattn.ContentBias(by_query, by_key.expand(-1, 2, -1, -1), buckets[::2])
        with lfattn.use_backend(backend):
            out = lfattn.sliding_window(*inputs, 40, bias=bias)
            return out, *torch.autograd.grad(out.square().sum(), (*inputs, by_query, by_key))

    inputs, buckets = qkv(length=70, requires_grad=True), torch.randint(1, 21, (61,))
    by_query, by_key = (
        torch.randn(2, 2, 21, 70, dtype=dtype).mT,
        torch.randn(2, 1, 70, 21).to(dtype),
    )
    by_query[..., 0], by_key[..., 1] = math.nan, -math.inf  # never looked up, and a mask
    by_query.requires_grad_(), by_key.requires_grad_()
    for found, expected in zip(results("tvm"), results("dense"), strict=True):
        assert found.dtype == expected.dtype
        tolerance = TOLERANCE[dtype if found.dtype == torch.bfloat16 else torch.float32]
        assert (found - expected).abs().max() <= tolerance * expected.abs().max()


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages"
)
def test_huge_pages_are_asked_for():
    x = pages.prefer_huge(torch.empty(pages.SMALLEST, dtype=torch.uint8))
    middle, maps = x.data_ptr() + x.nbytes // 2, Path("/proc/self/smaps").read_text()
    regions = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", maps, re.MULTILINE | re.DOTALL)
    (flags,) = (flags for low, high, flags in regions if int(low, 16) <= middle < int(high, 16))
    assert "hg" in flags.split()


def test_views_that_torch_resolves_lazily():
    query, key, value = qkv()
    negated = torch.complex(value, value).conj().imag
    expanded = key[:1, :1].expand_as(key)
    found = lfattn.sliding_window(query, expanded, negated, 4)
    torch.testing.assert_close(
        found, lfattn.sliding_window(query, expanded.contiguous(), -value, 4)
    )


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("cost", [0, 2**26, 2**40])
def test_each_task_runs_once(count, cost):
    done = []
    threads.run(101, count, cost, lambda thread, first, last: done.extend(range(first, last)))
    assert sorted(done) == list(range(101))


def test_an_error_on_a_worker_thread_is_raised():
    def work(thread, first, last):
        if first <= 5 < last:
            raise KeyError("task 5")

    with pytest.raises(KeyError, match="task 5"):
        threads.run(10, 2, 1, work)


def test_any_head_size():
    sample = Sample(Case(30, (4, 4), 1, 1, size=5000, value_size=5000))
    compare(sample, sample.run("tvm"))
