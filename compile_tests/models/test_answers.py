"""With no training, does a patched model answer as stock does on short inputs, and well on long?"""

import copy

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder
from torch.testing import assert_close
from transformers import AutoModelForQuestionAnswering, AutoModelForSequenceClassification

import lfattn
from compile_tests.support.models import ends, saved, tiny, tokens, word_tokenizer, words
from compile_tests.support.tools import backends_used, traced
from lfattn.tools import cli

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
# How each family's tokenizer opens an input, parts its texts and closes it, and whether it also
# gives token types.
MARKS = {
    "bert": ([2], [3], [3], True),
    "distilbert": ([2], [3], [3], False),
    "roberta": ([0], [2, 2], [2], False),
}


def encode(model_type, *lengths):
    """Texts of these lengths as one input, and how many tokens come before the second."""
    opening, parting, closing, has_types = MARKS[model_type]
    first, *second = (tokens(length, 1)["input_ids"][0].tolist() for length in lengths)
    before = opening + first + (parting if second else [])
    ids = torch.tensor([before + (second[0] if second else []) + closing])
    types = (torch.arange(ids.shape[1]) >= (len(before) if second else ids.shape[1])).long()[None]
    return {"input_ids": ids} | ({"token_type_ids": types} if has_types else {}), len(before)


def leading(inputs, count):
    return {"global_attention_mask": (torch.arange(inputs["input_ids"].shape[1]) < count)[None]}


def by_ends(inputs):
    return {"global_attention_mask": ends(torch.ones_like(inputs["input_ids"]))}


@pytest.mark.sweep_after_first
@pytest.mark.parametrize(
    "options", [{}, {"global_tokens": "question", "window": 8}, {"trained_length": 40}]
)
@pytest.mark.parametrize("model_type", MARKS)
def test_the_question_is_read_from_the_input(model_type, options):
    model = lfattn.patch(tiny(model_type), max_length=300, **options)
    (pair, question), (single, _) = encode(model_type, 6, 100), encode(model_type, 90)
    apart = [model(**pair, **leading(pair, question))[0], model(**single, **by_ends(single))[0]]
    assert_close([model(**x)[0] for x in (pair, single)], apart)
    assert not torch.allclose(apart[0], model(**pair, **by_ends(pair))[0], atol=0.01)

    def joined(*parts):
        return {name: torch.cat([x[name] for x in parts], 1) for name in pair}

    packed, length = joined(single, pair), single["input_ids"].shape[1]
    packed["seq_idx"] = (torch.arange(packed["input_ids"].shape[1]) >= length)[None]
    padding = {
        name: torch.full((1, 5), model.config.pad_token_id * (name == "input_ids")) for name in pair
    }
    padded = joined(padding, pair, padding)
    padded["attention_mask"] = joined(
        *(
            {name: torch.full_like(x[name], x is pair) for name in pair}
            for x in (padding, pair, padding)
        )
    )["input_ids"]
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    assert_close(compiled(**packed)[0], torch.cat(apart[::-1], 1), **CLOSE)
    given = (torch.arange(padded["input_ids"].shape[1]) < 5 + question)[None] & padded[
        "attention_mask"
    ].bool()
    assert_close(
        model(**padded)[0][:, 5:-5], model(**padded, global_attention_mask=given)[0][:, 5:-5]
    )


def test_a_long_first_text_is_global_only_if_asked():
    pair, first = encode("bert", 100, 6)
    asked = lfattn.patch(tiny("bert"), window=8, global_tokens="first_text")
    assert_close(asked(**pair)[0], asked(**pair, **leading(pair, first))[0])


def test_the_tokenizer_names_a_separator_that_the_input_does_not_show():
    pair, question = encode("distilbert", 6, 100)
    pair["input_ids"][0, 0] = 6  # so its last id no longer follows its first
    unsure, told = (lfattn.patch(tiny("distilbert"), tokenizer=x) for x in (None, word_tokenizer()))
    assert_close(unsure(**pair)[0], unsure(**pair, **by_ends(pair))[0])
    assert_close(told(**pair)[0], told(**pair, **leading(pair, question))[0])


