"""Is a GPU kernel tried before it is trusted? The interpreter and the emulator stand in for one."""

import contextlib
import dataclasses
import warnings
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import lfattn
from compile_tests.kernels.test_triton_launch import NOT_EMPTY, Gpu, move, tf32
from compile_tests.support.backends import interpreted_with_small_tiles
from compile_tests.support.emulator import emulated
from compile_tests.support.tools import backends_used, qkv, run_python
from lfattn.backends import chunks, selection, trials, verification
from lfattn.core.call import Upstream
from lfattn.kernels.triton import backward_key, forward
from lfattn.kernels.tvm.cuda import sources
from lfattn.kernels.tvm.cuda.interface import Variant
from lfattn.tools.cli import main
from lfattn.tools.selftest import Case, Sample, compare

CASE = Case(30, (3, 3), 1, 1, global_share=0.1, dropout_p=0.1)
FULL_SIZE = trials.BASE


@contextlib.contextmanager
def as_on_a_gpu(*backends):
    """Trials are shorter, as the interpreter's tiles are."""
    with (
        mock.patch.object(verification, "DEVICES", ("cpu",)),
        mock.patch.object(verification, "_known", {}),
        mock.patch.object(selection, "_broken", set()),
        mock.patch.dict(selection._FASTEST_FIRST, cpu=(*backends, "chunks")),
        mock.patch.object(trials, "BASE", dataclasses.replace(FULL_SIZE, length=64, window=(9, 5))),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=False),
    ):
        yield


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("LFATTN_CACHE_DIR", str(tmp_path))


@pytest.fixture
def tried():
    with mock.patch.object(verification, "_wrong", wraps=verification._wrong) as spy:
        yield spy


@triton.jit
def never_last(split, config: tl.constexpr):
    return split.number < 0


@contextlib.contextmanager
def planted(name, where):
    if name == "triton":
        with interpreted_with_small_tiles(), mock.patch.object(where, "is_last", never_last):
            yield
    else:
        right = sources.source(Variant(where, "float32", "float32"))
        wrong = right.replace("* scale)", "* scale * 1.05f)")
        assert wrong != right
        with emulated({right: wrong}):
            yield


@pytest.mark.parametrize(
    "name, where, served",
    [
        ("triton", forward, ["chunks", "triton"]),
        ("triton", backward_key, ["triton", "chunks"]),
        ("tvm", "transposed", ["tvm", "chunks"]),
    ],
    ids=["triton's forward", "triton's backward", "tvm's backward"],
)
def test_auto_drops_a_wrong_variant_and_a_named_backend_raises(name, where, served, tried, capsys):
    sample = Sample(CASE)
    with as_on_a_gpu(name), planted(name, where):
        with pytest.warns(UserWarning, match=f"slower backend. The {name} .* wrong") as caught:
            compare(sample, sample.run("auto"))
            with backends_used() as used:
                compare(sample, sample.run("auto"))
        assert sum("slower backend" in str(x.message) for x in caught) == 1
        assert used == served
        with pytest.raises(lfattn.BackendError, match=r"wrong results .*global tokens, dropout"):
            sample.run(name)
    assert tried.call_count == 2
    with mock.patch("lfattn.tools.commands.info._try"):
        main(["info"])
    rows = [x for x in capsys.readouterr().out.splitlines() if "global tokens" in x]
    assert ["WRONG" in x for x in rows] == [x == "chunks" for x in served[::-1]]


def test_a_wrong_banded_product(tried):
    a, b, _ = qkv()
    with as_on_a_gpu("tvm"), planted("tvm", "scores"):
        with pytest.warns(UserWarning, match="wrong results .*diagonal_mm"):
            band = lfattn.diagonal_mm(a, b, 4, mode="scores")
        with lfattn.use_backend("tvm"):
            lfattn.diagonal_mm(band, b, 4, mode="context")
            with pytest.raises(lfattn.BackendError, match="wrong results"):
                lfattn.diagonal_mm(a, b, 4, mode="scores")
    torch.testing.assert_close(band[..., 2], (a * b).sum(3))


@pytest.mark.sweep
def test_a_second_process_tries_nothing(tried, tmp_path):
    code = """
        import torch, warnings
        from compile_tests.backends.test_verification import *
        verification._wrong = None
        with as_on_a_gpu("triton"), planted("triton", backward_key), backends_used() as used:
            compare(Sample(CASE), Sample(CASE).run("auto"))
        print(used)
    """
    with as_on_a_gpu("triton"), planted("triton", backward_key), pytest.warns(match="wrong"):
        Sample(CASE).run("auto")
    assert run_python(code) == "['triton', 'chunks']"


