"""Does `patch` choose by the head, and does each option change only what it names?"""

import copy
import pickle

import pytest
import torch
import transformers
from torch.testing import assert_close

import lfattn
from compile_tests.models.test_answers import CLOSE, encode
from compile_tests.support.models import tiny, tokens

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def head(task, model_type="bert", **changes):
    auto = getattr(transformers, f"AutoModelFor{task}")
    return tiny(model_type, auto, **{"max_position_embeddings": 512} | changes)


@pytest.mark.parametrize(
    "task, labels, period, window, overlap, balance",
    [
        ("TokenClassification", 2, 128, 128, 16, False),
        ("QuestionAnswering", 2, 384, 256, 48, True),
        ("SequenceClassification", 1, 256, 170, 0, 0.5),
        ("SequenceClassification", 2, 256, 170, 0, False),
        ("MaskedLM", 2, 512, 512, 0, False),
    ],
)
@torch.no_grad()
def test_each_head(task, labels, period, window, overlap, balance):
    stock = head(task, num_labels=labels)
    model = lfattn.patch(copy.deepcopy(stock))
    found = lfattn.describe(model)
    assert (found.period, found.overlap, found.balance) == (period, overlap, balance)
    assert (found.full_length, found.max_length, sum(found.layers[0].window)) == (512, None, window)
    assert found.options == {"max_length": "any", "trained_length": None}

    # A text that fits, alone and beside a long one, also in a graph for any length.
    inputs = tokens(900)
    inputs["attention_mask"][1, 512:] = 0
    expected = stock.bert(inputs["input_ids"][1:, :512])[0]
    assert_close(model.bert(inputs["input_ids"][1:, :512])[0], expected, **CLOSE)
    compiled = torch.compile(model.bert, fullgraph=True, dynamic=True, backend="eager")
    assert_close(compiled(**inputs)[0][1:, :512], expected, **CLOSE)

    seen = []
    model.bert.embeddings.position_embeddings.register_forward_pre_hook(lambda _, x: seen.extend(x))
    model(inputs["input_ids"][:1])
    assert seen[0].max() == period - 1


def test_an_optimizer_that_was_made_before_trains_the_positions():
    model = tiny("bert")
    before = dict(model.named_parameters())
    after = dict(lfattn.patch(model).named_parameters())
    assert before.keys() == after.keys()
    assert all(before[name] is after[name] for name in before)


@pytest.mark.parametrize("model_type", ["modernbert", "longformer", "t5", "layoutlmv3", "eurobert"])
@torch.no_grad()
def test_no_text_model_has_a_limit(model_type):
    model = lfattn.patch(tiny(model_type))
    assert lfattn.describe(model).max_length is None
    encoder = model.encoder if model_type == "t5" else model
    assert encoder(**tokens(4200, 1))[0].isfinite().all()


@pytest.mark.parametrize(
    "option",
    [
        {"dilation": 1},
        {"dilation": [1, 1, 1, 1]},
        {"block": 1},
        {"layers": {}},
        {"layers": {0: {"dilation": 1}}},
        {"global_projections": False},
        {"global_tokens": "question"},
        {"max_length": "any"},
        {"unpad": False},
    ],
    ids=str,
)
def test_an_option_at_its_default_changes_nothing(option):
    models = [lfattn.patch(head("QuestionAnswering"), **x) for x in ({}, option)]
    for inputs in (tokens(300), encode("bert", 6, 700)[0]):
        assert_close(*(x(**inputs)[0] for x in models))


def test_global_tokens_leave_a_short_input_and_the_rest_alone():
    stock, short, long = tiny("bert"), tokens(60), tokens(100)
    bare, first = (lfattn.patch(copy.deepcopy(stock), global_tokens=x) for x in (None, "first"))
    marks = (torch.arange(100) == 0).expand(2, -1)
    assert_close(first(**short)[0], stock(**short)[0])
    assert_close(bare(**short, global_attention_mask=marks[:, :60])[0], stock(**short)[0])
    assert_close(first(**long)[0], bare(**long, global_attention_mask=marks)[0])


@pytest.mark.parametrize(
    "option",
    [{"window": 66}, {"dilation": 2}, {"layers": {0: {"window": 8}}}, {"global_projections": True}],
    ids=str,
)
def test_a_pattern_holds_at_every_length(option):
    stock, inputs = tiny("bert"), tokens(60)
    model = lfattn.patch(copy.deepcopy(stock), **option)
    assert lfattn.describe(model).full_length is None
    assert not torch.allclose(model(**inputs)[0][0], stock(**inputs)[0][0], atol=0.01)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"trained_length": 24, "balance": True},
        {"window": 8, "global_projections": True},
        {"max_length": 200, "overlap": 2, "trained_length": 40, "unpad": True},
    ],
    ids=str,
)
def test_patching_again_loses_nothing(options, tmp_path):
    model, (inputs, _) = lfattn.patch(tiny("bert"), **options), encode("bert", 6, 100)
    model.save_pretrained(tmp_path)
    for again in (lfattn.from_pretrained(tmp_path), pickle.loads(pickle.dumps(model))):
        assert lfattn.describe(lfattn.patch(again)) == lfattn.describe(model)
        assert_close(again.state_dict(), model.state_dict())
        assert_close(again(**inputs)[0], model(**inputs)[0])
    fresh = lfattn.describe(lfattn.patch(tiny("bert")))
    assert lfattn.describe(lfattn.patch(lfattn.unpatch(model))) == fresh


