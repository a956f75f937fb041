"""Is `dense` itself right? Checked on paper, by finite differences, and against transformers."""

import math

import pytest
import torch
from transformers import LongformerConfig
from transformers.models.longformer.modeling_longformer import LongformerSelfAttention

import lfattn
from compile_tests.support.tools import qkv


@pytest.fixture(autouse=True)
def _dense():
    with lfattn.use_backend("dense"):
        yield


def row(text):
    return torch.tensor([[int(x) for x in text]])


def weights(length, window, heads=1, **options):
    """With zero queries and one-hot values, the output is the matrix of attention weights."""
    zeros = torch.zeros(1, heads, length, 1)
    values = torch.eye(length).expand(1, heads, -1, -1)
    return lfattn.sliding_window(zeros, zeros, values, window, **options)[0]


@pytest.mark.parametrize(
    "window, options, picture",
    [
        (2, {}, "110000 111000 011100 001110 000111 000011"),
        (0, {}, "100 010 001"),
        ((2, 0), {}, "10000 11000 11100 01110 00111"),
        ((0, 1), {}, "1100 0110 0011 0001"),
        (2, {"dilation": 2}, "101000 010100 101010 010101 001010 000101"),
        (2, {"causal": True}, "1000 1100 0110 0011"),
        (0, {"block": 2}, "11000 11000 00110 00110 00001"),
        ((1, 0), {"block": 3}, "111000 111000 111000 001111 001111 001111"),
        (2, {"global_attention_mask": row("00010")}, "11010 11110 01110 11111 00011"),
        (0, {"global_attention_mask": row("0100"), "causal": True}, "1000 1100 0110 0101"),
        (2, {"attention_mask": row("11011")}, "11000 11000 00000 00011 00011"),
        (0, {"attention_mask": row("011"), "global_attention_mask": row("100")}, "000 010 001"),
        (2, {"key_mask": row("10001")}, "10000 10000 00000 00001 00001"),
        (0, {"key_mask": row("011"), "global_attention_mask": row("110")}, "010 011 011"),
        (2, {"key_mask": row("101"), "attention_mask": row("110")}, "100 100 000"),
        (8, {"segment_ids": row("00100")}, "11000 11000 00100 00011 00011"),
        (
            0,
            {"segment_ids": row("0011"), "global_attention_mask": row("1000")},
            "1100 1100 0010 0001",
        ),
    ],
)
def test_key_sets(window, options, picture):
    seen = torch.cat([row(line) for line in picture.split()]).float()
    expected = seen / seen.sum(1, keepdim=True).clamp(min=1)
    torch.testing.assert_close(weights(len(seen), window, **options)[0], expected)


def test_each_head_has_its_own_dilation():
    assert (weights(7, 2, heads=2, dilation=[1, 3])[:, 3] > 0).int().tolist() == [
        [0, 0, 1, 1, 1, 0, 0],
        [1, 0, 0, 1, 0, 0, 1],
    ]


def test_bias_is_indexed_by_key_minus_query_and_clamped():
    found = weights(5, 8, bias=torch.tensor([[1.0, 2.0, 3.0]]).log())[0, 2]
    torch.testing.assert_close(found, torch.tensor([1.0, 1, 2, 3, 3]) / 10)


def test_scale_then_softcap_then_bias():
    x, bias = torch.full((1, 1, 1, 1), 3.0), torch.tensor([[7.0]])
    _, lse = lfattn.sliding_window(x, x, x, 0, scale=0.5, softcap=2.0, bias=bias, return_lse=True)
    assert lse.item() == pytest.approx(2 * math.tanh(4.5 / 2) + 7)


def test_a_wide_window_is_sdpa_with_grouped_queries():
    query, (_, key, value) = torch.randn(2, 6, 20, 8), qkv()
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)
    torch.testing.assert_close(lfattn.sliding_window(query, key, value, 40), expected)


@pytest.mark.parametrize("backend", ["dense", "chunks"])
def test_gradients_match_finite_differences(backend):
    inputs = [*qkv(1, 2, 7, 2), *qkv(1, 2, 7, 2), torch.randn(2, 3)]
    real = row("1110111")

    def attend(*xs):
        torch.manual_seed(0)
        out, lse = lfattn.sliding_window(
            *xs[:3],
            2,
            dilation=[1, 2],
            attention_mask=real,
            global_attention_mask=row("0100000"),
            global_qkv=xs[3:6],
            bias=xs[6],
            softcap=2.0,
            dropout_p=0.3,
            return_lse=True,
        )
        return out, lse[:, :, real[0] == 1]

    with lfattn.use_backend(backend):
        assert torch.autograd.gradcheck(attend, [x.double().requires_grad_() for x in inputs])


def test_matches_transformers_longformer():
    config = LongformerConfig(hidden_size=24, num_attention_heads=3, attention_window=[8])
    layer = LongformerSelfAttention(config, 0).eval()
    hidden = (3 * torch.randn(2, 32, 24)).requires_grad_()
    real = torch.arange(32) < torch.tensor([[32], [21]])
    is_global = torch.zeros_like(real)
    is_global[0, [0, 5, 17]] = is_global[1, 9] = True
    mask = 1e4 * (is_global.float() - (~real).float())
    (expected,) = layer(
        hidden, mask, is_index_masked=~real, is_index_global_attn=is_global, is_global_attn=True
    )

    def project(suffix):
        linears = (getattr(layer, name + suffix) for name in ("query", "key", "value"))
        return [linear(hidden).unflatten(2, (3, 8)).transpose(1, 2) for linear in linears]

    found = lfattn.sliding_window(
        *project(""),
        8,
        attention_mask=real,
        global_attention_mask=is_global,
        global_qkv=project("_global"),
    )
    found = found.transpose(1, 2).flatten(2)
    torch.testing.assert_close(found, expected)
    leaves, upstream = [hidden, *layer.parameters()], torch.randn_like(found)
    grads = (torch.autograd.grad(x, leaves, upstream) for x in (found, expected))
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


def test_dropout_drops_its_share_independently():
    found = weights(512, 1024, heads=2, dropout_p=0.25) * 512
    assert found.unique().tolist() == pytest.approx([0, 4 / 3])
    centred = ((found == 0).double() - 0.25) / math.sqrt(0.25 * 0.75)
    noise = 5 / 512  # five standard deviations of a mean over one head
    assert centred.mean().abs() < noise
    neighbours = [centred.roll(1, dim) for dim in range(3)]
    corners = neighbours[1] * neighbours[2] * centred.roll((1, 1), (1, 2))
    for other in (*neighbours, centred.mT.triu(1), corners):
        assert (centred * other).mean().abs() < noise
    # No two rows share a pattern either.
    assert (centred[0] @ centred[0].T / 512).triu(1).abs().max() < 0.3
    assert not torch.equal(found, weights(512, 1024, heads=2, dropout_p=0.25) * 512)


def test_content_bias_adds_both_sides_at_the_offsets_bucket():
    by_query, by_key = torch.rand(2, 1, 1, 3, 2)
    bias = lfattn.ContentBias(by_query, by_key, torch.tensor([1, 0, 0]))
    scores = by_query[0, 0, 1, [1, 0, 0]] + by_key[0, 0, [0, 1, 2], [1, 0, 0]]
    torch.testing.assert_close(weights(3, 4, bias=bias)[0, 1], scores.softmax(0))
    with pytest.raises(ValueError, match="buckets goes from 0 to 2, but by_query has 2 columns"):
        weights(3, 4, bias=bias._replace(buckets=torch.tensor([2, 0, 0])))
