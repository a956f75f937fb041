"""Does a patched model keep the conventions that transformers tests each of its models for?"""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForMaskedLM

import lfattn
from compile_tests.support.models import tiny, tokens

CLOSE = {"atol": 2e-4, "rtol": 2e-4}


@pytest.fixture(params=["bert", "albert", "deberta-v2", "longformer", "modernbert"])
def model(request):
    return lfattn.patch(tiny(request.param, AutoModelForMaskedLM), window=8, max_length=100)


def test_outputs(model):
    inputs = tokens(90)
    out = model(**inputs, output_hidden_states=True)
    assert [x.shape for x in out.hidden_states] == [(2, 90, 32)] * 3
    assert_close(model(**inputs, output_hidden_states=True, return_dict=False), out.to_tuple())
    assert torch.equal(model(*inputs.values()).logits, out.logits)
    out.hidden_states[0].retain_grad()
    out.logits.sum().backward()
    assert out.hidden_states[0].grad.any()


def test_inputs(model):
    inputs = tokens(90)
    expected = model(**inputs).logits[:, :83]
    vectors = model.get_input_embeddings()(inputs["input_ids"])
    found = model(inputs_embeds=vectors, attention_mask=inputs["attention_mask"]).logits
    assert_close(found[:, :83], expected, **CLOSE)
    assert_close(model(inputs["input_ids"][1:, :83]).logits[0], expected[1], **CLOSE)


def test_weights(model, tmp_path):
    model.resize_token_embeddings(110, mean_resizing=False)
    model.save_pretrained(tmp_path)
    again = AutoModelForMaskedLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert again.get_output_embeddings().weight is again.get_input_embeddings().weight
    assert_close(again.state_dict(), model.bfloat16().state_dict(), check_dtype=False)
    with torch.device("meta"):
        empty = AutoModelForMaskedLM.from_config(model.config)
    assert all(x.is_meta for x in empty.parameters())
    assert lfattn.describe(empty) == lfattn.describe(model)
