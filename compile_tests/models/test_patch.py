"""Does a patched encoder compute what the stock one would under the same pattern?"""

import copy
import importlib.metadata
import pickle

import pytest
import torch
from torch.testing import assert_close
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForMultipleChoice,
    AutoModelForSequenceClassification,
    BertPreTrainedModel,
)

import lfattn
from benchmarks.memory import peak_of
from compile_tests.support.internals import FAMILIES
from compile_tests.support.models import ends, pair_mask, tiny, tokens
from compile_tests.support.tools import backends_used, run_python

every_type = pytest.mark.parametrize(
    "model_type", ["albert", "bert", "distilbert", "electra", "roberta", "xlm-roberta"]
)
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def hidden(model, real=None, **inputs):
    out = model(**inputs).last_hidden_state
    return out[(inputs["attention_mask"] if real is None else real).bool()]


def under_mask(stock, inputs, reach, is_global):
    real = inputs["attention_mask"]
    return hidden(stock, real, **inputs | {"attention_mask": pair_mask(real, reach, is_global)})


@pytest.mark.parametrize("model_type", ["bert", "mpnet"])
def test_a_short_query_gives_stocks_results_and_needs_no_kernel(model_type):
    stock, inputs = tiny(model_type), tokens(12)
    model, upstream = lfattn.patch(copy.deepcopy(stock), max_length=64), torch.randn(2, 12, 32)
    with backends_used() as used:
        found, expected = (x(**inputs).last_hidden_state for x in (model, stock))
    assert not used
    assert_close(found, expected, **CLOSE)
    found.backward(upstream)
    expected.backward(upstream)
    assert_close(*([p.grad for p in m.parameters()] for m in (model, stock)), **CLOSE)


@pytest.mark.parametrize("length", [1, 2, 9, 10, 11, 12, 31, 32])
def test_a_short_query_gives_stocks_results_within_the_bias_table_and_past_it(length):
    stock = tiny("t5", relative_attention_max_distance=10, relative_attention_num_buckets=8)
    model, ids = lfattn.patch(copy.deepcopy(stock)), tokens(length)["input_ids"]
    assert_close(model.encoder(ids)[0], stock.encoder(ids)[0], **CLOSE)


@every_type
def test_equals_stock_under_the_same_mask(model_type):
    stock, inputs = tiny(model_type), tokens()
    model = lfattn.patch(copy.deepcopy(stock), window=8, max_length=64)
    with backends_used() as used:
        found = hidden(model, **inputs)
    assert used == ["tvm", "tvm"]
    expected = under_mask(stock, inputs, 4, ends(inputs["attention_mask"]))
    assert_close(found, expected, **CLOSE)
    assert not torch.allclose(found, hidden(stock, **inputs), atol=1e-2)
    upstream = torch.randn_like(found)
    found.backward(upstream)
    expected.backward(upstream)
    assert_close(*([p.grad for p in m.parameters()] for m in (model, stock)), **CLOSE)


@pytest.mark.sweep
@every_type
def test_fullgraph_past_the_trained_length(model_type):
    model = lfattn.patch(tiny(model_type, AutoModelForMaskedLM))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (150, 301):
            inputs = tokens(length)
            assert_close(compiled(**inputs).logits, model(**inputs).logits, **CLOSE)


@pytest.mark.parametrize("rule", ["ends", "first", "none", [5, 6]])
def test_global_token_rules_and_the_mask_that_replaces_them(rule):
    stock, inputs = tiny("bert"), tokens()
    inputs["attention_mask"][0, :3] = 0
    inputs["input_ids"][0, 20], inputs["input_ids"][1, 9] = 5, 6
    chosen = {"ends": ([3, 39], [0, 32]), "first": ([3], [0]), "none": ([], [])}
    is_global = torch.zeros(2, 40, dtype=torch.bool)
    is_global[0, chosen.get(str(rule), ([20], [9]))[0]] = True
    is_global[1, chosen.get(str(rule), ([20], [9]))[1]] = True
    model = lfattn.patch(copy.deepcopy(stock), window=8, global_tokens=rule)
    assert_close(hidden(model, **inputs), under_mask(stock, inputs, 4, is_global), **CLOSE)
    given = torch.rand(2, 40) < 0.1
    found = hidden(model, **inputs, global_attention_mask=given)
    assert_close(found, under_mask(stock, inputs, 4, given), **CLOSE)


