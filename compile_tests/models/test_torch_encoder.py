"""torch's own `nn.TransformerEncoder`, whose fast paths skip the attention module."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lfattn
from compile_tests.support.internals import without_torchs_switch
from compile_tests.support.models import ends

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested.tensor|mismatched)")
PADDING = torch.arange(40) >= torch.tensor([[40], [33]])
BAND = (torch.arange(40)[:, None] - torch.arange(40)).abs() <= 2


def encoder(**options):
    layer = nn.TransformerEncoderLayer(32, 4, 48, **{"dropout": 0.0, "batch_first": True} | options)
    return nn.TransformerEncoder(layer, 2).eval()


def hidden_pairs(is_global):
    """In torch's sense, with a row for each head. Padding sees all, or it would be NaN."""
    seen = BAND | (is_global | PADDING)[:, :, None] | is_global[:, None, :]
    return ~seen.repeat_interleave(4, 0)


@pytest.mark.parametrize("options", [{}, {"batch_first": False, "norm_first": True, "bias": False}])
def test_equals_stock_under_the_same_mask(options):
    stock, x, results = encoder(**options), torch.randn(2, 40, 32), []
    model = lfattn.patch(copy.deepcopy(stock), window=4)
    dim = 1 if options else 0
    for each, mask in ((model, None), (stock, hidden_pairs(ends(~PADDING)))):
        out = each(x.movedim(0, dim), mask, PADDING).movedim(dim, 0)[~PADDING]
        results.append((out, torch.autograd.grad((out * x[~PADDING]).sum(), each.parameters())))
    assert_close(*results, atol=1e-4, rtol=1e-4)
    assert_close(model.state_dict(), stock.state_dict())


@pytest.mark.parametrize("given", ["stack", "holder", "layers"])
def test_inference_takes_no_way_round_the_window(given):
    stock, x = encoder(), torch.randn(2, 40, 32)
    expected, model = stock(x, ~BAND), copy.deepcopy(stock)
    part = {"stack": model, "holder": nn.Sequential(model), "layers": model.layers}[given]
    lfattn.patch(part, window=4, global_tokens="none")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with torch.no_grad():
        for each in (model, compiled, pickle.loads(pickle.dumps(model))):
            assert_close(each(x), expected)
            assert_close(each(x, src_key_padding_mask=PADDING)[:, :28], expected[:, :28])
        assert_close(model(x[0]), expected[0])
        lfattn.unpatch(part)
        assert_close(model(x, None, PADDING), stock(x, None, PADDING), atol=0, rtol=0)
    assert not lfattn.describe(model).patched


@torch.no_grad()
def test_after_the_heap_was_frozen():
    model, x = encoder(), torch.randn(2, 40, 32)
    expected = lfattn.patch(copy.deepcopy(model), window=4)(x, None, PADDING)
    gc.freeze()
    try:
        lfattn.patch(model, window=4)
    finally:
        gc.unfreeze()
    assert_close(model(x, None, PADDING), expected)


def test_a_patched_layer_can_be_stacked():
    stock, x = encoder(), torch.randn(2, 40, 32)
    layer = lfattn.patch(copy.deepcopy(stock.layers[0]), window=4, global_tokens="none")
    expected = stock(x, ~BAND)
    with torch.no_grad():
        assert_close(nn.TransformerEncoder(layer, 2).eval()(x, None, PADDING)[0], expected[0])


def test_a_float_mask_is_added():
    stock, x, terms = encoder(), torch.randn(2, 40, 32), torch.randn(2, 40)
    model = lfattn.patch(copy.deepcopy(stock), window=4, global_tokens="none")
    band = torch.where(BAND, 0, -torch.inf)
    assert_close(model(x, None, terms), stock(x, band, terms))


def test_layers_dropout_and_the_description():
    model, x = encoder(dropout=0.5), torch.randn(2, 40, 32)
    found = lfattn.describe(lfattn.patch(model, window=4, layers={-1: {"window": 8}}))
    assert [x.window for x in found.layers] == [(2, 2), (4, 4)]
    assert lfattn.describe(lfattn.patch(encoder(), **found.options)) == found
    attention = model.layers[0].self_attn
    assert not torch.equal(attention(x, x, x)[0], attention.train()(x, x, x)[0])


def test_what_is_not_served_raises():
    model, x = encoder(), torch.randn(2, 40, 32)
    for options, message in (
        ({}, "Pass window="),
        ({"window": 4, "max_length": 99}, "max_length= is for transformers' models"),
        ({"window": 4, "global_tokens": "question"}, "must be 'ends', 'first' or 'none'"),
        ({"window": 4, "dilation": [1, 2]}, "dilation has 2 entries"),
    ):
        with pytest.raises(ValueError, match=message):
            lfattn.patch(model, **options)
    model.layers[1].self_attn.add_zero_attn = True
    with pytest.raises(lfattn.UnsupportedModelError, match="not as torch builds it"):
        lfattn.patch(model, window=4)
    assert not lfattn.describe(model).patched

    model, nested = lfattn.patch(encoder(), window=4), torch.nested.nested_tensor([x[0], x[1, :9]])
    for given in ({"mask": ~BAND}, {"is_causal": True}):
        with pytest.raises(ValueError, match="no mask over pairs"):
            model(x, **given)
    for call in (model, lambda x: lfattn.sliding_window(x, x, x, 4)):
        with pytest.raises(TypeError, match=r"nested tensor.*segment_ids"):
            call(nested)


def test_a_subclass_is_served_only_if_it_calls_its_attention():
    class Scaled(nn.TransformerEncoderLayer):
        def forward(self, src):
            return self.self_attn(src * 2, src * 2, src)[0]

    class Rotary(nn.TransformerEncoderLayer):
        def forward(self, src):
            parts = nn.functional.linear(src, self.self_attn.in_proj_weight).chunk(3, -1)
            return nn.functional.scaled_dot_product_attention(*parts)

    layer, x = Scaled(32, 4).eval(), torch.randn(40, 2, 32)
    expected = layer.self_attn(x * 2, x * 2, x, attn_mask=~BAND)[0]
    assert_close(lfattn.patch(layer, window=4, global_tokens="none")(x), expected)
    with pytest.raises(lfattn.UnsupportedModelError, match="never called self_attn"):
        lfattn.patch(Rotary(32, 4), window=4)


def test_a_torch_that_ignores_the_switch_is_an_error():
    with (
        without_torchs_switch(),
        pytest.raises(RuntimeError, match=r"would skip lfattn's attention. This is torch"),
    ):
        lfattn.patch(encoder(), window=4)
