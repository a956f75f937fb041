"""Does the coreference recipe learn long links, read in chunks, and score as published?"""

import types

import pytest
import torch
from transformers import AutoTokenizer

import lfattn
from compile_tests.support.recipes import lines_of, on_task, run
from examples.coreference import __main__ as coreference
from examples.coreference import conll
from examples.coreference.model import SpanRanker
from examples.coreference.scores import conll_f1


@pytest.mark.sweep
def test_coreference_learns_links_longer_than_512_tokens(files, tmp_path):
    task = [*on_task(files, "coreference", tmp_path, 400), "--window", 16, "--head-rate", 3e-3]
    task += ["--longest-mention", 3, "--mentions-per-word", 0.05, "--save-steps", 400]
    found = run(coreference, *task, "--gradient-checkpointing")
    assert found[coreference.FAR] > 0.9
    true, guessed = (
        conll.read(files / "coreference-eval"),
        conll.read(tmp_path / "predictions.conll"),
    )
    assert [x.words for x in guessed] == [x.words for x in true]
    far = [coreference.pairs([x.entities for x in side], 513) for side in (true, guessed)]
    assert len(far[0]) == 180
    assert len(far[0] & far[1]) > 150
    (tmp_path / "new").write_text("\n".join(true[0].words))
    predict = ["--predict", tmp_path / "new", tmp_path / "found"]
    assert run(coreference, *task[2:6], "--resume", *predict) == found
    mentions = lines_of(tmp_path / "found")
    assert {(x["start"], x["end"] - 1): x["entity"] for x in mentions} == guessed[0].entities != {}
    assert all(0 < x["score"] <= 1 for x in mentions)


def test_a_stock_model_resolves_coreference_in_chunks(files, tmp_path, capsys):
    task = [*on_task(files, "coreference", tmp_path, 2), "--longest-mention", 3]
    run(coreference, *task, "--stock", "--mentions-per-word", 0.05)
    printed = capsys.readouterr().out
    assert "316 documents have over 512 tokens, and are encoded in chunks" in printed
    assert "F1 without singletons: MUC " in printed


def test_global_words_reach_the_encoder(files, tmp_path, monkeypatch):
    def note(encoder, *more):
        rules.append(lfattn.describe(encoder).layers[0].global_tokens)
        raise KeyboardInterrupt

    rules = []
    monkeypatch.setattr(coreference, "SpanRanker", note)
    task = on_task(files, "coreference", tmp_path, 1)
    with pytest.raises(ValueError, match="'Halvernwick' isn't one"):
        run(coreference, *task, "--global-words", "Halvernwick")
    with pytest.raises(ValueError, match="--stock takes no --global-words"):
        run(coreference, *task, "--global-words", "she", "--stock")
    with pytest.raises(ValueError, match="no token is global"):
        run(coreference, *task, "--global-projections")
    with pytest.raises(KeyboardInterrupt):
        run(coreference, *task, "--global-words", "she", ".")
    ids = AutoTokenizer.from_pretrained(files / "model").encode("So she .")[2:4]
    assert rules == [tuple(sorted(ids))]


def document(*entities):
    return {(ord(x), ord(x)): at for at, mentions in enumerate(entities) for x in mentions}


def test_scores_are_those_of_the_reference_scorers_worked_example():
    """Pradhan et al., 2014, section 4."""
    found = conll_f1([document("abc", "defg")], [document("ab", "cd", "fghi")])
    expected = {"MUC": 2 / 5, "B³": 5 / 11, "CEAF-e": 13 / 25}
    assert found == pytest.approx(expected | {"their mean": sum(expected.values()) / 3})


def test_documents_stay_apart_and_their_counts_are_summed():
    found = conll_f1([document("abcd"), document("ab")], [document("abcd"), {}])
    assert found["MUC"] == pytest.approx(6 / 7)  # three links of four, and none wrong


def test_singletons_count_on_neither_side():
    assert set(conll_f1([document("ab", "c")], [document("ab", "d")]).values()) == {1.0}


@pytest.mark.parametrize(
    "sides", [([document("ab")], [{}]), ([{}], [document("ab")]), ([{}], [{}])]
)
def test_a_side_with_no_entity_scores_nothing(sides):
    assert set(conll_f1(*sides).values()) == {0.0}


def test_a_document_with_every_guess_wrong_still_counts():
    found = conll_f1([document("ab"), document("ab")], [document("ab"), document("cd")])
    assert set(found.values()) == {0.5}


@pytest.mark.parametrize("limit", [8, 9, 16, 33])
def test_chunks_give_each_token_once_and_with_context_on_both_sides(limit):
    def encoder(input_ids):
        (ids,) = input_ids
        assert len(ids) <= limit
        assert (ids[0], ids[-1]) == (0, length - 1)
        return [torch.stack([ids, ids - ids[1], ids[-2] - ids], 1)[None]]

    encoder.config = types.SimpleNamespace(hidden_size=3)
    for length in range(3, 4 * limit):
        ids = torch.arange(length)
        found, before, after = SpanRanker(encoder, 1, 1.0, limit).states(ids).T
        assert torch.equal(found, ids)
        assert (before >= (ids - 1).clamp(max=limit // 8)).all()
        assert (after >= (length - 2 - ids).clamp(max=limit // 8)).all()