@pytest.mark.parametrize("model_type", ["bert", "albert"])
def test_exceptions_by_layer(model_type):
    model = lfattn.patch(
        tiny(model_type), window=2, layers={1: {"window": 6}}, global_tokens="none"
    )
    embeddings = torch.randn(1, 30, 32, requires_grad=True)
    model(inputs_embeds=embeddings).last_hidden_state[0, 15, 0].backward()
    assert embeddings.grad[0].any(1).nonzero().flatten().tolist() == list(range(11, 20))
    assert [layer.window for layer in lfattn.describe(model).layers] == [(1, 1), (3, 3)]
    assert "| 1      | -3 to +3 |" in str(lfattn.describe(model))


# Where stock doesn't split by position, the sweep checks that a patched model doesn't either.
@pytest.mark.parametrize(
    "how", ["seq_idx", "cu_seq_lens_q", *["position_ids"] * FAMILIES["bert"].splits]
)
@pytest.mark.parametrize("model_type, start", [("bert", 0), ("roberta", 2)])
def test_packed_documents_equal_separate_ones(how, model_type, start):
    model, ids = lfattn.patch(tiny(model_type), window=8), tokens(batch=1)["input_ids"]
    inputs = {"position_ids": start + torch.cat([torch.arange(25), torch.arange(15)])[None]}
    if how != "position_ids":
        inputs = {"attention_mask": torch.ones_like(ids)}
        inputs[how] = (
            (torch.arange(40) >= 25)[None] if how == "seq_idx" else torch.tensor([0, 25, 40])
        )
    apart = [model(part).last_hidden_state for part in ids.split(25, 1)]
    assert_close(model(ids, **inputs).last_hidden_state, torch.cat(apart, 1), **CLOSE)


def test_multiple_choice_takes_a_mask_for_each_choice():
    model = lfattn.patch(tiny("bert", AutoModelForMultipleChoice), window=4)
    inputs = tokens(batch=6) | {"global_attention_mask": torch.rand(6, 40) < 0.2}
    expected = model.classifier(model.bert(**inputs).pooler_output).view(2, 3)
    assert_close(model(**{k: x.view(2, 3, 40) for k, x in inputs.items()}).logits, expected)


@pytest.mark.parametrize("model_type, reserved", [("bert", 0), ("roberta", 2)])
def test_positions_are_copied(model_type, reserved):
    model = tiny(model_type)
    old = model.embeddings.position_embeddings.weight.clone()
    new = lfattn.patch(model, max_length=4096).embeddings.position_embeddings.weight
    assert len(new) == model.config.max_position_embeddings == 4096 + reserved
    assert torch.equal(new[: 2 * 66 - reserved], torch.cat([old, old[reserved:]]))
    assert model(torch.full((1, 4096), 9)).last_hidden_state.isfinite().all()


def test_sinusoids_go_on():
    def table(model):
        return model.embeddings.position_embeddings.weight

    config = tiny("distilbert", sinusoidal_pos_embds=True).config
    short = lfattn.patch(AutoModel.from_config(config), max_length=200)
    config.max_position_embeddings = 200
    assert_close(table(short), table(AutoModel.from_config(config)))

    # distilbert-base-cased's config says the same, but its table was learned.
    learned = AutoModel.from_config(config)
    before = torch.nn.init.normal_(table(learned), std=0.02).clone()
    assert_close(table(lfattn.patch(learned, max_length=400)), before.repeat(2, 1))


@every_type
def test_global_projections_start_as_copies_and_always_get_gradients(model_type):
    plain, inputs = lfattn.patch(tiny(model_type), window=8), tokens()
    model = lfattn.patch(tiny(model_type), window=8, global_projections=True)
    added = [p for name, p in model.named_parameters() if name not in plain.state_dict()]
    assert len(added) == (6 if model_type == "albert" else 12)
    assert_close(hidden(model, **inputs), hidden(plain, **inputs))
    for count, moves in ((0, False), (3, True)):
        out = hidden(model, **inputs, global_attention_mask=torch.arange(40).repeat(2, 1) < count)
        assert torch.autograd.grad(out[:, 0].sum(), added)[0].any() == moves


@every_type
def test_unpatch_restores_the_model(model_type):
    stock, inputs = tiny(model_type, AutoModelForMaskedLM), tokens()
    model = lfattn.unpatch(lfattn.patch(copy.deepcopy(stock), window=4, global_projections=True))
    assert [type(m) for m in model.modules()] == [type(m) for m in stock.modules()]
    assert model.config.to_dict() == stock.config.to_dict()
    assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert torch.equal(model(**inputs).logits, stock(**inputs).logits)


