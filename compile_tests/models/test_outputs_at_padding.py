"""Does a head that reads padding get stock's outputs there?"""

import copy

import pytest
import torch
from sentence_transformers import MultiVectorEncoder
from torch.testing import assert_close

import lfattn
from compile_tests.models import sweep
from compile_tests.models.test_overlap import CLOSE, SERVED
from compile_tests.support.models import saved, tiny, tokens

# LongT5's stock rows there are means over a block, and T5Gemma caps its scores.
DIFFER = ("longt5", "t5gemma")


def padded(length):
    """On both sides, by so little that every window holds a real token."""
    inputs = tokens(length)
    inputs["attention_mask"][:] = 1
    inputs["attention_mask"][0, :2] = inputs["attention_mask"][1, -2:] = 0
    return inputs


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", [x for x in SERVED if x not in DIFFER])
def test_every_type_equals_stock_at_every_position(model_type):
    stock, inputs = tiny(model_type, implementation="eager"), padded(40)
    model, everywhere = lfattn.patch(copy.deepcopy(stock), max_length=1), torch.ones(2, 40) > 0
    if model_type == "clip_text_model":  # causal, so padding on the left would see no token
        inputs["attention_mask"][0] = 1
    found, expected = (sweep.outcome(x, inputs, everywhere) for x in (model, stock))
    assert sweep.distance(found[:1], expected[:1]) < 1e-4
    assert sweep.distance(found, expected) < 1e-3


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["bert", "mpnet", "deberta-v2", "modernbert"])
@torch.no_grad()
def test_also_in_one_graph_for_every_length(model_type):
    stock = tiny(model_type, implementation="eager")
    model = lfattn.patch(copy.deepcopy(stock), max_length=200)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length, expected in ((41, stock), (150, model), (23, stock)):
            inputs = padded(length)
            assert_close(compiled(**inputs)[0], expected(**inputs)[0], **CLOSE)


@torch.no_grad()
def test_a_long_input_that_fits_is_served_if_it_is_padded_on_the_left(recwarn):
    stock, inputs = tiny("modernbert", max_position_embeddings=2000), padded(1100)
    assert_close(lfattn.patch(copy.deepcopy(stock))(**inputs)[0], stock(**inputs)[0], **CLOSE)
    assert not recwarn


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_padding_stays_hidden_in_half_precision(dtype):
    model, inputs = lfattn.patch(tiny("modernbert")).to(dtype), tokens(60)
    real = inputs["attention_mask"] == 1
    others = inputs | {"input_ids": inputs["input_ids"].where(real, 9)}
    assert torch.equal(model(**inputs)[0][real], model(**others)[0][real])
    assert model(**inputs)[0].isfinite().all()


@pytest.mark.parametrize("model_type", ["bert", "mpnet"])
def test_colberts_query_expansion(model_type, tmp_path):
    model = MultiVectorEncoder(saved(tiny(model_type), tmp_path))
    model[0].query_expansion = {"strategy": "fixed", "attend": False, "length": 16}
    expected = model.encode_query(["w1 w2 w3"])[0]
    assert len(expected) == 16
    assert_close(lfattn.patch(model).encode_query(["w1 w2 w3"])[0], expected, **CLOSE)
    for options in ({"window": 32}, {"unpad": True}):
        with pytest.warns(UserWarning, match="query expansion"):
            lfattn.patch(lfattn.unpatch(model), **options)
