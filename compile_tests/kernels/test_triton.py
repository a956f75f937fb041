"""With no GPU: do the Triton kernels fit real GPUs, and do only the work that they must?"""

import dataclasses
import math
import re
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

import lfattn
from compile_tests.support import compiler
from compile_tests.support.interpreter import Builder, interpreted
from compile_tests.support.tools import qkv, run_python
from devtools import compile_matrix
from lfattn.backends import selection
from lfattn.backends import triton as backend
from lfattn.core.call import QKV, Call, Masks, Upstream
from lfattn.core.dropout import Dropout
from lfattn.core.pattern import Pattern
from lfattn.kernels.triton import bias_gradient, mask_tables
from lfattn.kernels.triton.arguments import Config, Program, Sizes
from lfattn.kernels.triton.mainloop import band_interval
from lfattn.tools.selftest import Case, Sample, compare


@pytest.mark.sweep
@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize(
    "features, dtype", [("model", torch.float16), ("training", torch.bfloat16)]
)
def test_head_size_64_uses_tensor_cores_and_does_not_spill(arch, features, dtype):
    reports = compiler.reports(arch, compiler.variant(features, dtype, 64))
    assert len(reports) == 3
    for report in reports.values():
        assert report.matrix_instructions > 0
        assert report.spilled == 0
        assert report.shared <= compiler.SHARED_MEMORY[arch]


@pytest.mark.sweep
@pytest.mark.parametrize("size, is_narrow", [(72, False), (68, True)])
def test_a_head_size_that_8_divides_gets_wide_loads(size, is_narrow):
    for report in compiler.reports(90, compiler.variant("band", torch.bfloat16, size)).values():
        assert ("loads two bytes at a time" in compile_matrix.faults(90, report, True)) == is_narrow


@pytest.mark.sweep
@pytest.mark.parametrize(
    "arch, features, dtype, size",
    [
        (86, "band", torch.float32, 256),
        (86, "everything", torch.bfloat16, 128),
        (100, "model", torch.bfloat16, 80),
        ("gfx942", "everything", torch.float16, 64),
    ],
)
def test_fits_in_shared_memory(arch, features, dtype, size):
    for report in compiler.reports(arch, compiler.variant(features, dtype, size)).values():
        assert report.matrix_instructions > 0
        assert report.shared <= compiler.SHARED_MEMORY[arch]


@pytest.mark.sweep
@pytest.mark.parametrize("arch", ["gfx90a", "gfx942"])
def test_on_amd_every_wave_waits_for_its_stores_before_a_split_counts_as_done(arch):
    is_global = torch.ones(2, 20, dtype=torch.bool)
    with compiler.compile_only(arch) as kernels, lfattn.use_backend("triton"):
        lfattn.sliding_window(*qkv(size=16, dtype=torch.half), 4, global_attention_mask=is_global)
    marks = {"_store_": "store", r"s_waitcnt.*vmcnt\(0\)": "wait", "s_barrier": "barrier"}
    code = kernels["forward_kernel"][0].asm["amdgcn"]
    before_count = re.split(r"\w+_atomic_add", code)[0].splitlines()
    events = [name for line in before_count for x, name in marks.items() if re.search(x, line)]
    since_last_store = " ".join(events).rpartition("store")[2]
    assert re.search("wait.*barrier", since_last_store)


def test_sizes_cause_no_compile():
    with compiler.compile_only(90) as kernels, lfattn.use_backend("triton"):
        for batch, heads, length, window, dilation in [(1, 1, 64, 2, 2), (3, 16, 1001, 32, 16)]:
            lfattn.sliding_window(
                *qkv(batch, heads, length, 64, dtype=torch.half), window, dilation=dilation
            )
    first, second = kernels["forward_kernel"]
    assert first is second