def test_options_in_two_calls_are_those_in_one():
    first, second = {"trained_length": 48, "global_tokens": "first"}, {"trained_length": 32}
    twice = lfattn.patch(lfattn.patch(tiny("bert"), **first), **second)
    assert lfattn.describe(twice) == lfattn.describe(lfattn.patch(tiny("bert"), **first | second))


def test_a_model_loaded_under_another_head_keeps_its_reading(tmp_path):
    model, inputs = lfattn.patch(head("TokenClassification")), tokens(600)
    model.save_pretrained(tmp_path)
    base = lfattn.patch(transformers.AutoModel.from_pretrained(tmp_path))
    rebuilt = lfattn.patch(head("TokenClassification").bert, **lfattn.describe(base).options)
    for each in (base, rebuilt):
        assert_close(each(**inputs)[0], model.bert(**inputs)[0], **CLOSE)


@pytest.mark.parametrize("task", ["TokenClassification", "QuestionAnswering"])
def test_a_new_head_on_a_converted_encoder_gets_its_own_defaults_when_patched(task, tmp_path):
    lfattn.patch(head("MaskedLM")).save_pretrained(tmp_path / "encoder")
    auto = getattr(transformers, f"AutoModelFor{task}")
    model = auto.from_pretrained(tmp_path / "encoder")
    assert lfattn.describe(model).layers[0].global_tokens == "question"
    model.save_pretrained(tmp_path / "as if trained so")
    trained = auto.from_pretrained(tmp_path / "as if trained so")
    assert lfattn.describe(lfattn.patch(trained)) == lfattn.describe(model)
    model = lfattn.patch(auto.from_pretrained(tmp_path / "encoder"))
    assert lfattn.describe(model) == lfattn.describe(lfattn.patch(head(task)))


@pytest.mark.parametrize("strict", [True, False])
def test_weights_with_a_longer_table_name_the_options(strict):
    trained = lfattn.patch(head("SequenceClassification"), max_length=4096)
    model = lfattn.patch(head("SequenceClassification"))
    with pytest.raises(RuntimeError, match=r"lfattn.patch\(model, max_length=4096\)"):
        model.load_state_dict(trained.state_dict(), strict=strict)
    lfattn.patch(model, max_length=4096).load_state_dict(trained.state_dict())
    assert_close(model(**(inputs := tokens(700))).logits, trained(**inputs).logits)


@pytest.mark.parametrize("model_type", ["vit", "dinov2", "siglip_vision_model"])
@torch.no_grad()
def test_an_image_gets_a_window_only_if_asked(model_type, tmp_path):
    stock, pixels = tiny(model_type), torch.randn(1, 3, 120, 120)
    options = {} if model_type == "dinov2" else {"interpolate_pos_encoding": True}
    expected = stock(pixels, **options)[0]
    lfattn.patch(model := copy.deepcopy(stock)).save_pretrained(tmp_path)
    for each in (model, lfattn.from_pretrained(tmp_path)):
        assert_close(each(pixels, **options)[0], expected, **CLOSE)
    assert not torch.allclose(
        lfattn.patch(model, window=64)(pixels, **options)[0], expected, atol=0.01
    )


@pytest.mark.parametrize("place", ["embeddings", "embeddings.word_embeddings", "encoder.layer.1"])
def test_an_explainers_hook_gets_a_row_for_each_token_or_an_error(place):
    model, inputs, seen = lfattn.patch(head("TokenClassification")), tokens(600), []
    model.bert.get_submodule(place).register_forward_hook(lambda *x: seen.append(x[2].shape[1]))
    with pytest.raises(ValueError, match=f"hook on {place} .*overlap=0"):
        model(**inputs)
    lfattn.patch(model, overlap=0)(**inputs)
    assert seen == [600]


def test_tapas_tells_every_row_apart_or_says_how():
    model = lfattn.patch(head("TableQuestionAnswering", "tapas"))
    inputs, types = tokens(603, 1), torch.zeros(1, 603, 7, dtype=torch.long)
    types[0, 3:, :2], types[0, 3:, 2] = 1, torch.arange(600) // 6 + 1
    with pytest.raises(ValueError, match=r"100 rows.*max_num_rows to 101"):
        model(inputs["input_ids"], token_type_ids=types)
    model.config.max_num_rows = 101
    assert len(model(inputs["input_ids"], token_type_ids=types).logits[0, 3::6].unique()) == 100
