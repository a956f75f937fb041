"""Does whatever holds a patched model read as far as it does, however the two came together?"""

import copy
import pickle
import types

import pytest
import torch
from sentence_transformers import SentenceTransformer
from torch import nn
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForTokenClassification, AutoTokenizer, pipeline

import lfattn
from compile_tests.support.models import saved, tiny, tokens, word_tokenizer, words
from compile_tests.support.tools import run_python

TEXT = words(5000)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def folder(tmp_path):
    return saved(tiny("bert", AutoModelForTokenClassification), tmp_path / "stock")


def tagger(model, **options):
    return pipeline("token-classification", model, ignore_labels=[], device="cpu", **options)


def patched_inside(holder, name):
    lfattn.patch(getattr(holder, name))
    return holder


def beside_a_stock_tokenizer(folder):
    lfattn.patch(AutoModelForTokenClassification.from_pretrained(folder)).save_pretrained(folder)
    return folder


def built_later(folder):
    model = lfattn.patch(AutoModelForTokenClassification.from_pretrained(folder))
    return tagger(model, tokenizer=AutoTokenizer.from_pretrained(folder))


def saved_whole(holder, folder):
    lfattn.patch(holder).save_pretrained(f"{folder}-long")
    return f"{folder}-long"


PIPELINES = {
    "as a whole": lambda x: lfattn.patch(tagger(x)),
    "inside": lambda x: patched_inside(tagger(x), "model"),
    "built later": built_later,
    "loaded": lambda x: tagger(saved_whole(tagger(x), x)),
    "loaded beside a stock tokenizer": lambda x: tagger(beside_a_stock_tokenizer(x)),
    "unpickled": lambda x: pickle.loads(pickle.dumps(patched_inside(tagger(x), "model"))),
}
SENTENCE_MODELS = {
    "as a whole": lambda x: lfattn.patch(SentenceTransformer(x)),
    "inside": lambda x: patched_inside(SentenceTransformer(x), "transformers_model"),
    "loaded": lambda x: SentenceTransformer(saved_whole(SentenceTransformer(x), x)),
    "loaded beside a stock tokenizer": lambda x: SentenceTransformer(beside_a_stock_tokenizer(x)),
    "unpickled": lambda x: pickle.loads(pickle.dumps(lfattn.patch(SentenceTransformer(x)))),
}


@pytest.mark.parametrize("way", PIPELINES)
def test_a_pipeline(way, folder):
    tag = PIPELINES[way](folder)
    assert len(tag(TEXT)) == 5000
    assert lfattn.describe(tag).patched
    lfattn.unpatch(tag.model)
    assert len(tag(TEXT)) == 64


@pytest.mark.parametrize("way", SENTENCE_MODELS)
def test_a_sentence_model(way, folder):
    model = SENTENCE_MODELS[way](folder)
    assert len(model.encode(TEXT, output_value="token_embeddings")) == 5002
    lfattn.unpatch(model.transformers_model)
    assert model.max_seq_length == 66


def test_a_tokenizer_that_a_stock_pipeline_shares_serves_both(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    long, stock = (tagger(folder, tokenizer=tokenizer) for _ in range(2))
    assert lfattn.patch(long) is long
    assert [len(tag(TEXT)) for tag in (long, stock, long)] == [5000, 64, 5000]


def test_a_tokenizer_of_two_patched_models_is_restored_with_the_second():
    tokenizer = word_tokenizer(model_max_length=66)
    first, second = (lfattn.patch(tiny("bert"), tokenizer=tokenizer) for _ in range(2))
    lfattn.unpatch(first)
    assert len(tokenizer(TEXT, truncation=True).input_ids) == 5002
    lfattn.unpatch(second)
    assert tokenizer.model_max_length == 66


def test_a_limit_that_the_user_sets_afterwards_stays(folder):
    tag = lfattn.patch(tagger(folder))
    tag.tokenizer.model_max_length = 102
    assert len(tag(TEXT)) == len(lfattn.patch(tag)(TEXT)) == 100
    assert len(lfattn.patch(tag, max_length="any")(TEXT)) == 5000


def test_a_sentence_model_stays_stock_up_to_its_own_limit(folder):
    stock = SentenceTransformer(folder)
    stock.max_seq_length = 40
    model = patched_inside(copy.deepcopy(stock), "transformers_model")
    assert lfattn.describe(model).full_length == lfattn.describe(model).period == 40
    assert_close(model.encode(words(38)), stock.encode(words(38)))
    assert lfattn.describe(lfattn.patch(model)).full_length == 40


def test_a_worker_reads_and_cuts_as_its_parent_does(folder, tmp_path):
    for name, options in (("any", {}), ("limited", {"max_length": 100})):
        tokenizer = word_tokenizer(model_max_length=66)
        lfattn.patch(AutoModel.from_pretrained(folder), tokenizer=tokenizer, **options)
        (tmp_path / name).write_bytes(pickle.dumps(tokenizer))
    code = """
        import pathlib, pickle, sys, warnings
        with warnings.catch_warnings(record=True) as said:
            for name in ("any", "limited"):
                tokenizer = pickle.loads(pathlib.Path(sys.argv[1], name).read_bytes())
                for text in ("w1", "w1 " * 200):
                    print(len(tokenizer(text, padding="max_length", truncation=True).input_ids))
        print(sum("cut to 100" in str(x.message) for x in said))
    """
    assert run_python(code, tmp_path).split() == ["66", "202", "100", "100", "1"]


def test_a_module_with_both_kinds_of_encoder():
    own = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 48, batch_first=True), 1).eval()
    both, x = nn.ModuleList([tiny("bert"), own]), torch.randn(1, 70, 32)
    stock, alone = own(x), lfattn.patch(copy.deepcopy(own), window=8)
    assert [lfattn.describe(x).patched for x in lfattn.patch(both)] == [True, False]
    lfattn.patch(both, window=8)
    assert lfattn.describe(both[0]).layers[0].window == (4, 4)
    assert_close(own(x), alone(x))
    lfattn.unpatch(both)
    assert_close(own(x), stock)


def test_gliners_labels_are_the_question():
    """A stand-in with its attributes: the package needs an older transformers than ours."""
    wrapper, tokenizer = nn.ModuleList([tiny("deberta-v2")]), word_tokenizer(model_max_length=66)
    config = types.SimpleNamespace(max_len=40)
    wrapper.data_processor = types.SimpleNamespace(
        transformer_tokenizer=tokenizer, sep_token="w0", config=config
    )
    (model,), ids = lfattn.patch(wrapper), tokens(200, 1)["input_ids"]
    ids[0, 6] = tokenizer.convert_tokens_to_ids("w0")
    labels = (torch.arange(200) <= 6)[None]
    assert_close(model(ids)[0], model(ids, global_attention_mask=labels)[0])
    assert min(config.max_len, tokenizer.model_max_length) > 10**8
    lfattn.unpatch(wrapper)
    assert (config.max_len, tokenizer.model_max_length) == (40, 66)
