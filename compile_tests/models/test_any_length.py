"""Does a position table that stays as it is give what one that has grown gives?"""

import copy
import io
import warnings

import peft
import pytest
import torch
from sentence_transformers import SentenceTransformer
from torch.ao import quantization
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForSequenceClassification

import lfattn
from compile_tests.models.test_overlap import CLOSE, SERVED
from compile_tests.support.internals import encoder_of
from compile_tests.support.models import saved, tiny, tokens, words

ANY = {"max_length": "any"}
PAPER = {"window": 64}  # with which positions run through the table, whatever its length


def shapes(model):
    return {name: x.shape for name, x in model.state_dict().items()}


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def encoded(model, inputs):
    return encoder_of(model)(**inputs)[0][inputs["attention_mask"] == 1]


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", SERVED)
@torch.no_grad()
def test_every_type(model_type, tmp_path):
    stock, inputs = tiny(model_type), tokens(230)
    if model_type == "tapas":  # which counts positions within each cell, up to the table's last
        inputs["token_type_ids"] = torch.zeros(2, 230, 7, dtype=torch.long)
        inputs["token_type_ids"][..., 1] = torch.arange(230) // 50
    model, grown = (lfattn.patch(copy.deepcopy(stock), max_length=x, **PAPER) for x in ("any", 230))
    assert shapes(model) == shapes(stock)
    assert lfattn.describe(model).max_length is None
    model.save_pretrained(tmp_path)
    for each in (model, lfattn.from_pretrained(tmp_path), pickled(model)):
        assert lfattn.describe(each).options["max_length"] == "any"
        assert_close(encoded(each, inputs), encoded(grown, inputs), **CLOSE)
    assert all(
        type(x) is type(y)
        for x, y in zip(lfattn.unpatch(model).modules(), stock.modules(), strict=True)
    )


@torch.no_grad()
def test_a_sinusoid_is_carried_on_also_when_loaded_and_compiled(tmp_path):
    stock, inputs = tiny("distilbert", sinusoidal_pos_embds=True), tokens(230)
    fresh = AutoModel.from_config(stock.config)  # whose table `tiny` hasn't drawn anew
    stock.embeddings.position_embeddings = fresh.embeddings.position_embeddings
    model, grown = (lfattn.patch(copy.deepcopy(stock), max_length=x, **PAPER) for x in ("any", 230))
    table = grown.embeddings.position_embeddings.weight
    assert not torch.allclose(table[66:132], table[:66], atol=0.1)
    model.save_pretrained(tmp_path)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    for each in (model, AutoModel.from_pretrained(tmp_path), compiled):
        assert_close(each(**inputs)[0], grown(**inputs)[0], **CLOSE)
    with pytest.raises(ValueError, match="the position table holds 66"):
        adapted(model, target_modules=["position_embeddings"])(**inputs)


@pytest.mark.parametrize("copied", ["never", "before", "after"])
@pytest.mark.parametrize("model_type", ["bart", "mbart"])
def test_a_decoder_that_reads_the_input_follows(model_type, copied):
    def step(model, when):
        tables = {"init_lora_weights": True, "modules_to_save": ["embed_positions"]}
        return adapted(model, target_modules=["q_proj"], **tables) if copied == when else model

    stock, inputs = tiny(model_type, AutoModelForSequenceClassification), tokens(230)
    inputs["input_ids"][:, 200] = stock.config.eos_token_id
    grown = lfattn.patch(copy.deepcopy(stock), max_length=230, **PAPER)
    model = step(lfattn.patch(step(stock, "before"), **PAPER), "after")
    assert_close(model(**inputs).logits, grown(**inputs).logits, **CLOSE)


@pytest.mark.parametrize("options", [{}, {"trained_length": 40}, {"window": 8}])
@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_the_others_in_a_batch_change_nothing(model_type, options):
    model, inputs = lfattn.patch(tiny(model_type), **ANY, **options), tokens(900, 3)
    lengths = (900, 150, 30)
    inputs["attention_mask"] = (torch.arange(900) < torch.tensor(lengths)[:, None]).long()
    for row, found, length in zip(inputs["input_ids"], model(**inputs)[0], lengths, strict=True):
        assert_close(found[:length], model(row[None, :length])[0][0], **CLOSE)
    inputs = {name: x.flip(1) for name, x in inputs.items()}
    inputs["input_ids"][inputs["attention_mask"] == 0] = model.config.pad_token_id
    for row, found, length in zip(inputs["input_ids"], model(**inputs)[0], lengths, strict=True):
        assert_close(found[-length:], model(row[None, -length:])[0][0], **CLOSE)


