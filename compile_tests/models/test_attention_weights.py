"""Does `output_attentions=True` give stock's weights? The sweep compares each type's squares."""

import copy

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForSeq2SeqLM

import lfattn
from compile_tests.support.internals import encoder_of
from compile_tests.support.models import tiny, tokens
from examples import attention_map


def with_globals(length, *places):
    mask = torch.zeros(len(places), length, dtype=torch.long)
    for row, columns in zip(mask, places, strict=True):
        row[columns] = 1
    return tokens(length) | {"global_attention_mask": mask}


@pytest.mark.parametrize("model_type", ["longformer", "led"])
@pytest.mark.parametrize("places", [([0, 2, 30], [11]), ([], [5]), ([], [])])
@pytest.mark.parametrize("length", [37, 48])
def test_longformers_are_banded_as_stock(model_type, places, length):
    stock = tiny(model_type)
    encoders = [encoder_of(x) for x in (lfattn.patch(copy.deepcopy(stock)), stock)]
    inputs = with_globals(length, *places) | {"output_attentions": True}
    found, expected = (x(**inputs) for x in encoders)
    real = inputs["attention_mask"].bool()
    assert_close(found[0][real], expected[0][real], atol=1e-4, rtol=0)
    assert_close(found.attentions, expected.attentions, atol=1e-4, rtol=0)
    assert_close(found.global_attentions, expected.global_attentions, atol=1e-4, rtol=0)
    assert_close(encoders[0](**inputs, return_dict=False), found.to_tuple())


@pytest.mark.parametrize("model_type", ["longformer", "bert", "t5"])
def test_asking_changes_no_output_or_gradient(model_type):
    options = {"window": 6, "dilation": [1, 1, 2, 3], "global_projections": True, "unpad": True}
    model = encoder_of(lfattn.patch(tiny(model_type), **options)).double().train()
    inputs = with_globals(50, [0, 2, 30], [11]) | {"seq_idx": (torch.arange(50) // 27).repeat(2, 1)}
    del inputs["attention_mask"]  # dropout follows the padded shape
    weights, runs = [x for name, x in model.named_parameters() if "pooler" not in name], []
    for asked in (False, True):
        torch.manual_seed(0)
        out = model(**inputs, output_attentions=asked)
        runs.append((out[0], torch.autograd.grad(out[0].sin().sum(), weights, retain_graph=True)))
    assert_close(*runs)
    assert torch.autograd.grad(out[0].sin().sum(), out.attentions[0])[0].any()


def test_whole_models_collect_them():
    audio, wave = tiny("wav2vec2", implementation="eager"), torch.randn(2, 4000)
    expected = audio(wave, output_attentions=True).attentions
    assert_close(lfattn.patch(audio)(wave, output_attentions=True).attentions, expected)
    bart = lfattn.patch(tiny("bart", AutoModelForSeq2SeqLM, "eager"), window=4)
    options = {"output_attentions": True, "return_dict_in_generate": True, "max_new_tokens": 2}
    assert bart.generate(**tokens(), **options).encoder_attentions[1].shape == (2, 4, 40, 40)


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_config_may_ask(when, tmp_path):
    model = tiny("bert", implementation="eager", output_attentions=when == "before")
    lfattn.patch(model, window=4).config.output_attentions = True
    model.save_pretrained(tmp_path)
    inputs = tokens()
    expected = model(**inputs).attentions
    assert expected[0].shape == (2, 4, 40, 40)
    assert_close(lfattn.from_pretrained(tmp_path)(**inputs).attentions, expected)
    assert model(**inputs, output_attentions=False).attentions is None


def test_loading_may_ask(tmp_path):
    lfattn.patch(tiny("bert"), window=4).save_pretrained(tmp_path)
    model = AutoModel.from_pretrained(tmp_path, output_attentions=True)
    assert not model(**tokens()).attentions[0][:, :, 5, 10:20].any()


@torch.no_grad()
def test_only_squares_have_a_limit():
    inputs = tokens(8200, 1) | {"output_attentions": True}
    with pytest.raises(ValueError, match="1 x 4 x 8200 x 8200 weights"):
        lfattn.patch(tiny("bert"), max_length=8200)(**inputs)
    model = lfattn.patch(tiny("longformer"), max_length=8200)
    assert model(**inputs).attentions[0].shape == (1, 4, 8200, 9)
    with pytest.raises(ValueError, match="block=4"):
        lfattn.patch(model, window=8, block=4)(**tokens(), output_attentions=True)


@pytest.mark.sweep
def test_the_example_finds_the_fact(tmp_path):
    assert "designed" in attention_map.draw(tmp_path / "map.png")
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")
