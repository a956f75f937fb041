"""The coreference recipe's scores, and its reading of a document in chunks."""

import types

import pytest
import torch

from examples.coreference.model import SpanRanker
from examples.coreference.scores import conll_f1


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
