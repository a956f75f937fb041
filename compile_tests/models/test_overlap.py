"""Is each token near a restart of the positions read twice, and given its better copy's output?"""

import copy
import functools

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import lfattn
from compile_tests.models import sweep
from compile_tests.support.internals import Target, encoder_of
from compile_tests.support.models import ends, saved, tiny, tokens
from examples.question_answering import scores
from lfattn.tools import cli

CLOSE = {"atol": 2e-4, "rtol": 1e-4}
SERVED = sweep.TEXT_TYPES


def twice(length, period, overlap, question):
    """The tokens in the order in which they are read, and the place of each one's better copy."""
    question = min(question, period * 3 // 4)
    overlap = overlap * (period - max(question, 1)) // (period - 1)
    order, kept, room = [], [], period
    for token in range(length):
        if room == 0:
            order += range(token - overlap, token)
            kept[token - overlap // 2 :] = range(len(order) - overlap // 2, len(order))
            room = period - question - overlap
        kept.append(len(order))
        order.append(token)
        room -= 1
    return torch.tensor(order), torch.tensor(kept)


def by_hand(plain, ids, is_global, period, overlap, after=(), **options):
    """One document through a model with `overlap=0`. Also gives what `twice` does."""
    order, kept = twice(len(ids), period, overlap, int(is_global.long().argmin()))
    is_kept = torch.isin(torch.arange(len(order)), kept)
    padding = torch.zeros(len(after), dtype=torch.bool)
    found = plain(
        input_ids=torch.cat([ids[order], torch.tensor(after).long()])[None],
        attention_mask=torch.cat([is_kept | ~is_global[order], padding]).long()[None],
        global_attention_mask=torch.cat([is_global[order] & is_kept, padding])[None],
        **options,
    )
    return found, order, kept


def pair(stock, period=24, overlap=6, **options):
    options = {"window": 8, "max_length": 200, "trained_length": period} | options
    models = (lfattn.patch(copy.deepcopy(stock), overlap=x, **options) for x in (overlap, 0))
    return [encoder_of(x) for x in models]


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", SERVED)
def test_every_type(model_type):
    stock, inputs = tiny(model_type), tokens(100)
    model, plain = pair(stock, max_length=100)  # so that the longer input outruns the table
    real = inputs["attention_mask"].bool()
    is_global = ends(real)
    is_global[1, :9] = True
    found = model(**inputs, global_attention_mask=is_global, output_hidden_states=True)
    assert all(x.shape[:2] == (2, 100) for x in (found[0], *found.hidden_states))
    without = plain(**inputs, global_attention_mask=is_global)[0]
    if not Target(stock).tables.is_absolute:
        assert_close(found[0], without)
        return
    assert not torch.allclose(found[0][real], without[real], atol=1e-3)
    plain = pair(stock)[1]
    for at in range(2):
        row = inputs["input_ids"][at, real[at]], is_global[at, real[at]]
        # MobileBERT's embeddings see the padding that follows.
        after = inputs["input_ids"][at, min(len(row[0]), 99)]
        expected, _, kept = by_hand(plain, *row, 24, 6, [after])
        assert_close(found[0][at, real[at]], expected[0][0, kept], **CLOSE)
        if model_type == "tipsv2_text_model":
            assert_close(found.pooler_output[at], expected[0][0, kept].mean(0), **CLOSE)


@functools.cache
def trio(model_type, period, overlap):
    stock = tiny(model_type)
    unpadded, _ = pair(stock, period, overlap, max_length="any", unpad=True)
    return *pair(stock, period, overlap, max_length="any"), unpadded


@settings(settings.get_profile("unshrunk"), max_examples=60)
@given(
    st.sampled_from([("bert", 8, 2), ("bert", 30, 7), ("roberta", 21, 5), ("bart", 13, 1)]),
    st.data(),
)
def test_any_lengths_padding_packing_and_globals(case, data):
    (_, period, overlap), (model, plain, unpadded) = case, trio(*case)
    rows, expected = [], []
    for length in data.draw(st.lists(st.integers(1, 90), min_size=1, max_size=3)):
        ids, is_global = tokens(length, 1)["input_ids"][0], torch.rand(length) < 0.1
        is_global[: data.draw(st.integers(0, 30))] = True
        found, _, kept = by_hand(plain, ids, is_global, period, overlap)
        rows.append((ids, is_global, torch.ones_like(ids)))
        expected.append(found[0][0, kept])
    names, pads = ("input_ids", "global_attention_mask", "attention_mask"), (1, 0, 0)
    columns = dict(zip(names, zip(*rows, strict=True), strict=True))

    packed = {name: torch.cat(x)[None] for name, x in columns.items()}
    packed["seq_idx"] = torch.repeat_interleave(torch.tensor([len(x) for x in expected]))[None]
    assert_close(model(**packed)[0][0], torch.cat(expected), **CLOSE)
    longest = max(map(len, expected))
    # A document that fits is placed as stock would place it, which padding on its left changes.
    for side in ("right", "left")[: 1 + (longest > period)]:
        padded = {
            name: torch.nn.utils.rnn.pad_sequence(x, True, pad, side)
            for (name, x), pad in zip(columns.items(), pads, strict=True)
        }
        for run in (model, unpadded):
            found = run(**padded)[0][padded["attention_mask"] == 1]
            assert_close(found, torch.cat(expected), **CLOSE)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("chunk", [0, 7])
def test_gradients_come_from_both_copies(checkpointing, chunk):
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = pair(tiny("bert", chunk_size_feed_forward=chunk, **still))[0].train()
    plain = pair(tiny("bert"))[1]
    if checkpointing:
        model.gradient_checkpointing_enable()
    ids, upstream = tokens(70, 1)["input_ids"], torch.randn(70, 32)
    found, _, kept = by_hand(plain, ids[0], ends(ids > 0)[0], 24, 6)
    found[0][0, kept].backward(upstream)
    model(ids)[0][0].backward(upstream)
    grads = [
        {k: x.grad for k, x in y.named_parameters() if "pooler" not in k} for y in (model, plain)
    ]
    assert_close(*grads, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "task", ["MaskedLM", "MultipleChoice", "QuestionAnswering", "TokenClassification", "Seq2SeqLM"]
)
def test_heads_keep_their_shapes_and_train(task):
    kind = getattr(transformers, f"AutoModelFor{task}")
    stock = tiny("bart" if task == "Seq2SeqLM" else "electra", kind)
    model, inputs = lfattn.patch(stock, trained_length=24).train(), tokens(90)
    ids, two = inputs["input_ids"], torch.tensor([3, 80])
    labels = {
        "MultipleChoice": {k: x[None] for k, x in inputs.items()} | {"labels": two[:1] * 0},
        "QuestionAnswering": {"start_positions": two, "end_positions": two},
        "TokenClassification": {"labels": ids % 2},
        "Seq2SeqLM": {"labels": ids[:, :9].contiguous()},
    }.get(task, {"labels": ids})
    found = model(**inputs | labels, output_hidden_states=True)
    states = found.get("hidden_states") or found.encoder_hidden_states
    assert {x.shape[1] for x in states} == {90}
    found.loss.backward()
    assert model.get_input_embeddings().weight.grad.count_nonzero() > 0


def test_weights_are_the_kept_rows_with_both_copies_added():
    model, plain = pair(tiny("bert", implementation="eager"))
    ids, upstream = tokens(70, 1)["input_ids"], torch.randn(70, 32)
    theirs, order, kept = by_hand(plain, ids[0], ends(ids > 0)[0], 24, 6, output_attentions=True)
    ours = model(ids, output_attentions=True)

    def merged(x):
        return torch.zeros(1, 4, 70, 70).index_add(3, order, x[:, :, kept])

    assert_close(ours.attentions, tuple(map(merged, theirs.attentions)), **CLOSE)
    # No other rows of the last layer reach the output, so there weight times gradient adds up too.
    grads = [
        torch.autograd.grad(out, [x.attentions[1], y.embeddings.word_embeddings.weight], upstream)
        for out, x, y in ((ours[0][0], ours, model), (theirs[0][0, kept], theirs, plain))
    ]
    expected = merged(grads[1][0] * theirs.attentions[1])
    assert_close(grads[0][0] * ours.attentions[1], expected, **CLOSE)
    assert_close(grads[0][1], grads[1][1], atol=1e-3, rtol=1e-3)


def test_longformers_banded_weights():
    model, plain = pair(tiny("longformer"))
    ids = tokens(64, 1)["input_ids"]
    theirs, order, kept = by_hand(plain, ids[0], ends(ids > 0)[0], 24, 6, output_attentions=True)
    ours = model(ids, output_attentions=True)

    def square(band):
        length = band.shape[2]
        keys = (torch.arange(length)[:, None] + torch.arange(-4, 5)).clamp(0, length - 1)
        zeros = torch.zeros(1, 4, length, length)
        return zeros.scatter_add(3, keys.expand(1, 4, -1, -1), band[..., 2:])

    found, expected = ours.attentions[1], theirs.attentions[1]
    assert_close(found[..., :2], expected[:, :, kept, :2], **CLOSE)
    merged = torch.zeros(1, 4, 64, 64).index_add(3, order, square(expected)[:, :, kept])
    assert_close(square(found), merged, **CLOSE)
    rows = torch.zeros(1, 4, 64, 2).index_add(
        2, order, theirs.global_attentions[1][:, :, : len(order)]
    )
    assert_close(ours.global_attentions[1], rows, **CLOSE)


@pytest.mark.sweep
@torch.no_grad()
@pytest.mark.parametrize(
    "model_type, backend, options",
    [
        ("bert", "eager", {}),
        pytest.param("bert", "inductor", {"balance": True}, marks=pytest.mark.sweep),
        pytest.param("mpnet", "eager", {"unpad": True}, marks=pytest.mark.sweep),
        pytest.param("bart", "eager", {"max_length": 300}, marks=pytest.mark.sweep),
    ],
)
def test_one_graph_serves_every_length_and_question(model_type, backend, options):
    options = {"trained_length": 24, "max_length": "any"} | options
    model = encoder_of(lfattn.patch(tiny(model_type), **options))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)

    def example(length, question):
        types = (torch.arange(length) >= question).long().repeat(2, 1)
        return tokens(length) | ({"token_type_ids": types} if model_type == "bert" else {})

    shapes = {name: {1: torch.export.Dim("length", max=300)} for name in example(50, 3)}
    program = torch.export.export(model, (), example(50, 3), dynamic_shapes=shapes).module()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for sizes in ((50, 3), (20, 4), (24, 2), (25, 5), (300, 17), (41, 0)):
            inputs = example(*sizes)
            for run in (compiled, program):
                assert_close(run(**inputs)[0], model(**inputs)[0], **CLOSE)


def test_positions_of_the_callers_own():
    model, ids = pair(tiny("bert"))[0], tokens(90)["input_ids"]
    assert_close(model(ids, position_ids=torch.arange(90)[None])[0], model(ids)[0])
    # Each token would be a restart, for which there is no room.
    at_a_restart = {"position_ids": torch.full((1, 90), 24), "attention_mask": torch.ones_like(ids)}
    assert model(ids, **at_a_restart)[0].isfinite().all()


def test_it_is_checked_shown_and_saved(tmp_path):
    for options, message in (
        ({"overlap": 4, "window": 8}, "needs trained_length"),
        ({"overlap": 7, "trained_length": 24}, "from 0 to 6"),
        ({"overlap": -1, "trained_length": 24}, "from 0 to 6"),
        ({"overlap": "4", "trained_length": 24}, "Python int"),
    ):
        with pytest.raises((TypeError, ValueError), match=f"overlap.*{message}"):
            lfattn.patch(tiny("bert"), **options)
    folder, inputs = saved(tiny("bert"), tmp_path / "stock"), tokens(100)
    for name, flags, trained, overlap in (
        ("a", ["--trained-length", "48"], 48, 6),
        ("b", ["--trained-length", "32"], 32, 4),
        ("c", ["--overlap", "7"], 32, 7),
        ("d", ["--max-length", "any"], 32, 7),
    ):
        cli.main(["convert", folder, folder := str(tmp_path / name), *flags])
        model = lfattn.from_pretrained(folder)
        assert lfattn.describe(model).trained_length == trained
        assert str(lfattn.describe(model)).endswith(f"an overlap of {overlap}.")
        again = lfattn.patch(tiny("bert"), **lfattn.describe(model).options)
        assert_close(model(**inputs)[0], again(**inputs)[0])


def test_what_cannot_have_one_says_so():
    class OwnLayers(transformers.BertModel):
        def forward(self, input_ids, attention_mask=None, position_ids=None):
            hidden = self.embeddings(input_ids, position_ids=position_ids)
            mask = transformers.masking_utils.create_bidirectional_mask(
                self.config, hidden, attention_mask
            )
            return self.encoder(hidden, mask)

    for model, options in (
        (OwnLayers(tiny("bert").config), {}),
        (tiny("longformer"), {"dilation": 2}),
    ):
        with pytest.warns(UserWarning) as said:
            lfattn.patch(model, trained_length=24, **options)
        assert any("gets overlap=0" in str(x.message) for x in said)
        assert lfattn.describe(model).overlap == 0


@pytest.mark.sweep
@torch.no_grad()
def test_a_real_tagger_finds_a_name_at_every_offset():
    name = "dslim/distilbert-NER"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForTokenClassification.from_pretrained(name)
    filler = tokenizer("The valley is wide and the fields are green in May. " * 15).input_ids
    lead, rest = (tokenizer(x).input_ids[1:] for x in (". The mill was built by", "Paul Green."))
    places = range(116, 134)
    rows = [filler[: at - len(lead) + 1] + lead[:-1] + rest[:-1] + filler[1:30] for at in places]
    batch = tokenizer.pad({"input_ids": [[*x, rest[-1]] for x in rows]}, return_tensors="pt")

    def missed(**options):
        tags = lfattn.patch(model, trained_length=128, **options)(**batch).logits.argmax(2)
        whole = [model.config.label2id[x] for x in ("B-PER", "I-PER")]
        return [at for at, x in zip(places, tags, strict=True) if x[at : at + 2].tolist() != whole]

    assert missed() == []
    assert 127 in missed(overlap=0)


@pytest.mark.sweep
@torch.no_grad()
def test_a_real_reader_answers_at_every_offset():
    name = "distilbert/distilbert-base-cased-distilled-squad"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    opening = tokenizer("Who built the Carrow mill?").input_ids
    filler = tokenizer("The valley is wide and the fields are green in May. " * 40).input_ids[1:]
    fact = tokenizer(". The Carrow mill was built by Paul Green.").input_ids[1:-1]

    def missed(places, **options):
        lfattn.patch(model, trained_length=384, balance=True, **options)
        for at in places:  # of the answer
            before = filler[: at - len(opening) - len(fact) + 3]
            ids = torch.tensor([[*opening, *before, *fact, *filler[-40:]]])
            found = model(ids)
            answer = ids[0, found.start_logits.argmax() : found.end_logits.argmax() + 1]
            if not scores(tokenizer.decode(answer), "Paul Green")[0]:  # SQuAD's exact match
                yield at

    # From before the tokens that are read twice to after the restart.
    assert list(missed(range(332, 398))) == []
    assert list(missed(range(380, 390), overlap=0)) != []
