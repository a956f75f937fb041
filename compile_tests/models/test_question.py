"""Is a pair's shorter text global, with positions of its own, wherever it stands?"""

import pytest
import torch
from torch.testing import assert_close

import lfattn
from compile_tests.models.test_answers import CLOSE, MARKS, encode
from compile_tests.support.models import tiny, word_tokenizer, words


def global_tokens(model, inputs):
    weights = model(**inputs, output_attentions=True).attentions[0][0, 0]
    return (weights > 0).all(1).nonzero()[:, 0].tolist()


@pytest.mark.parametrize("stray", [None, 30, 75])
@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("model_type", MARKS)
def test_first_or_last_and_whatever_the_document_holds(model_type, is_first, stray):
    inputs, before = encode(model_type, *((6, 100) if is_first else (100, 6)))
    length, (separator,) = inputs["input_ids"].shape[1], MARKS[model_type][2]
    if stray:
        inputs["input_ids"][0, stray] = separator
    expected = [*range(before)] if is_first else [0, *range(101, length)]
    assert global_tokens(lfattn.patch(tiny(model_type)), inputs) == expected


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_a_separator_makes_no_pair_of_a_single_text(model_type):
    inputs, _ = encode(model_type, 100)
    inputs["input_ids"][0, 9] = inputs["input_ids"][0, -1]
    model = lfattn.patch(tiny(model_type, sep_token_id=int(inputs["input_ids"][0, -1])))
    assert global_tokens(model, inputs) == [0, 101]


def test_inputs_that_masked_lm_has_joined_are_no_pair():
    ids = torch.cat([encode("distilbert", x)[0]["input_ids"] for x in (20, 80)], 1)
    assert global_tokens(lfattn.patch(tiny("distilbert")), {"input_ids": ids}) == [0, 103]


@pytest.mark.parametrize("options", [{}, {"window": 8, "global_tokens": "question"}])
def test_two_long_texts_have_no_question(options):
    inputs, _ = encode("bert", 100, 90)
    assert global_tokens(lfattn.patch(tiny("bert"), **options), inputs) == [0, 192]


@pytest.mark.parametrize("overlap", [0, 8])
def test_a_question_at_the_end_has_positions_that_the_document_does_not_use(overlap):
    model, (inputs, _), seen = (
        lfattn.patch(tiny("bert"), overlap=overlap),
        encode("bert", 300, 6),
        [],
    )
    model.embeddings.position_embeddings.register_forward_pre_hook(lambda _, x: seen.extend(x))
    model.embeddings.word_embeddings.register_forward_pre_hook(lambda _, x: seen.extend(x))
    model(**inputs)
    ids, positions = (x[0].tolist() for x in seen)
    start = ids.index(3)
    assert positions[start : start + 8] == list(range(58, 66))
    assert set(positions[1:start]) == set(range(1, 58))


@pytest.mark.parametrize("model_type", MARKS)
def test_it_is_found_in_vectors_too(model_type):
    model, (inputs, _) = lfattn.patch(tiny(model_type)), encode(model_type, 100, 6)
    expected, ids = model(**inputs)[0], inputs.pop("input_ids")
    found = model(inputs_embeds=model.get_input_embeddings()(ids), **inputs)[0]
    assert_close(found, expected, **CLOSE)


@pytest.mark.parametrize("side", ["right", "left"])
def test_question_mask_is_the_same_rule(side):
    texts = [words(5), words(120), words(90)], [words(100), words(7), words(9)]
    inputs = word_tokenizer(padding_side=side)(*texts, padding=True, return_tensors="pt")
    model, mask = lfattn.patch(tiny("bert")), lfattn.question_mask(inputs)
    assert mask.sum(1).tolist() == [7, 10, 12]
    assert_close(model(**inputs)[0], model(**inputs, global_attention_mask=mask)[0])
    assert lfattn.question_mask(inputs, 0).sum(1).tolist() == [7, 122, 92]