def test_lengths_cause_no_compile_of_the_masks_tables():
    with compiler.compile_only(90) as kernels, lfattn.use_backend("triton"):
        for length in (21, 32, 1):
            real = torch.ones(2, length, dtype=torch.bool)
            lfattn.sliding_window(*qkv(2, 1, length, 16, dtype=torch.half), 2, attention_mask=real)
    (tables,) = (found for name, found in kernels.items() if name != "forward_kernel")
    assert len(tables) == 3
    assert len({id(kernel) for kernel in tables}) == 1


@pytest.mark.parametrize("setting, products", [("high", 1), ("highest", 3)])
def test_float32_follows_torchs_tf32_setting(setting, products):
    torch.set_float32_matmul_precision(setting)
    try:
        with compiler.compile_only(80) as kernels, lfattn.use_backend("triton"):
            lfattn.sliding_window(*qkv(size=16), 4)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert kernels["forward_kernel"][0].asm["ttgir"].count("= tt.dot ") == 2 * products


def test_the_host_reads_no_tensor_and_launches_little():
    # Reading a meta tensor raises.
    inputs, flags = QKV(*qkv(device="meta")), torch.empty(2, 20, dtype=torch.bool, device="meta")
    seed = torch.empty((), dtype=torch.int64, device="meta")
    bias = torch.empty(2, 5, device="meta")
    masks = Masks(flags, flags, flags)
    call = Call(inputs, Pattern(2, 2, (1, 2)), masks, inputs, bias, dropout=Dropout(0.1, seed))
    with mock.patch.object(triton.JITFunction, "run", return_value=None) as launch:
        result = backend.forward(call)
        assert launch.call_count == 2
        backend.backward(call, Upstream(result, result.out, result.lse, True))
        assert launch.call_count == 2 + 3
        backend.forward(call._replace(masks=Masks()))
        assert launch.call_count == 2 + 3 + 1


def test_the_host_does_not_read_a_content_bias_either():
    inputs, buckets = QKV(*qkv(device="meta")), torch.empty(5, dtype=torch.int64, device="meta")
    call = Call(inputs, Pattern(2, 2), content=lfattn.ContentBias(*inputs[:2], buckets))
    # Through `selection`, which reads the buckets for the other backends.
    with (
        compiler.compile_only(90),
        mock.patch.object(triton.JITFunction, "run", return_value=None) as launch,
    ):
        with lfattn.use_backend("triton"):
            result = selection.forward(call)
            selection.backward(call, Upstream(result, result.out, None, False))
    assert launch.call_count == 2 + 3


