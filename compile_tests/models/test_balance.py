"""Do a question's tokens keep the share of attention that they had at the trained length?"""

import copy
import math

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification as Classifier
from transformers import AutoModelForTokenClassification as Tagger

import lfattn
from compile_tests.models import sweep
from compile_tests.models.test_answers import CLOSE, encode
from compile_tests.support.internals import Target
from compile_tests.support.models import pair_mask, saved, tiny
from compile_tests.support.tools import long_text
from lfattn.tools import cli


@pytest.mark.parametrize("overlap", [0, 10])
@pytest.mark.parametrize("length", [41, 100, 700])
def test_with_equal_scores_each_row_gives_the_question_its_trained_share(length, overlap):
    model = tiny("bert", implementation="eager")
    for x in model.encoder.layer[0].attention.self.query.parameters():
        torch.nn.init.zeros_(x)
    lfattn.patch(model, trained_length=40, overlap=overlap, balance=True)
    inputs, question = encode("bert", 6, length - 9)
    weights = model(**inputs, output_attentions=True).attentions[0]
    assert_close(weights[..., :question].sum(3), torch.full((1, 4, length), question / 40))


@pytest.mark.parametrize(
    "model_type, balance",
    [("bert", True), ("bert", 0.5), ("mpnet", True), ("deberta-v2", True), ("t5", True)],
)
def test_outputs_and_gradients_are_stocks_under_that_bias(model_type, balance):
    stock = tiny(model_type, implementation="eager", max_position_embeddings=120)
    model = lfattn.patch(
        copy.deepcopy(stock), max_length=1, trained_length=40, balance=balance, overlap=0
    )
    inputs, real = {"input_ids": torch.randint(7, 99, (1, 90))}, torch.ones(1, 90, dtype=torch.bool)
    inputs["attention_mask"], is_global = real.long(), (torch.arange(90) < 5)[None]
    mask = pair_mask(real, lfattn.describe(model).layers[0].window[0], is_global)
    for row in mask[0, 0]:
        row[:5] += balance * math.log(int((row[5:] == 0).sum()) / 35)
    places, tables = {}, Target(stock).tables
    if tables.is_absolute:
        places["position_ids"] = (
            torch.tensor([[*range(40), *range(5, 40), *range(5, 20)]]) + tables.first
        )
    with sweep.MaskedSoftmax(mask, [True]):
        expected = sweep.outcome(stock, inputs | places, real)
    found = sweep.outcome(model, inputs | {"global_attention_mask": is_global}, real)
    assert sweep.distance(found, expected) < 1e-4


@pytest.mark.sweep
@torch.no_grad()
@pytest.mark.parametrize("unpad", [False, True])
def test_each_document_goes_by_its_own_length(unpad):
    stock = tiny("bert")
    model = lfattn.patch(copy.deepcopy(stock), trained_length=40, balance=True, unpad=unpad)
    rows = [encode("bert", *x)[0] for x in ((6, 200), (3, 20), (12, 70))]
    alone = [model(**x)[0][0] for x in rows]
    assert_close(alone[1], stock(**rows[1])[0][0])
    columns = {name: [x[name][0] for x in rows] for name in rows[0]}
    padded = {name: torch.nn.utils.rnn.pad_sequence(x, True) for name, x in columns.items()}
    padded["attention_mask"] = (padded["input_ids"] != 0).long()
    packed = {name: torch.cat(x)[None] for name, x in columns.items()}
    packed["seq_idx"] = torch.repeat_interleave(torch.tensor([len(x) for x in alone]))[None]
    for run in (model, torch.compile(model, fullgraph=True, dynamic=True, backend="eager")):
        assert_close(run(**padded)[0][padded["attention_mask"] == 1], torch.cat(alone), **CLOSE)
        assert_close(run(**packed)[0][0], torch.cat(alone), **CLOSE)


@torch.no_grad()
def test_the_heads_are_merged_with_no_copy():
    model, (inputs, _) = lfattn.patch(tiny("bert"), balance=True), encode("bert", 6, 100)
    model(**inputs)  # builds the kernel
    with torch.profiler.profile(record_shapes=True) as profile:
        model(**inputs)
    cloned = [x.input_shapes[0] for x in profile.events() if x.name == "aten::clone"]
    assert [1, 109, 4, 8] not in cloned


def test_it_is_checked_and_saved(tmp_path):
    for model_type, options in (("bert", {"window": 8}), ("modernbert", {}), ("vit", {})):
        with pytest.raises(ValueError, match="balance is for"):
            lfattn.patch(tiny(model_type), balance=True, **options)
    cli.main(["convert", saved(tiny("bert"), tmp_path / "a"), str(tmp_path / "b"), "--balance"])
    model, (inputs, _) = lfattn.from_pretrained(tmp_path / "b"), encode("bert", 6, 100)
    assert "trained share" in str(lfattn.describe(model))
    assert_close(model(**inputs)[0], lfattn.patch(tiny("bert"), balance=True)(**inputs)[0])
    assert not torch.allclose(
        model(**inputs)[0], lfattn.patch(tiny("bert"))(**inputs)[0], atol=0.01
    )


@pytest.mark.parametrize("balance", [-0.1, 1.5, math.nan, "half"])
def test_a_strength_out_of_range_is_refused(balance):
    with pytest.raises((TypeError, ValueError), match="balance must be"):
        lfattn.patch(tiny("bert"), balance=balance)


@pytest.mark.parametrize("balance", [np.float32(0.25), True])
def test_a_saved_ranker_keeps_its_strength_when_it_is_patched_again(balance, tmp_path):
    stock, (inputs, _) = tiny("bert", Classifier, num_labels=1), encode("bert", 6, 100)
    model = lfattn.patch(stock, balance=balance)
    loaded = lfattn.patch(lfattn.from_pretrained(saved(model, tmp_path)))
    assert lfattn.describe(loaded).balance == balance
    assert_close(loaded(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize(
    "head, labels, expected", [(Classifier, 1, 0.5), (Classifier, 3, False), (Tagger, 3, False)]
)
def test_a_ranker_gives_up_its_balance_under_a_new_head(head, labels, expected, tmp_path):
    folder = saved(lfattn.patch(tiny("bert", Classifier, num_labels=1)), tmp_path)
    model = head.from_pretrained(folder, num_labels=labels, ignore_mismatched_sizes=True)
    assert lfattn.describe(lfattn.patch(model)).balance == expected


@pytest.mark.sweep
@pytest.mark.parametrize("characters", [2500, 5000])
def test_a_long_passage_with_the_answer_outranks_a_short_one_without(characters):
    ranker = lfattn.patch(CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2"))
    filler = long_text()[:characters]
    answer = "Clara Voss designed the Ostrey lighthouse. "
    passages = ["A lighthouse is a tower that guides ships.", filler, answer + filler]
    ranked = ranker.rank("Who designed the Ostrey lighthouse?", passages)
    assert [x["corpus_id"] for x in ranked] == [2, 0, 1]
