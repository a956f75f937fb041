"""Does every backend compute what `dense` specifies?"""

import contextlib
import dataclasses
import math

import pytest
import torch
from hypothesis import Phase, assume, given, seed, settings

import lfattn
from compile_tests.support.backends import DEVICE, SUBJECTS, every_subject
from compile_tests.support.strategies import cases
from compile_tests.support.tools import qkv
from lfattn.tools.selftest import Case, Sample, compare

EVERYTHING = Case(
    length=90,
    window=(20, 9),
    key_heads=1,
    group=2,
    dilation=(1, 3),
    padding_share=0.1,
    hidden_share=0.1,
    global_share=0.05,
    document_share=0.01,
    global_qkv=True,
    bias_reach=6,
    softcap=4.0,
    dropout_p=0.2,
    through_lse=True,
)
SHARDS = [
    pytest.param(name, shard, marks=pytest.mark.sweep if subject.sweep else [])
    for name, subject in SUBJECTS.items()
    for shard in range(subject.shards)
]


def run(subject, case, backward=None):
    sample = Sample(case, DEVICE)
    with contextlib.ExitStack() as stack:
        for stand_in in {subject.stand_in, (backward or subject).stand_in}:
            stack.enter_context(stand_in())
        return sample, sample.run(subject.name, backward and backward.name)


@pytest.mark.parametrize("name, shard", SHARDS)
def test_matches_dense(name, shard):
    subject = SUBJECTS[name]
    # Shrinking a failure would take many minutes, compiled or interpreted.
    phases = [Phase.generate] if subject.name == "triton" else settings().phases

    @settings(max_examples=subject.examples, phases=phases)
    @given(cases(subject.dtypes, subject.small, content=True))
    def check(case):
        assume(case.length > 0 or shard == 0)  # each shard would start with the same empty case
        compare(*run(subject, case))

    (seed(shard)(check) if settings().derandomize else check)()