@pytest.mark.sweep_after_first
@torch.no_grad()
@pytest.mark.parametrize("model_type", ["bert", "roberta", "bart", "t5"])
def test_one_graph_and_one_program_serve_short_and_long(model_type):
    stock = tiny(model_type, n_positions=66)
    model = lfattn.patch(copy.deepcopy(stock), window=None, max_length=200)
    stock, model = (x.encoder if x.config.is_encoder_decoder else x for x in (stock, model))
    length = torch.export.Dim("length", max=200)
    program = torch.export.export(
        model, (), tokens(50), dynamic_shapes={x: {1: length} for x in tokens()}
    )
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    short, mixed = tokens(61), tokens(150)
    mixed["attention_mask"][1, 60:] = 0
    with torch._dynamo.config.patch(error_on_recompile=True):
        for run in (compiled, program.module()):
            assert_close(run(**short)[0][:, :54], stock(**short)[0][:, :54], **CLOSE)
            found = run(**mixed)[0]
            assert_close(found[1:, :60], stock(mixed["input_ids"][1:, :60])[0], **CLOSE)
            assert_close(found[0], model(**mixed)[0][0], **CLOSE)


def test_an_input_that_fits_takes_the_stock_models_kernel():
    model = lfattn.patch(tiny("bert"))
    for length, expected in ((66, []), (67, ["tvm", "tvm"])):
        with backends_used() as used:
            model(**tokens(length))
        assert used == expected


@pytest.mark.parametrize("kept", [0, 1, 9])
@pytest.mark.parametrize(
    "model_type, first", [("bert", 0), ("roberta", 2), ("bart", 2), ("marian", 0)]
)
def test_positions_repeat_below_the_trained_length(model_type, first, kept):
    models = [
        lfattn.patch(tiny(model_type), window=8, max_length=120, trained_length=x, overlap=0)
        for x in (30, None)
    ]
    model, plain = (x.encoder if x.config.is_encoder_decoder else x for x in models)
    places = [*range(30), *(list(range(kept, 30)) * 5)][:120]
    tables = [
        getattr(x, "embed_positions", None) or x.embeddings.position_embeddings
        for x in (model, plain)
    ]
    tables[1].weight.data[first:] = tables[0].weight[first:][places]
    inputs = {"input_ids": tokens(120, 1)["input_ids"]}
    inputs |= leading(inputs, kept)
    inputs["global_attention_mask"][0, 70] = True  # which doesn't lead
    found = model(**inputs)[0]
    assert_close(found, plain(**inputs)[0])
    if model_type != "marian":  # whose table is fixed
        found.sin().sum().backward()
        assert tables[0].weight.grad.any(1).nonzero()[:, 0].tolist() == list(
            range(first, first + 30)
        )


@pytest.mark.parametrize("model_type", ["eurobert", "roformer", "t5"])
def test_relative_positions_do_not_repeat(model_type):
    models = [
        lfattn.patch(tiny(model_type), window=8, max_length=120, trained_length=x)
        for x in (30, None)
    ]
    inputs = tokens(100)
    assert_close(*((x.encoder if model_type == "t5" else x)(**inputs)[0] for x in models))


def test_the_trained_length_is_checked_shown_and_saved(tmp_path):
    for bad, message in (
        (0, "at least 1"),
        (5000, "the position table holds 4096"),
        ("30", "Python ints"),
    ):
        with pytest.raises((TypeError, ValueError), match=f"trained_length.*{message}"):
            lfattn.patch(tiny("bert"), trained_length=bad, max_length=4096)
    with pytest.warns(UserWarning, match="window 40 is wider than the 30"):
        lfattn.patch(tiny("bert"), trained_length=30, window=40)
    source = saved(tiny("bert"), tmp_path / "stock")
    cli.main(["convert", source, str(tmp_path / "a"), "--trained-length", "30"])
    cli.main(["convert", str(tmp_path / "a"), str(tmp_path / "b"), "--max-length", "5000"])
    model, (pair, _) = lfattn.from_pretrained(tmp_path / "b"), encode("bert", 6, 100)
    assert str(lfattn.describe(model)).startswith(
        "bert, patched, up to 5000 tokens, trained length 30\n"
        "Inputs of up to 30 tokens keep the model's own attention."
    )
    assert_close(model(**pair)[0], lfattn.patch(tiny("bert"), trained_length=30)(**pair)[0])


