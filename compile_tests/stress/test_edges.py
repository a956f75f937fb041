"""Are extreme inputs served rightly, and those past the limits refused?"""

import dataclasses

import pytest
import torch

import lfattn
from compile_tests.semantics.test_properties import run
from compile_tests.support.backends import DEVICE, every_subject
from compile_tests.support.models import tiny, tokens
from compile_tests.support.tools import qkv
from lfattn.tools.selftest import Case, compare

PLAIN = Case(33, (4, 4), key_heads=1, global_share=0.1, global_qkv=True, bias_reach=2)
EDGES = {
    "no examples": {"batch": 0},
    "no tokens": {"length": 0},
    "one token": {"length": 1},
    "all padding": {"padding_share": 1.0},
    "all global": {"global_share": 1.0},
    "each token a document": {"document_share": 1.0},
    "window 0": {"window": (0, 0), "global_share": None},
    "window times dilation past 2^31": {"window": (2**20, 2**20), "dilation": (2**12,)},
    "window past 2^31": {"window": (2**31, 2**33), "dilation": (3,)},
    "block past 2^31": {"block": 2**40},
    "past int64": {"window": (10**30, 1), "dilation": (10**30,)},
    "misaligned": {"layouts": ("misaligned",), "size": 5, "dtype": torch.float16},
    "all dropped": {"dropout_p": 1.0},
    "softcap that float32 rounds to 0": {"softcap": 1e-46},
    "softcap whose inverse overflows": {"softcap": 1e-39},
    "softcap whose inverse is subnormal": {"softcap": 9e37},
    "scale that float32 rounds to 0": {"scale": 1e-46},
    "subnormal scale": {"scale": -1e-39, "bias_reach": None},
    "dropout that rounds to none": {"dropout_p": 1e-46},
}


@every_subject
@pytest.mark.parametrize("edge", EDGES)
def test_edge(subject, edge):
    compare(*run(subject, dataclasses.replace(PLAIN, **EDGES[edge])))


@pytest.mark.parametrize("name", ["triton" if DEVICE == "cuda" else "tvm"])
def test_a_reach_past_32_bits_that_survives_cutting_to_the_length(name):
    """It takes mixed dilations, and a length whose square is past 2^31."""
    x = torch.randn(1, 2, 50_000, 2, device=DEVICE, requires_grad=True)
    with lfattn.use_backend(name):
        found = lfattn.sliding_window(x, x, x, 2**40, dilation=[1, 49_000], causal=True)[:, 1:]
        head = x[:, 1:]
        expected = lfattn.sliding_window(head, head, head, 2, dilation=49_000, causal=True)
        grads = [torch.autograd.grad(out.sum(), x) for out in (found, expected)]
    torch.testing.assert_close((found, grads[0]), (expected, grads[1]))


def with_gradients(inputs, **options):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = lfattn.sliding_window(*inputs, 8, **options)
    return out, *torch.autograd.grad(out.sum(), inputs)  # whose gradient is expanded too


@every_subject
@pytest.mark.parametrize("axis", range(4))
def test_expanded_views(subject, axis):
    with subject.running():
        inputs = [x.narrow(axis, 0, 1).expand_as(x) for x in qkv()]
        real = (torch.arange(20) < 17).expand(2, 20)
        found = with_gradients(inputs, attention_mask=real)
        copies = [x.contiguous() for x in inputs]
        torch.testing.assert_close(found, with_gradients(copies, attention_mask=real.contiguous()))


@every_subject
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_past_the_range_of_float16(subject, sign):
    """Each score is about 130,000, and a row's differ by a few, so its softmax is not trivial."""
    with subject.running():
        query, key, value = torch.randint(-1, 2, (3, 1, 1, 40, 16)).half()
        query[..., 0], key[..., 0] = 512 * sign, 256
        found = with_gradients((query, key, value), scale=1.0)
        query[..., 0] = 0  # a constant in each row's scores changes no weight
        expected = with_gradients((query, key, value), scale=1.0)
    assert all(x.isfinite().all() for x in found)
    # float32 steps by 1/64 at such scores, which bounds how exact the weights can be.
    for which in (0, 3):
        torch.testing.assert_close(found[which], expected[which], atol=0.03, rtol=0.03)


@every_subject
@pytest.mark.parametrize("kind", ["table", "content"])
@pytest.mark.parametrize("extreme", [torch.finfo().min, torch.finfo().max, -1e30], ids=str)
def test_a_bias_at_the_edge_of_float32(subject, kind, extreme):
    """Only -inf hides a key. The last row sees no key but those with this bias."""

    def attend():
        table = torch.tensor([extreme, extreme, 0.0])
        sides = table.expand(2, 2, 20, 3), torch.zeros(2, 2, 20, 3)
        content = lfattn.ContentBias(*sides, torch.arange(3))
        return with_gradients(inputs, bias=table.expand(2, 3) if kind == "table" else content)

    with subject.running():
        inputs = qkv()
        out, *grads = attend()
        with lfattn.use_backend("dense"):
            expected, *_ = attend()
    torch.testing.assert_close(out, expected)
    assert all(x.isfinite().all() for x in grads)


@every_subject
def test_a_scale_whose_ratio_to_the_softcap_overflows(subject):
    with subject.running():
        query, key, value = qkv()
        found = lfattn.sliding_window(query * 0, key, value, 8, scale=1e30, softcap=1e-10)
        torch.testing.assert_close(found, lfattn.sliding_window(query * 0, key, value, 8))


def test_limits_are_refused_before_anything_is_allocated():
    def blank(length, size=8):
        return [torch.zeros(()).expand(1, 1, length, size)] * 3

    with pytest.raises(ValueError, match="536870913 tokens, over the limit of 536870912"):
        lfattn.sliding_window(*blank(2**29 + 1, 2**20), 4)
    with lfattn.use_backend("dense"), pytest.raises(lfattn.BackendError, match="limit of 2684"):
        lfattn.sliding_window(*blank(2**14 + 1), 4)
    with pytest.raises(ValueError, match="diagonals, over the limit"):
        lfattn.diagonal_mm(*blank(4)[:2], 2**40, mode="scores")


@pytest.mark.parametrize("model_type", ["roberta", "modernbert", "longformer"])
def test_an_example_of_padding_alone_spoils_no_other(model_type):
    model, inputs = lfattn.patch(tiny(model_type)), tokens()
    inputs["attention_mask"][1] = 0
    found = model(**inputs).last_hidden_state
    alone = model(**{name: x[:1] for name, x in inputs.items()}).last_hidden_state
    torch.testing.assert_close(found[:1], alone, atol=1e-4, rtol=1e-4)
    found.square().sum().backward()
    assert all(x.grad.isfinite().all() for x in model.parameters() if x.grad is not None)
