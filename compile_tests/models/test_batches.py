"""In inference, does a batch cost what its texts cost one at a time, and give what they give?"""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from transformers import (
    AutoModelForMultipleChoice,
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
)

import lfattn
from compile_tests.models.test_overlap import CLOSE, SERVED
from compile_tests.support.internals import encoder_of
from compile_tests.support.models import tiny, tokens

LENGTHS = (20, 400, 66, 23, 150)


def batch(model, lengths=LENGTHS, side="right"):
    rows = [tokens(x, 1)["input_ids"][0] for x in lengths]
    pad = getattr(getattr(model, "config", None), "pad_token_id", 0) or 0
    ids = torch.nn.utils.rnn.pad_sequence(rows, True, pad, side)
    mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(x) for x in rows], True, 0, side)
    return {"input_ids": ids, "attention_mask": mask}, rows


def flops(run):
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("model_type", ["bert", *(x for x in SERVED if x != "bert")])
@torch.no_grad()
def test_every_type_gives_each_text_its_own_outputs(model_type):
    model = encoder_of(lfattn.patch(tiny(model_type)))
    inputs, rows = batch(model, (30, 400, 150))
    found = model(**inputs, output_hidden_states=True)
    assert {x.shape[:2] for x in (found[0], *found.hidden_states)} == {(3, 400)}
    for at, row in enumerate(rows):
        alone = model(input_ids=row[None], attention_mask=torch.ones_like(row)[None])
        assert_close(found[0][at, : len(row)], alone[0][0], **CLOSE)
        if alone.get("pooler_output") is not None:
            assert_close(found.pooler_output[at], alone.pooler_output[0], **CLOSE)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("model_type", ["bert", "modernbert", "xlm"])
@torch.no_grad()
def test_the_work_is_that_of_the_texts_alone(model_type, side):
    model = lfattn.patch(tiny(model_type))
    inputs, rows = batch(model, (20, 2000, 66, 23, 600), side)
    alone = flops(lambda: [model(x[None]) for x in rows])
    assert flops(lambda: model(**inputs)) < 1.05 * alone