@pytest.mark.sweep_after_first("change")
@pytest.mark.parametrize("name", [name for name in SUBJECTS if name != "dense"])
@pytest.mark.parametrize(
    "change",
    [
        {"window": (700, 500), "padding_share": None, "ragged": True},
        {"dilation": (1, 3), "window": (100, 300), "document_share": 0.002},
        {"global_share": 0.4, "document_share": 0.002},
        {"global_share": 0.01, "global_qkv": False, "causal": True},
        {"block": 200, "window": (200, 200)},
    ],
)
def test_long_inputs_cross_every_internal_boundary(name, change):
    base = {"length": 1700, "batch": 1, "dilation": (1,), "document_share": None}
    case = dataclasses.replace(EVERYTHING, **base | change)
    if SUBJECTS[name].small:  # as are its tiles
        case = dataclasses.replace(
            case,
            length=case.length // 10,
            window=tuple(side // 10 for side in case.window),
            block=max(case.block // 10, 1),
            global_share=max(case.global_share, 0.03),
            document_share=case.document_share and case.document_share * 10,
        )
    compare(*run(SUBJECTS[name], case))


@every_subject
def test_accepts_anothers_forward_and_the_reverse(subject):
    other = SUBJECTS["chunks"]
    compare(*run(subject, EVERYTHING, backward=other))
    compare(*run(other, EVERYTHING, backward=subject))


@every_subject
def test_a_shard_drops_the_weights_that_the_whole_call_drops(subject):
    def attend(inputs, **place):
        inputs = [x.clone().requires_grad_() for x in inputs]
        seed = torch.tensor(5)
        out, _ = torch.ops.lfattn.sliding_window(*inputs, 4, 4, dropout_p=0.5, seed=seed, **place)
        return out, *torch.autograd.grad(out.square().sum(), inputs)

    with subject.running():
        inputs = qkv(2, 3)
        whole, part = (
            attend(inputs),
            attend([x[1:, 2:] for x in inputs], first_example=1, first_head=2),
        )
        real = (torch.arange(inputs[0].shape[2]) >= 3).expand(2, -1)
        padded, cut = (
            attend(inputs, attention_mask=real),
            attend([x[:, :, 3:] for x in inputs], first_token=3),
        )
    torch.testing.assert_close(part, [x[1:, 2:] for x in whole])
    torch.testing.assert_close(cut, [x[:, :, 3:] for x in padded])


@pytest.mark.sweep
@every_subject
def test_results_repeat_bit_for_bit(subject):
    case = dataclasses.replace(EVERYTHING, length=50 if subject.small else 1500)
    (_, first), (_, second) = run(subject, case), run(subject, case)
    assert all(torch.equal(first[name], second[name]) for name in first)


@every_subject
def test_padded_rows_are_exactly_zero(subject):
    sample, found = run(subject, EVERYTHING)
    padded = ~sample.masks.attention_mask
    assert (found.pop("lse").transpose(1, 2)[padded] == -math.inf).all()
    del found["bias's gradient"]
    assert not any(x.transpose(1, 2)[padded].any() for x in found.values())


@every_subject
@pytest.mark.parametrize("dilation", [1, 3])
def test_left_padding_only_shifts_the_result(subject, dilation):
    with subject.running():
        inputs = qkv(1, 1, 100)
        real = torch.arange(100)[None] >= 38
        padded = [x.where(real[..., None], math.nan) for x in inputs]
        found = lfattn.sliding_window(*padded, 80, dilation=dilation, attention_mask=real)
        expected = lfattn.sliding_window(*(x[:, :, 38:] for x in inputs), 80, dilation=dilation)
    torch.testing.assert_close(found[:, :, 38:], expected)


@every_subject
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("which, rows", [(0, [9]), (1, [0, 7, 9, 11]), (2, [0, 7, 9, 11])])
def test_a_nan_shows_and_stays_in_its_example(subject, dtype, which, rows):
    with subject.running():
        inputs = qkv(heads=1, dtype=dtype)
        inputs[which][0, :, 9] = math.nan
        inputs = [x.requires_grad_() for x in inputs]
        first = (torch.arange(20) == 0).expand(2, 20)
        out = lfattn.sliding_window(*inputs, 4, global_attention_mask=first)
        grads = torch.autograd.grad(out.sum(), inputs)
    assert out[0, :, rows].isnan().all()
    assert grads[0][0, :, rows].isnan().all()
    assert all(x[1].isfinite().all() for x in (out, *grads))


@every_subject
def test_a_bias_of_minus_infinity_masks(subject):
    with subject.running():
        inputs = [x.requires_grad_() for x in qkv()]
        previous_only = torch.tensor([-math.inf, 0, -math.inf, -math.inf, -math.inf]).expand(2, 5)
        out = lfattn.sliding_window(*inputs, 8, bias=previous_only)
        grads = torch.autograd.grad(out.sum(), inputs)
    torch.testing.assert_close(out[:, :, 1:], inputs[2][:, :, :-1])
    assert not out[:, :, 0].any()
    assert all(grad.isfinite().all() for grad in grads)


@every_subject
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_at_most_twice_as_far_off_as_plain_pytorch(subject, dtype):
    with subject.running():
        *inputs, upstream = torch.randn(4, 1, 1, 128, 64).to(dtype)
        outside = (torch.arange(128)[:, None] - torch.arange(128)).abs() > 40

        def plain(query, key, value):
            return (query @ key.mT / 8).masked_fill(outside, -math.inf).softmax(3) @ value

        def results(attend, dtype):
            leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
            out = attend(*leaves)
            return out, *torch.autograd.grad(out, leaves, upstream.to(dtype))

        ours = results(lambda *xs: lfattn.sliding_window(*xs, 80), dtype)
        for a, b, truth in zip(
            ours, results(plain, dtype), results(plain, torch.float64), strict=True
        ):
            assert (a - truth).abs().max() <= 2 * (b - truth).abs().max()


def test_the_comparison_can_fail():
    sample = Sample(EVERYTHING)
    for change in ({"window": (21, 9)}, {"softcap": 4.1}, {"dropout_p": 0.203}):
        wrong = Sample(dataclasses.replace(EVERYTHING, **change)).run("chunks")
        with pytest.raises(AssertionError, match="errors over"):
            compare(sample, wrong)