def test_the_real_tiles_and_a_wide_head():
    case = Case(600, (100, 70), 1, 1, dtype=torch.bfloat16, ragged=True, global_share=0.02, seed=3)
    for size in (64, 200):
        sample = Sample(dataclasses.replace(case, size=size, value_size=size, length=38400 // size))
        with interpreted():
            found = sample.run("triton")
        compare(sample, found)


def scores_computed(length, window, **options):
    count, original = 0, Builder.create_dot

    def dot(builder, a, b, *rest):
        nonlocal count
        count += a.data.size * b.data.shape[1] // (2 * 64)
        return original(builder, a, b, *rest)

    with mock.patch.object(Builder, "create_dot", dot), interpreted(), lfattn.use_backend("triton"):
        lfattn.sliding_window(*qkv(1, 1, length, 64, dtype=torch.half), window, **options)
    return count


def test_only_needed_tiles_are_visited():
    plain = scores_computed(1024, 128)
    assert 1024 * 120 < plain <= 1024 * (128 + 64)
    assert scores_computed(1024, 128, dilation=4) <= plain
    position = torch.arange(1024)[None]
    assert scores_computed(1024, 128, attention_mask=position < 256) <= plain / 4
    packed = {"segment_ids": position // 128}
    with_global = scores_computed(1024, 128, global_attention_mask=position == 300, **packed)
    # One tile of rows over its document, and one step for that document's rows.
    assert with_global - scores_computed(1024, 128, **packed) == 64 * 128 + 128 * 16
    far_apart = scores_computed(1024, 128, global_attention_mask=position % 1000 == 5, **packed)
    assert far_apart - with_global == 64 * 128 + 128 * 16


def test_programs_that_share_an_example_fill_in_the_same_tables(monkeypatch):
    case = Case(150, (5, 5), 2, 1, padding_share=0.2, global_share=0.05, document_share=0.03)
    sample = Sample(case)
    monkeypatch.setattr(mask_tables, "SCAN", 16)
    monkeypatch.setattr(mask_tables, "MAX_SPANS", 4)  # of three steps, but for the last
    with interpreted():
        found = sample.run("triton")
    compare(sample, found)


def test_the_bias_gradient_is_summed_exactly():
    @triton.jit
    def add(bins, numbers):
        bias_gradient.add_exactly(bins, tl.load(numbers))

    def total(*numbers):
        bins = torch.zeros(1, 1, bias_gradient.BINS.value, dtype=torch.int64)
        with interpreted():
            for number in numbers:
                add[(1,)](bins, torch.tensor(number))
        return bias_gradient.summed(bins, torch.float64).item()

    assert total(1e30, 1.5, -1e30, -(2.0**-40)) == 1.5 - 2.0**-40
    assert math.isnan(total(1.0, math.inf, -math.inf))


def test_a_reach_past_32_bits_does_not_wrap():
    @triton.jit
    def interval(numbers, config: tl.constexpr):
        length, side, step = tl.load(numbers), tl.load(numbers + 1), tl.load(numbers + 2)
        sizes = Sizes._make([1] * len(Sizes._fields))
        sizes = sizes._replace(seqlen=length, window_left=side, window_right=side)
        low, high = band_interval(Program(None, None, sizes, 0, 0), step + 5, step, False, config)
        tl.store(numbers, low)
        tl.store(numbers + 1, high)

    numbers = torch.tensor([50_000, 49_999, 49_000], dtype=torch.int32)
    with interpreted():
        interval[(1,)](numbers, Config(*[0] * len(Config._fields)))
    assert numbers[:2].tolist() == [0, 49_999]


@pytest.mark.parametrize("length", [128, 129])
def test_offsets_on_either_side_of_32_bits(length):
    near = qkv(1, 1, length, 16, dtype=torch.half)
    apart = near[1].new_empty(1, 1, length, 2**24)[..., :16].copy_(near[1])
    with interpreted(), lfattn.use_backend("triton"):
        found = lfattn.sliding_window(near[0], apart, near[2], 8)
        assert torch.equal(found, lfattn.sliding_window(*near, 8))


def test_the_interpreters_bounds_check_can_fail():
    @triton.jit
    def overrun(x):
        tl.load(x + 3)

    with interpreted(), pytest.raises(Exception, match="outside its tensors"):
        overrun[(1,)](torch.zeros(2, 4)[:, :3])


@pytest.mark.sweep
def test_plain_interpreter_is_right_or_refuses():
    code = """
        import torch, lfattn
        from lfattn.tools.selftest import Case, Sample, compare
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            sample = Sample(Case(70, (9, 9), 1, 1, dtype=dtype, global_share=0.1, dropout_p=0.1))
            try:
                compare(sample, sample.run("triton"))
                print("right")
            except lfattn.BackendError as error:
                print(error)
    """
    *others, bfloat16 = run_python(code, TRITON_INTERPRET=1).splitlines()
    assert "computes bfloat16 wrongly" in bfloat16
    if triton.__version__.startswith("3.6"):
        assert all(line == "right" or "NumPy 2.4" in line for line in others)
    else:
        assert others == ["right", "right"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "needs a GPU"),
        ({"size": 257}, "up to 256, got 257"),
        ({"dtype": torch.float64}, "float64"),
    ],
)
def test_refusals(options, message):
    with lfattn.use_backend("triton"), pytest.raises(lfattn.BackendError, match=message):
        lfattn.sliding_window(*qkv(**options), 4)