def test_a_verdict_serves_any_length_and_only_its_own_gpu_and_precision(tried, tmp_path):
    def count(length=20):
        lfattn.sliding_window(*qkv(length=length, size=16), 4)
        return tried.call_count

    with as_on_a_gpu("tvm"), emulated():
        assert [count(), count(33)] == [1, 1]
        with tf32(True):
            assert count() == 2
        verification._known.clear()
        assert count() == 2
        verification._known.clear()
        with mock.patch.object(torch, "__version__", "9"):
            assert count() == 3
        verification._known.clear()
        for file in tmp_path.glob("verdict-*"):
            file.write_text("[")
        assert (list(verification.verdicts()), count()) == ([], 4)


def test_a_bias_whose_columns_grow_with_the_length_needs_few_trials():
    def trial(length):
        case = Case(length, (length, length), bias_reach=length, content_columns=2 * length + 1)
        sample = Sample(case)
        return trials.Attention.like(sample.call(sample.leaves).simplified(), None)

    found = {trial(length) for length in range(20, 52)}
    assert {trial(length) for length in range(100, 132)} <= found
    assert len(found) <= 5


def test_it_leaves_the_callers_generator_and_modes_alone(tried):
    def outcome():
        torch.manual_seed(3)
        inputs = qkv(requires_grad=True)
        with torch.autocast("cpu", torch.float16):
            out = torch.utils.checkpoint.checkpoint(
                lfattn.sliding_window, *inputs, 4, dropout_p=0.2, use_reentrant=False
            )
        return out, torch.autograd.grad(out.sum(), inputs), torch.get_rng_state()

    with as_on_a_gpu("tvm"), emulated(), warnings.catch_warnings():
        warnings.filterwarnings("error", "lfattn")
        torch.testing.assert_close(outcome(), outcome(), rtol=0, atol=0)
    assert tried.call_count == 2


@pytest.mark.filterwarnings("ignore:Anomaly")
def test_anomaly_detection_finds_nothing_in_a_trial(tried):
    inputs, mask = qkv(requires_grad=True), torch.rand(2, 20) < 0.8
    masks = {"attention_mask": mask, "global_attention_mask": mask.roll(1)}
    with as_on_a_gpu("tvm"), emulated(), torch.autograd.detect_anomaly():
        out, lse = lfattn.sliding_window(*inputs, 4, global_qkv=inputs, return_lse=True, **masks)
        (out.sum() + lse.exp().sum()).backward()
    assert [x.wrong for x in verification.verdicts()] == [{}, {}]


def test_it_waits_for_a_capture_to_end_and_can_be_turned_off(tried, monkeypatch):
    def call():
        lfattn.sliding_window(*qkv(1, 1), 4)
        return tried.call_count

    with as_on_a_gpu("triton"), interpreted_with_small_tiles():
        with mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True):
            assert call() == 0
        assert call() == 1
        monkeypatch.setenv("LFATTN_VERIFY", "0")
        lfattn.sliding_window(*qkv(1, 1), 4, causal=True)
    assert tried.call_count == 1


@settings(max_examples=settings().max_examples // 2)
@given(NOT_EMPTY, st.integers(0, 20), st.integers(0, 16))
def test_a_trial_launches_the_very_kernels_of_its_call(case, which, elements):
    # With one token or one column, two strides may be 1, which no larger input can copy.
    assume(1 not in (case.length, case.size, case.value_size, case.content_columns))

    def kernels():
        return {where[4] for where, *_ in gpu.launches}

    sample, made = Sample(case), []
    move(sample, which, elements, huge=False)
    with (
        Gpu(90).running() as gpu,
        as_on_a_gpu(),
        mock.patch.object(verification, "verify", lambda *args: made.append(args) or True),
    ):
        sample.run("triton")
        real, gpu.launches = kernels(), []
        for _, backend, trial, device in made:
            trial.errors(backend, device)
        assert kernels() == real


@settings(max_examples=settings().max_examples // 3)
@given(NOT_EMPTY, st.sampled_from([torch.float32, torch.bfloat16]))
def test_a_right_backend_passes_any_trial(case, bias_dtype):
    sample = Sample(case)
    leaves = {k: x.to(bias_dtype) if "bias" in k else x for k, x in sample.leaves.items()}
    call = sample.call(leaves).simplified()
    upstream = Upstream(chunks.forward(call), sample.grad_out, None, "bias" in leaves)
    with as_on_a_gpu():
        for trial in (trials.Attention.like(call, None), trials.Attention.like(call, upstream)):
            assert verification._wrong(chunks, trial, sample.device, False) == {}


@pytest.mark.sweep
def test_a_models_trial_at_full_size_with_an_h100s_tiles(tried):
    from compile_tests.support.interpreter import interpreted

    case = Case(20, (4, 4), 1, 1, 1, 64, 64, torch.bfloat16, ragged=True, global_share=0.2)
    with as_on_a_gpu(), mock.patch.object(trials, "BASE", FULL_SIZE), interpreted():
        Sample(case).run("triton")
    assert [x.wrong for x in verification.verdicts()] == [{}, {}]