def test_patching_again_keeps_the_rows_and_the_reach():
    model, inputs = lfattn.patch(tiny("bert"), max_length=140), tokens(300)
    torch.nn.init.normal_(model.embeddings.position_embeddings.weight[66:], std=0.25)  # as if tuned
    grown, before = lfattn.patch(copy.deepcopy(model), max_length=300), shapes(model)
    for options in (ANY, {}):
        assert shapes(lfattn.patch(model, **options)) == before
        assert_close(model(**inputs)[0], grown(**inputs)[0])
    assert lfattn.describe(lfattn.patch(model, max_length=200)).max_length == 200
    with pytest.raises(TypeError, match="max_length must be a Python int or 'any'"):
        lfattn.patch(model, max_length="all")


def adapted(model, **options):
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, **{"init_lora_weights": False} | options)
    ).eval()


WRAPS = {
    "lora": lambda x: adapted(x, target_modules=["query", "position_embeddings"]),
    "copy": lambda x: adapted(x, target_modules=["query"], modules_to_save=["position_embeddings"]),
    "int8": lambda x: quantization.quantize_dynamic(
        x, {torch.nn.Embedding: quantization.float_qparams_weight_only_qconfig}
    ),
}


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantiz)")
@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("model_type", ["bert", "roberta"])
@torch.no_grad()
def test_a_wrapped_table_repeats_by_index(model_type, wrap, tmp_path):
    stock, inputs = tiny(model_type), tokens(230)
    model = WRAPS[wrap](copy.deepcopy(stock))
    # The same model with plain tables, which can grow.
    plain = copy.deepcopy(model).merge_and_unload() if wrap != "int8" else stock
    for name, table in model.named_modules() if wrap == "int8" else ():
        if hasattr(table, "num_embeddings"):
            plain.get_submodule(name).weight.copy_(table.weight().dequantize())
    expected = encoded(lfattn.patch(plain, max_length=230), inputs)
    lfattn.patch(model, max_length=230)
    real = inputs["attention_mask"] == 1
    assert lfattn.describe(model).max_length == 230
    assert_close(model(**inputs)[0][real], expected, **CLOSE)
    with pytest.raises(ValueError, match="max_length=231"):
        model(**tokens(231))
    if wrap != "int8":
        model.save_pretrained(tmp_path, save_embedding_layers=False)
        again = peft.PeftModel.from_pretrained(stock, tmp_path)
        assert_close(again(**inputs)[0][real], expected, **CLOSE)


def test_an_adapter_and_its_model_keep_the_longer_reach(tmp_path):
    inputs, adapter = tokens(300), adapted(lfattn.patch(tiny("bert"), **PAPER))
    adapter.save_pretrained(tmp_path)
    for base in (tiny("bert"), lfattn.patch(tiny("bert"), max_length=140, **PAPER)):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*patch")
            again = peft.PeftModel.from_pretrained(base, tmp_path)
        assert_close(again(**inputs)[0], adapter(**inputs)[0], **CLOSE)


def test_a_sentence_model_reads_100_000_tokens_also_when_loaded(tmp_path):
    model = SentenceTransformer(saved(tiny("bert"), tmp_path / "stock"), device="cpu")
    lfattn.patch(model, trained_length=48, **ANY).save(str(tmp_path / "long"))
    again = SentenceTransformer(str(tmp_path / "long"), device="cpu")
    found = [x.encode(words(100_000), output_value="token_embeddings") for x in (model, again)]
    assert found[0].shape == (100_002, 32)
    assert_close(*found)
    assert lfattn.unpatch(again).max_seq_length == 66
    assert (
        SentenceTransformer(
            str(tmp_path / "long"), processor_kwargs={"model_max_length": 66}
        ).max_seq_length
        == 66
    )