@pytest.mark.parametrize("has_gradients", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("options", [{}, {"window": 8}, {"trained_length": 40}, {"unpad": True}])
@pytest.mark.parametrize("model_type", ["bert", "roberta", "albert"])
def test_a_pooler_reads_a_text_that_is_padded_on_the_left(model_type, options, has_gradients):
    model = lfattn.patch(tiny(model_type, AutoModelForSequenceClassification), **options)
    inputs, rows = batch(model, side="left")
    with torch.set_grad_enabled(has_gradients):
        assert_close(
            model(**inputs).logits, torch.cat([model(x[None]).logits for x in rows]), **CLOSE
        )


def test_also_when_compiled_and_with_the_weights_in_their_places():
    model = lfattn.patch(tiny("bert", AutoModelForSequenceClassification))
    inputs, rows = batch(model, (100, 30), "left")
    alone = [model(x[None], output_attentions=True) for x in rows]
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    assert_close(compiled(**inputs).logits, torch.cat([x.logits for x in alone]), **CLOSE)
    weights = model(**inputs, output_attentions=True).attentions[1]
    assert_close(weights[1, :, 70:, 70:], alone[1].attentions[1][0], **CLOSE)


def test_padding_on_the_left_that_cannot_be_moved_is_refused():
    model = lfattn.patch(tiny("bert", AutoModelForSequenceClassification), window=8, block=4)
    with pytest.raises(ValueError, match="padded on the left"):
        model(**batch(model, side="left")[0])


@pytest.mark.parametrize("has_gradients", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("options", [{}, {"unpad": True}])
def test_a_reader_gives_padding_no_chance(options, has_gradients):
    model = lfattn.patch(tiny("bert", AutoModelForQuestionAnswering), **options)
    (inputs, rows), first = batch(model), torch.tensor([5])
    alone = [model(x[None], start_positions=first, end_positions=first + 2) for x in rows]
    inputs |= {"start_positions": first.repeat(5), "end_positions": first.repeat(5) + 2}
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    for run in (model, compiled)[: 1 + (not options)]:
        with torch.set_grad_enabled(has_gradients):
            found = run(**inputs)
        assert_close(found.loss, torch.stack([x.loss for x in alone]).mean(), **CLOSE)
        chances = found.end_logits.softmax(1)[inputs["attention_mask"] == 1]
        assert_close(chances, torch.cat([x.end_logits[0].softmax(0) for x in alone]), **CLOSE)
    assert_close(model(**inputs, return_dict=False)[0], found.loss, **CLOSE)


@torch.no_grad()
def test_a_heads_keywords_reach_each_text():
    model = lfattn.patch(tiny("bert", AutoModelForMultipleChoice))
    inputs, _ = batch(model, (400, 100))
    inputs["global_attention_mask"] = inputs["input_ids"] % 9 == 0
    inputs = {name: x[None] for name, x in inputs.items()}
    with torch.enable_grad():
        expected = model(**inputs).logits
    assert_close(model(**inputs).logits, expected, **CLOSE)


@torch.no_grad()
def test_a_hook_within_sees_the_whole_batch_once():
    model, seen = lfattn.patch(tiny("bert")), []
    model.encoder.layer[0].output.register_forward_hook(lambda *x: seen.append(x[2].shape))
    model(**batch(model)[0])
    assert seen == [(5, 400, 32)]


@pytest.mark.parametrize("backend", ["tvm", "chunks"])
@pytest.mark.parametrize("way", ["inference", "unpad", "packed", "packed and compiled"])
def test_a_nan_stays_in_its_own_text(way, backend):
    model = lfattn.patch(tiny("bert"), unpad=way == "unpad")
    clean, mask = torch.randn(2, 150, 32), torch.ones(2, 150, dtype=torch.long)
    mask[0, 40:] = 0
    spoilt = clean.clone()
    spoilt[0, 38] = torch.nan

    def read(vectors):
        if "packed" not in way:
            return model(inputs_embeds=vectors, attention_mask=mask)[0][mask == 1]
        run = torch.compile(model, fullgraph=True, backend="eager") if "compiled" in way else model
        second = (torch.arange(190) >= 40).long()[None]
        return run(inputs_embeds=vectors[mask == 1][None], seq_idx=second)[0][0]

    with lfattn.use_backend(backend), torch.set_grad_enabled(way != "inference"):
        found, expected = read(spoilt), read(clean)
    assert found[:40].isnan().all()
    assert_close(found[40:], expected[40:])


@pytest.mark.parametrize(
    "model_type, cause",
    [
        ("mobilebert", "trigram_input"),
        ("deberta-v2", "conv_kernel_size"),
        ("tapas", "reset_position_index_per_cell"),
        ("t5", "its decoder"),
        ("bart", "its decoder"),
    ],
)
def test_packing_is_refused_where_one_document_would_reach_another(model_type, cause):
    model, ids = lfattn.patch(tiny(model_type)), tokens()["input_ids"]
    more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with pytest.raises(ValueError, match=f"can't keep packed documents apart.*{cause}"):
        model(ids, seq_idx=(torch.arange(40) // 20).expand(2, -1), **more)


def test_packing_is_refused_where_documents_would_compete_for_an_expert():
    encoder = lfattn.patch(tiny("switch_transformers", expert_capacity=39)).encoder
    with pytest.raises(ValueError, match="with expert_capacity set"):
        encoder(tokens()["input_ids"], seq_idx=(torch.arange(40) // 20).expand(2, -1))


@torch.no_grad()
def test_a_batch_that_fits_is_stocks_at_every_position():
    stock = tiny("bert")
    inputs, _ = batch(stock, (66, *[3] * 9))
    assert_close(lfattn.patch(copy.deepcopy(stock))(**inputs)[0], stock(**inputs)[0], **CLOSE)
