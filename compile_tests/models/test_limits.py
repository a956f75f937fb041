"""Is every limit on a text's length raised, and is a cut or a doubtful length reported?"""

import functools
import json
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sentence_transformers import MultiVectorEncoder, SentenceTransformer
from tokenizers import Tokenizer
from torch.testing import assert_close
from transformers import AutoTokenizer, LayoutLMv2Tokenizer

import lfattn
from compile_tests.support.models import saved, tiny, tokens, word_tokenizer, words
from lfattn.tools import cli

CUT = "A text of 302 tokens was cut to 200.*max_length=302 or max_length='any'"


@pytest.fixture
def folder(tmp_path):
    return saved(tiny("bert"), tmp_path / "stock")


def lengthened():
    lfattn.patch(tiny("bert"), max_length=200, tokenizer=(tokenizer := word_tokenizer()))
    return tokenizer


@pytest.mark.parametrize(
    "options",
    [
        {"text": words(300), "truncation": True},
        {"text": [words(3), words(300)], "truncation": True, "return_attention_mask": False},
        {"text": words(300).split(), "is_split_into_words": True, "truncation": True},
        {"text": words(9), "text_pair": words(290), "truncation": "only_second"},
        {"text": [words(300), "w1"], "padding": True, "truncation": True, "return_tensors": "pt"},
        {"text": words(300), "max_length": 200, "truncation": True, "return_tensors": "np"},
    ],
)
def test_a_cut_is_reported_once(options, recwarn):
    tokenizer = pickle.loads(pickle.dumps(lengthened()))
    with pytest.warns(UserWarning, match=CUT):
        found = tokenizer(**options)
    assert (
        str(found)
        == str(tokenizer(**options))
        == str(word_tokenizer(model_max_length=200)(**options))
    )
    assert not recwarn


def test_a_tokenizer_with_a_call_of_its_own_reports_and_keeps_its_state():
    tokenizer = LayoutLMv2Tokenizer(vocab=word_tokenizer().get_vocab())
    lfattn.patch(tiny("lilt"), max_length=200, tokenizer=tokenizer)
    with pytest.warns(UserWarning, match=CUT):
        tokenizer(words(300).split(), boxes=[[0, 0, 1, 1]] * 300, truncation=True)
    assert tokenizer.backend_tokenizer.truncation["max_length"] == 200


def test_what_loses_nothing_or_was_asked_for_is_not(recwarn):
    tokenizer = lengthened()
    tokenizer(words(198), truncation=True)
    tokenizer(words(300), verbose=False)
    tokenizer(["w1 w2", "w1"], return_tensors="np")
    tokenizer(text_target=words(3))
    tokenizer([""], truncation=True, padding="max_length")
    tokenizer(words(300), truncation=True, max_length=100)
    tokenizer(words(300), truncation=True, return_overflowing_tokens=True)
    assert not recwarn


def test_a_cut_is_reported_by_a_wrapper_and_after_loading(folder, tmp_path, recwarn):
    model = lfattn.patch(SentenceTransformer(folder), max_length=200)
    model.save(long := str(tmp_path / "long"))
    tokenizer = AutoTokenizer.from_pretrained(long)
    for read in (
        model.encode,
        SentenceTransformer(long).encode,
        lambda x: tokenizer(x, truncation=True),
    ):
        with pytest.warns(UserWarning, match=CUT):
            read(words(300))
    recwarn.clear()
    lfattn.unpatch(lfattn.patch(model, max_length=200)).encode(words(300))
    assert not recwarn


@pytest.mark.parametrize(
    "options",
    [{}, {"trained_length": 24, "overlap": 0}, {"window": 8, "dilation": 2, "unpad": True}],
)
def test_following_a_length_errors_advice_changes_only_the_length(options):
    model = lfattn.patch(tiny("bert"), max_length=100, **options)
    before = lfattn.describe(model).options
    with pytest.raises(ValueError, match="120 tokens") as caught:
        model(**tokens(120))
    eval(str(caught.value).partition("Call ")[2].partition(", or truncate")[0])
    assert lfattn.describe(model).options == before | {"max_length": 120}


@pytest.mark.parametrize("length", [200, "any"])
def test_a_wrappers_own_limits(folder, tmp_path, length):
    def counts(model):
        return [len(read([words(150)])[0]) for read in (model.encode_document, model.encode_query)]

    for limits in (
        {"document_length": 30, "query_length": 30},
        {"processing_kwargs": {"text": {"max_length": 30, "padding": "max_length"}}},
    ):
        model, place = MultiVectorEncoder(folder), tmp_path / next(iter(limits))
        vars(model[0]).update(limits)
        model.save(str(place / "stock"))
        assert counts(lfattn.patch(model, max_length=length)) == [152, 152]
        model.save(str(place / "long"))
        assert counts(lfattn.unpatch(model)) == [30, 30]
        cli.main(["convert", str(place / "stock"), str(place / "new"), f"--max-length={length}"])
        for name in ("long", "new"):
            again = MultiVectorEncoder(str(place / name))
            assert counts(again) == [152, 152]
            assert counts(lfattn.unpatch(again)) == [66, 66]