def test_patching_again_keeps_what_was_trained():
    model = lfattn.patch(tiny("bert"), window=4, global_projections=True, max_length=5000)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    before = copy.deepcopy(model.state_dict())
    lfattn.patch(model, window=8, global_projections=True)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert lfattn.describe(model).layers[0].window == (4, 4)
    with pytest.warns(UserWarning, match="drops the model's global projections"):
        lfattn.patch(model, global_projections=False)
    with pytest.warns(UserWarning, match="drops the model's positions from 100 to 5000"):
        lfattn.patch(model, max_length=100)


def test_growing_in_two_steps_equals_one():
    twice = lfattn.patch(lfattn.patch(tiny("bert"), max_length=100), max_length=300)
    assert_close(twice.state_dict(), lfattn.patch(tiny("bert"), max_length=300).state_dict())


def test_other_instances_stay_stock_and_this_one_stays_patched():
    model, inputs = tiny("bert"), tokens()
    sibling = AutoModel.from_config(model.config).eval()
    before, config = hidden(sibling, **inputs), sibling.config.to_dict()
    patched = hidden(lfattn.patch(torch.nn.Sequential(model), window=4)[0], **inputs)
    assert torch.equal(hidden(sibling, **inputs), before)
    assert sibling.config.to_dict() == config
    model.set_attn_implementation("eager")
    assert torch.equal(hidden(model, **inputs), patched)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_patched(clone):
    model = lfattn.patch(tiny("bert", AutoModelForMaskedLM), window=4, global_projections=True)
    inputs = tokens(100)
    assert torch.equal(clone(model)(**inputs).logits, model(**inputs).logits)


def test_save_and_load_in_a_new_process(tmp_path):
    options = {"window": 4, "layers": {1: {"dilation": [1, 1, 2, 3]}}, "global_projections": True}
    model, inputs = lfattn.patch(tiny("roberta", AutoModelForMaskedLM), **options), tokens(100)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(tmp_path)
    torch.save((inputs, model(**inputs).logits), tmp_path / "expected.pt")
    code = """
        import sys, torch, lfattn
        inputs, expected = torch.load(sys.argv[1] + "/expected.pt")
        model = lfattn.from_pretrained(sys.argv[1])
        torch.testing.assert_close(model(**inputs).logits, expected)
        print(type(model).__name__)
    """
    assert run_python(code, tmp_path) == "RobertaForMaskedLM"
    head = AutoModelForSequenceClassification
    classifier = lfattn.from_pretrained(tmp_path, model_class=head, num_labels=3)
    assert classifier(**inputs).logits.shape == (2, 3)
    assert_close(hidden(classifier.roberta, **inputs), hidden(model.roberta, **inputs))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"window": 5}, "window must be even"),
        ({"dilation": [1, 2]}, "dilation has 2 entries but there are 4"),
        ({"layers": {2: {"window": 4}}}, "layer 2, but the encoder has 2"),
        ({"layers": {0: {"windw": 4}}}, "sets 'windw'"),
        ({"global_tokens": "cls"}, "global_tokens is 'cls'"),
        ({"global_tokens": [100]}, "id 100, outside the vocabulary"),
        ({"max_length": 0}, "max_length must be at least 1"),
        ({"max_length": 2**40}, "at most 536870912"),
        ({"tokenizer": "bert-base-uncased"}, "tokenizer must have a model_max_length"),
    ],
)
def test_bad_settings_leave_the_model_untouched(options, message):
    model = tiny("bert")
    before = (
        pickle.dumps(model.config),
        type(model),
        {k: x.shape for k, x in model.state_dict().items()},
    )
    with pytest.raises((ValueError, TypeError), match=message):
        lfattn.patch(model, global_projections=True, **options)
    assert before == (
        pickle.dumps(model.config),
        type(model),
        {k: x.shape for k, x in model.state_dict().items()},
    )


def test_what_cannot_be_served_is_refused():
    with pytest.raises(lfattn.UnsupportedModelError, match="'fnet' model"):
        lfattn.patch(tiny("fnet"))
    with pytest.raises(lfattn.UnsupportedModelError, match="decoder"):
        lfattn.patch(tiny("bert", is_decoder=True))
    with pytest.raises(lfattn.UnsupportedModelError, match="no transformers model"):
        lfattn.patch(torch.nn.Linear(2, 2))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"attention_mask": torch.full((2, 40), 2)}, "global_attention_mask=.*seq_idx="),
        ({"attention_mask": torch.full((2, 40), -1e4)}, "additive"),
        ({"attention_mask": torch.ones(2, 1, 40, 40)}, r"got \(2, 1, 40, 40\)"),
        ({"global_attention_mask": torch.ones(2, 39)}, r"global_attention_mask .* got \(2, 39\)"),
        ({"attention_mask": torch.zeros(2, 40)}, "all 0.0"),
        ({"segment_ids": torch.zeros(2, 40)}, "seq_idx="),
        ({"position_ids": torch.arange(90, 130)[None]}, "position_ids holds 129.*max_length"),
    ],
)
def test_inputs_that_cannot_be_honoured(change, message):
    with pytest.raises(ValueError, match=message):
        lfattn.patch(tiny("bert"), max_length=100)(**tokens() | change)


