"""With `pooling="mean"`, does a head read the mean of its document, and of nothing else?"""

import copy
import pickle

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification as Classifier
from transformers import pipeline

import lfattn
from compile_tests.models.test_answers import CLOSE, encode
from compile_tests.support.models import saved, tiny, tokens, word_tokenizer, words
from lfattn.tools import cli


def both(stock, **options):
    return (lfattn.patch(copy.deepcopy(stock), pooling=x, **options) for x in ("first", "mean"))


@pytest.mark.parametrize("length", [30, 150])
@pytest.mark.parametrize(
    "model_type, options",
    [
        ("bert", {}),
        ("bert", {"trained_length": 40, "overlap": 10}),
        ("bert", {"window": 8, "unpad": True}),
        ("roberta", {"window": 8, "max_length": 200, "global_projections": True}),
        ("distilbert", {}),
        ("modernbert", {}),
        ("longformer", {}),
    ],
)
def test_only_the_first_token_changes(model_type, options, length):
    plain, model = both(tiny(model_type), **options)
    inputs = tokens(length)
    real, expected, found = inputs["attention_mask"].bool(), plain(**inputs)[0], model(**inputs)
    expected[:, 0] = torch.stack([x[y].mean(0) for x, y in zip(expected, real, strict=True)])
    assert_close(found[0][real], expected[real], **CLOSE)
    assert_close(model(**inputs, return_dict=False), found.to_tuple())


@pytest.mark.parametrize("model_type", ["bert", "albert", "big_bird"])
def test_each_kind_of_pooler_gets_the_mean(model_type):
    plain, model = both(tiny(model_type))
    ids = tokens(30)["input_ids"]
    dense = getattr(plain.pooler, "dense", plain.pooler)
    found = model(ids, output_hidden_states=True)
    assert_close(found.pooler_output, dense(plain(ids)[0].mean(1)).tanh())
    assert_close(found.hidden_states[-1], found.last_hidden_state)


def test_every_token_gets_its_share_of_the_gradient():
    plain, model = both(tiny("bert"), window=2, global_tokens="none")
    vectors = torch.randn(1, 90, 32, requires_grad=True)
    expected = plain.pooler(plain(inputs_embeds=vectors)[0].mean(1, keepdim=True))
    outputs = model(inputs_embeds=vectors).pooler_output, expected
    found, expected = (torch.autograd.grad(x.sum(), vectors)[0] for x in outputs)
    assert found.abs().sum(2).all()
    assert_close(found, expected)


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("way", ["inference", "gradients", "compiled"])
def test_padding_on_either_side_and_other_documents_stay_out(way):
    model = lfattn.patch(tiny("bert"), pooling="mean")
    rows = [encode("bert", x)[0]["input_ids"][0] for x in (300, 20, 90)]
    alone = torch.stack([model(x[None])[0][0, 0] for x in rows])
    run = torch.compile(model, fullgraph=True, backend="eager") if way == "compiled" else model
    with torch.set_grad_enabled(way == "gradients"):
        ids = pad_sequence(rows, True)
        assert_close(run(input_ids=ids, attention_mask=ids != 0)[0][:, 0], alone, **CLOSE)
        ids = pad_sequence(rows[::2], True, padding_side="left")
        assert_close(run(input_ids=ids, attention_mask=ids != 0)[0][:, 0], alone[::2], **CLOSE)
        numbers = torch.repeat_interleave(torch.tensor([302, 22, 92]))
        packed = run(input_ids=torch.cat(rows)[None], seq_idx=numbers[None])[0]
        assert_close(packed[0, [0, 302, 324]], alone, **CLOSE)


def test_a_short_text_that_is_padded_on_the_left_is_pooled_too():
    plain, model = both(tiny("bert"))
    inputs = {name: x.flip(1) for name, x in tokens(30).items()}
    assert_close(model(**inputs)[0][1, 0], plain(**inputs)[0][1, 7:].mean(0))


@torch.no_grad()
def test_it_stays_with_the_model(tmp_path):
    stock, tokenizer = tiny("bert", Classifier), word_tokenizer()
    plain, model = both(stock)
    inputs = tokenizer(words(200), return_tensors="pt")
    expected = model(**inputs).logits
    assert not torch.allclose(plain(**inputs).logits, expected, atol=1e-2)
    assert "is the mean" in str(lfattn.describe(model))

    cli.main(["convert", saved(stock, tmp_path / "a"), str(tmp_path / "b"), "--pooling", "mean"])
    model.save_pretrained(tmp_path / "c")
    adapted = get_peft_model(copy.deepcopy(model), LoraConfig(task_type="SEQ_CLS"))
    adapted.save_pretrained(tmp_path / "d")
    for other in (
        Classifier.from_pretrained(tmp_path / "b"),
        Classifier.from_pretrained(tmp_path / "c"),
        PeftModel.from_pretrained(copy.deepcopy(stock), tmp_path / "d"),
        pickle.loads(pickle.dumps(model)),
        lfattn.patch(copy.deepcopy(stock), **lfattn.describe(model).options),
        lfattn.patch(copy.deepcopy(model)),
    ):
        assert_close(other(**inputs).logits, expected)
    (found,) = pipeline("text-classification", str(tmp_path / "c"), tokenizer=tokenizer)(words(200))
    assert found["score"] == pytest.approx(float(expected.softmax(1).max()))
    assert_close(lfattn.patch(model, pooling="first")(**inputs).logits, plain(**inputs).logits)


@pytest.mark.parametrize("model_type", ["bart", "layoutlmv3", "llama", "vit"])
def test_a_model_whose_head_would_not_get_it_is_refused(model_type):
    model = tiny(model_type)
    with pytest.raises(lfattn.UnsupportedModelError, match='pooling="mean" can\'t be honoured'):
        lfattn.patch(model, pooling="mean")
    assert not lfattn.describe(model).patched


def test_another_kind_is_refused():
    with pytest.raises(ValueError, match="Use 'first' or 'mean'"):
        lfattn.patch(tiny("bert"), pooling="max")