@pytest.mark.parametrize("length, kept", [("200", 200), ("any", 302)])
def test_tokenizer_json_reads_as_far_as_the_model(folder, tmp_path, length, kept):
    served = Tokenizer.from_file(f"{folder}/tokenizer.json")
    served.enable_truncation(16)
    served.enable_padding(length=16)
    served.save(f"{folder}/tokenizer.json")
    cli.main(["convert", folder, str(tmp_path / "long"), "--max-length", length])
    AutoTokenizer.from_pretrained(tmp_path / "long").save_pretrained(tmp_path / "again")
    for name in ("long", "again"):
        served = Tokenizer.from_file(str(tmp_path / name / "tokenizer.json"))
        assert [len(x) for x in served.encode_batch([words(300), words(3)])] == [kept, kept]
    assert json.loads((tmp_path / "long/tokenizer_config.json").read_text()).get("max_length") != 16


@pytest.mark.parametrize("model_type, length", [("bert", 66), ("modernbert", 30)])
def test_a_trained_length_read_from_a_patched_model(model_type, length, tmp_path):
    model = SentenceTransformer(saved(tiny(model_type), tmp_path))
    model.max_seq_length, found = length, []
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for _ in range(2):
            trained = lfattn.describe(model).trained_length or model.max_seq_length
            lfattn.patch(model, trained_length=trained, max_length=None if length == 66 else 60)
            found.append(torch.tensor(model.encode(words(50))))
    assert_close(*found)
    with pytest.warns(UserWarning, match="^trained_length=100 is beyond the stock model's 66"):
        lfattn.patch(model, trained_length=100)


@pytest.mark.parametrize("limit", [None, "model_max_length"])
@pytest.mark.parametrize("counts, length", [((3, 9), 66), ((3, 64), 66), ((3, 5000), 5002)])
def test_padding_to_the_limit_goes_as_far_as_stocks_or_to_the_longest(
    counts, length, limit, tmp_path
):
    lfattn.patch(tiny("bert"), tokenizer=(first := word_tokenizer(model_max_length=66)))
    first.save_pretrained(tmp_path)
    texts = [words(x) for x in counts]
    for tokenizer in (first, AutoTokenizer.from_pretrained(tmp_path)):
        options = {"padding": "max_length", "max_length": limit and tokenizer.model_max_length}
        found = tokenizer(texts, truncation=True, return_tensors="pt", **options)
        assert found.input_ids.shape == (2, length)
        assert tokenizer.pad(tokenizer(texts), **options).input_ids == found.input_ids.tolist()
        assert len(tokenizer.encode(texts[1], truncation=True, **options)) == length
        assert (
            len(tokenizer(texts[1], padding="max_length", max_length=9, truncation=True).input_ids)
            == 9
        )


def test_threads_and_targets_are_not_cut_or_left_unpadded():
    lfattn.patch(tiny("bert"), tokenizer=(tokenizer := word_tokenizer(model_max_length=66)))
    encode = functools.partial(tokenizer, padding="max_length", truncation=True)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda x: len(encode([words(x)]).input_ids[0]), [3, 200] * 500)
        assert list(found) == [66, 202] * 500
    for counts, lengths in (((3, 200), (66, 202)), ((200, 3), (202, 66))):
        found = encode(words(counts[0]), text_target=words(counts[1]))
        assert (len(found.input_ids), len(found.labels)) == lengths


@pytest.mark.parametrize("length", [200, "any"])
def test_unpatch_restores_the_tokenizers_file(length, tmp_path):
    def files(name):
        tokenizer.save_pretrained(tmp_path / name)
        return {x.name: json.loads(x.read_text()) for x in (tmp_path / name).glob("*.json")}

    tokenizer = word_tokenizer(model_max_length=66)
    tokenizer.backend_tokenizer.enable_truncation(30)
    tokenizer.backend_tokenizer.enable_padding(length=30)
    before = files("before")
    model = lfattn.patch(tiny("bert"), tokenizer=tokenizer, max_length=length)
    assert files("patched") != before
    lfattn.unpatch(model)
    assert files("after") == before


@pytest.mark.parametrize("model_type", ["clip_text_model", "siglip_text_model"])
def test_a_model_that_reads_its_padding_gets_stocks_or_an_error(model_type):
    def pooled(*counts):
        texts, length = [words(x) for x in counts], tokenizer.model_max_length
        found = tokenizer(texts, padding="max_length", max_length=length, truncation=True)
        return model(torch.tensor(found.input_ids)).pooler_output

    model, tokenizer = tiny(model_type), word_tokenizer(model_max_length=66)
    expected = pooled(3, 50)
    lfattn.patch(model, tokenizer=tokenizer)
    assert_close(pooled(3, 50), expected, atol=1e-4, rtol=1e-4)
    assert pooled(100, 200).isfinite().all()
    with pytest.raises(ValueError, match="fits in 66 tokens and is padded further"):
        pooled(3, 200)