@pytest.mark.parametrize("compiled", [False, True])
def test_input_longer_than_the_position_table(compiled):
    model = lfattn.patch(tiny("roberta"), max_length=100)
    if compiled:
        model = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    model(**tokens(100))
    with pytest.raises(
        Exception, match=r"101 tokens, but the position table holds 100.*max_length"
    ):
        model(**tokens(101))


@torch.no_grad()
def test_a_length_is_refused_before_anything_is_built():
    model, ones = (
        lfattn.patch(tiny("bert"), max_length=100),
        torch.ones(1, 1).long().expand(2, 10**6),
    )

    def refused():
        with pytest.raises(ValueError, match="1000000 tokens"):
            model(ones, ones)

    assert peak_of(refused, "cpu") < 10**5


def test_generate_on_a_two_way_decoder_names_the_fix():
    model, ids = lfattn.patch(tiny("llama", AutoModelForCausalLM)), tokens(9, 1)["input_ids"]
    with pytest.raises(ValueError, match="give generate use_cache=False"):
        model.generate(ids, max_new_tokens=2)
    assert model.generate(ids, min_new_tokens=2, max_new_tokens=2, use_cache=False).shape == (1, 11)


def test_the_types_that_users_read_are_public():
    found = lfattn.describe(lfattn.patch(tiny("bert")))
    assert (type(found), type(found.layers[0])) == (lfattn.Description, lfattn.LayerDescription)
    assert lfattn.__version__ == importlib.metadata.version("lfattn")


def test_a_window_wider_than_the_trained_table_warns():
    with pytest.warns(UserWarning, match="window 128 is wider than the 66"):
        lfattn.patch(tiny("bert"), window=128)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"attention_mask": torch.full((2, 40), -1e4)}, "additive"),
        ({"position_ids": torch.arange(90, 130)[None]}, "position_ids holds 129"),
    ],
)
def test_values_are_checked_when_compiled(change, message):
    model = torch.compile(
        lfattn.patch(tiny("bert"), max_length=100), fullgraph=True, backend="aot_eager"
    )
    with pytest.raises(ValueError, match=message):
        model(**tokens() | change)


def test_patching_the_base_model_is_saved_with_its_head(tmp_path):
    model, inputs = tiny("roberta", AutoModelForMaskedLM), tokens()
    lfattn.patch(model.roberta, window=4)
    model.save_pretrained(tmp_path)
    assert_close(lfattn.from_pretrained(tmp_path)(**inputs).logits, model(**inputs).logits)
    lfattn.unpatch(model.roberta)
    assert not hasattr(model.config, "lfattn")


def test_a_patched_config_builds_a_patched_model():
    model, inputs = lfattn.patch(tiny("bert"), window=4, global_projections=True), tokens(100)
    config, kind = model.config, type(tiny("bert"))
    as_json = type(config).from_dict(config.to_dict())
    for twin in (AutoModel.from_config(config), kind(as_json), type(model)(config=config)):
        twin.eval().load_state_dict(model.state_dict())
        assert torch.equal(hidden(twin, **inputs), hidden(model, **inputs))
    assert not lfattn.describe(type(model)(tiny("bert").config)).patched


class OwnHead(BertPreTrainedModel):
    def __init__(self, encoder):
        super().__init__(encoder.config)
        self.bert = encoder

    def forward(self, input_ids, runs=1):
        return sum(self.bert(input_ids).last_hidden_state for _ in range(runs))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_global_mask_passes_a_head_that_knows_nothing_of_it(compiled):
    model, ids = lfattn.patch(OwnHead(tiny("bert")), window=4), tokens()["input_ids"]
    run = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
    given = {"global_attention_mask": torch.rand(2, 40) < 0.2}
    assert_close(run(ids, **given), model.bert(ids, **given).last_hidden_state)
    assert_close(run(ids), model.bert(ids).last_hidden_state)
    with pytest.raises(Exception, match="this head made 2"):
        run(ids, runs=2, **given)