@pytest.mark.parametrize(
    "head", [AutoModelForQuestionAnswering, transformers.AutoModelForTokenClassification]
)
def test_token_heads_are_told_that_a_copied_table_is_for_training(head, recwarn):
    with pytest.warns(UserWarning, match="^max_length=200 gives a copied position table"):
        lfattn.patch(tiny("bert", head), max_length=200)
    lfattn.patch(tiny("bert", head), max_length=200, trained_length=30)
    lfattn.patch(tiny("bert", AutoModelForSequenceClassification), max_length=200)
    assert not recwarn


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["bert", "distilbert"])
def test_pairs_through_libraries_that_pass_no_mask(model_type, tmp_path):
    folder = saved(tiny(model_type, AutoModelForSequenceClassification, num_labels=1), tmp_path)
    ranker = lfattn.patch(CrossEncoder(folder, device="cpu", activation_fn=torch.nn.Identity()))
    model, tokenizer, pairs = (
        ranker.model,
        ranker.tokenizer,
        [(words(4), words(100, 1)), (words(9), words(80, 2))],
    )
    rows = [tokenizer(*pair, return_token_type_ids=model_type == "bert") for pair in pairs]
    tensors = [{name: torch.tensor([x]) for name, x in row.items()} for row in rows]
    expected = torch.cat(
        [model(**x, **leading(x, n))[0][0] for x, n in zip(tensors, (6, 11), strict=True)]
    )

    assert_close(ranker.predict(pairs, convert_to_tensor=True), expected, **CLOSE)
    classify = transformers.pipeline(
        "text-classification", model, tokenizer=tokenizer, device="cpu"
    )
    found = classify([{"text": a, "text_pair": b} for a, b in pairs], function_to_apply="none")
    assert_close(torch.tensor([x["score"] for x in found]), expected, **CLOSE)
    settings = transformers.TrainingArguments(tmp_path / "out", use_cpu=True, disable_tqdm=True)
    found = transformers.Trainer(model, settings, processing_class=tokenizer).predict(rows)
    assert_close(torch.tensor(found.predictions).flatten(), expected, **CLOSE)


@pytest.mark.parametrize("model_type", ["roberta", "mpnet"])
def test_a_bare_patch_keeps_what_is_no_pair_and_what_the_mask_hides(model_type):
    stock = tiny(model_type)
    bare, plain = (lfattn.patch(copy.deepcopy(stock), global_tokens=x) for x in (None, "ends"))
    joined = torch.cat([encode("roberta", 40)[0]["input_ids"] for _ in range(4)], 1)[:, 7:160]
    assert_close(bare(joined)[0], plain(joined)[0])

    inputs = tokens(100)
    inputs["attention_mask"][:, 10:13] = inputs["attention_mask"][1, 40:] = 0
    found, short = bare(**inputs)[0], stock(**{name: x[1:, :40] for name, x in inputs.items()})[0]
    assert_close(found[0], plain(**inputs)[0][0], **CLOSE)
    assert_close(found[1:, 13:40], short[:, 13:], **CLOSE)


def test_a_long_question_leaves_a_quarter_of_the_positions():
    model, (pair, _) = lfattn.patch(tiny("bert"), trained_length=64), encode("bert", 60, 200)
    seen = []
    model.embeddings.position_embeddings.register_forward_pre_hook(lambda _, x: seen.extend(x))
    model(**pair)
    assert seen[0][0, 64:].unique().tolist() == list(range(48, 64))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
def test_a_trace_of_a_short_input_serves_a_long_one():
    model = lfattn.patch(tiny("bert", return_dict=False))
    trace, inputs = traced(model, tokens()), tokens(100)
    assert_close(trace(*inputs.values())[0], model(**inputs)[0])
