"""Is a reloaded model the one that was saved, and does a save that goes wrong lose nothing?"""

import copy
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors import SafetensorError
from sentence_transformers import SentenceTransformer
from torch import nn
from torch.testing import assert_close
from transformers import AutoModel, BertModel, BertPreTrainedModel
from transformers import AutoModelForSequenceClassification as Classifier

import lfattn
from compile_tests.models.test_released import TEXTS
from compile_tests.support.models import saved, tiny, tokens
from lfattn.tools import cli

RELEASE = Version(transformers.__version__).release
CHECKPOINTS = Path(__file__).parent / "checkpoints"


def reloaded(model, folder, **options):
    model.save_pretrained(folder)
    again, report = lfattn.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return again


def assert_same(found, expected, length=60):
    inputs = tokens(length)
    assert lfattn.describe(found) == lfattn.describe(expected)
    assert_close(found(**inputs)[0], expected(**inputs)[0])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("kept", [[0, 1], [0, 2], [2, 0]])
@pytest.mark.parametrize("model_type, stack", [("bert", "encoder.layer"), ("modernbert", "layers")])
def test_layers_dropped_or_moved(model_type, stack, kept, tmp_path):
    kinds = {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}
    model = tiny(model_type, num_hidden_layers=3, **kinds if model_type == "modernbert" else {})
    lfattn.patch(model, window=8, max_length=70, layers={-1: {"window": 2}})
    model.set_submodule(stack, nn.ModuleList(model.get_submodule(stack)[at] for at in kept))
    if model_type == "modernbert" and kept[0] != 0:  # its first layer has no norm
        with pytest.raises(ValueError, match="Keep the encoder's first layer in its place"):
            model.save_pretrained(tmp_path / "new")
        assert not list(tmp_path.iterdir())
    elif model_type == "modernbert" and 1 not in kept and RELEASE < (5, 17):
        with pytest.raises(ValueError, match=r"^Upgrade transformers"):
            model.save_pretrained(tmp_path / "new")
        assert not list(tmp_path.iterdir())
    else:
        assert_same(reloaded(model, tmp_path), model)


@pytest.mark.parametrize(
    "folder, depth",
    [("roberta-layers", 1), ("albert-layers", 2), ("bert-projections", 1), ("longformer", 1)],
)
def test_loading_fewer_layers(folder, depth, tmp_path):
    folder = CHECKPOINTS / "release-ad31d17" / folder
    whole = lfattn.from_pretrained(folder)
    whole.save_pretrained(tmp_path)
    more = {"attention_window": [8]} if folder.name == "longformer" else {}
    for source in (folder, tmp_path):
        fewer = lfattn.from_pretrained(source, num_hidden_layers=depth, **more)
        assert lfattn.describe(fewer).layers == lfattn.describe(whole).layers[:depth]


def test_a_layer_from_a_stock_model_neither_runs_nor_saves(tmp_path):
    model = lfattn.patch(tiny("bert"), window=4)
    model.encoder.layer[1] = tiny("bert").encoder.layer[1]
    with pytest.raises(RuntimeError):
        model(**tokens())
    with pytest.raises(ValueError, match=r"^Call lfattn.patch\(model\) again"):
        model.save_pretrained(tmp_path)
    assert_same(reloaded(lfattn.patch(model, window=4), tmp_path), model)


@pytest.mark.parametrize("length", [50, 300])
def test_positions_and_embeddings_resized(length, tmp_path):
    model = lfattn.patch(tiny("distilbert"), window=4, max_length=100)
    model.resize_position_embeddings(length)
    model.embeddings.position_ids = torch.arange(length)[None]  # which stock leaves too short
    model.resize_token_embeddings(120)
    assert lfattn.describe(model).max_length == length
    assert_same(reloaded(model, tmp_path), model, length)


@pytest.mark.parametrize("head_patched", [False, True])
@pytest.mark.parametrize("encoder_patched", [False, True])
@pytest.mark.parametrize("model_type", ["roberta", "deberta-v2"])
def test_the_encoder_swapped(model_type, head_patched, encoder_patched, tmp_path):
    model, other = tiny(model_type, Classifier), tiny(model_type, Classifier).base_model
    if head_patched:
        lfattn.patch(model, window=8, max_length=200)
    if encoder_patched:
        lfattn.patch(other, window=2, max_length=100)
    setattr(model, model.base_model_prefix, other)
    model.save_pretrained(tmp_path, state_dict=model.state_dict())
    assert_same(Classifier.from_pretrained(tmp_path), model, 100 if encoder_patched else 60)


def test_a_seq2seq_encoder_swapped_or_saved_alone(tmp_path):
    model = tiny("bart")
    model.encoder = lfattn.patch(tiny("bart"), window=4, max_length=100).encoder
    model.encoder.embed_tokens = model.shared
    again, inputs = reloaded(model, tmp_path / "bart"), tokens(100)
    assert_close(again.encoder(**inputs)[0], model.encoder(**inputs)[0])
    assert_close(again.state_dict(), model.state_dict())
    encoder = lfattn.patch(tiny("encoder-decoder"), window=4, max_length=100).encoder
    assert_same(reloaded(encoder, tmp_path / "encoder"), encoder, 100)


def test_two_heads_on_one_encoder(tmp_path):
    first, second = (tiny("bert", Classifier, num_labels=count) for count in (2, 3))
    second.bert = first.bert
    lfattn.patch(nn.ModuleList([first, second]), window=8, max_length=80)
    lfattn.patch(second, window=2, max_length=100)
    for at, head in enumerate((first, second)):
        assert lfattn.describe(head).layers[0].window == (1, 1)
        assert_same(reloaded(head, tmp_path / str(at)), head, 100)
    lfattn.unpatch(second)
    first.save_pretrained(tmp_path / "stock")
    assert_same(Classifier.from_pretrained(tmp_path / "stock"), first)


class Towers(BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.towers = nn.ModuleList([BertModel(config), BertModel(config)])
        self.post_init()


@pytest.mark.parametrize("both", [False, True])
def test_two_towers(both, tmp_path):
    model = Towers(tiny("bert").config).eval()
    lfattn.patch(model.towers[1], window=2, max_length=100, global_projections=True)
    if both:
        lfattn.patch(model.towers[0], window=8, max_length=80)
    again = reloaded(model, tmp_path, model_class=Towers)
    for found, expected in zip(again.towers, model.towers, strict=True):
        assert_same(found, expected)
    with pytest.raises(ValueError, match=r"^Load this checkpoint with the class that it was saved"):
        AutoModel.from_pretrained(tmp_path)


def test_a_patched_tower_is_loaded_alone(tmp_path):
    model, image = tiny("clip"), torch.randn(1, 3, 24, 24)
    lfattn.patch(model.vision_model, window=4)
    lfattn.patch(model.text_model, window=4, max_length=100)
    whole = reloaded(model, tmp_path)
    for again in (whole.vision_model, transformers.CLIPVisionModel.from_pretrained(tmp_path)):
        assert_close(again(image)[0], model.vision_model(image)[0])
    for again in (whole.text_model, transformers.CLIPTextModel.from_pretrained(tmp_path)):
        assert_same(again, model.text_model, 100)


class OwnTable(BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert = BertModel(config)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, 32)
        self.post_init()


def test_a_heads_own_table_is_left_alone(tmp_path):
    model = lfattn.patch(OwnTable(tiny("bert").config).eval(), window=4, max_length=100)
    assert len(model.position_embeddings.weight) == 66
    assert_same(reloaded(model, tmp_path, model_class=OwnTable).bert, model.bert, 100)


def test_a_compiled_submodule_is_saved_under_its_own_names(tmp_path):
    model = lfattn.patch(tiny("bert", transformers.AutoModelForMaskedLM), window=4, max_length=100)
    encoder, model.bert = model.bert, torch.compile(model.bert, backend="eager")
    assert_same(reloaded(model, tmp_path).bert, encoder)


@pytest.mark.parametrize("first, second", [("50GB", "20KB"), ("20KB", "50GB"), ("20KB", "30KB")])
def test_no_old_weights_outlast_a_save(first, second, tmp_path):
    lfattn.patch(tiny("bert"), window=8, max_length=70).save_pretrained(
        tmp_path, max_shard_size=first
    )
    model = lfattn.patch(tiny("bert"), window=2, max_length=70)
    nn.init.normal_(model.embeddings.word_embeddings.weight)
    model.save_pretrained(tmp_path, max_shard_size=second)
    model.save_pretrained(tmp_path / "fresh", max_shard_size=second)
    assert {x.name for x in tmp_path.glob("model*")} == {
        x.name for x in tmp_path.glob("fresh/model*")
    }
    assert_same(lfattn.from_pretrained(tmp_path), model)


def test_a_save_that_fails_leaves_the_old_files(tmp_path):
    old, new = (lfattn.patch(tiny("bert"), window=x, max_length=70) for x in (8, 2))
    old.save_pretrained(tmp_path)
    before = contents(tmp_path)
    with mock.patch("transformers.modeling_utils.safe_save_file", side_effect=OSError("full")):
        with pytest.raises(OSError, match="full"):
            new.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def convert(*arguments):
    cli.main(["convert", *map(str, arguments)])


def test_convert_keeps_a_pattern_but_for_what_it_is_told(tmp_path):
    options = {"dilation": 2, "layers": {0: {"block": 4, "dilation": 1}}, "global_tokens": "first"}
    source = saved(lfattn.patch(tiny("bert"), window=32, max_length=100, **options), tmp_path / "a")
    convert(source, tmp_path / "b", "--max-length", 200, "--window", 16)
    expected = lfattn.patch(tiny("bert"), window=16, max_length=200, **options)
    assert_same(lfattn.from_pretrained(tmp_path / "b"), expected, 200)


def test_convert_keeps_a_sentence_models_pooling(tmp_path):
    source = shutil.copytree(CHECKPOINTS / "release-ad31d17" / "sentence", tmp_path / "a")
    (source / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 100}))
    convert(source, tmp_path / "b", "--max-length", 200)
    before, after = (SentenceTransformer(str(tmp_path / x), device="cpu") for x in "ab")
    assert after.max_seq_length == 200
    assert_close(after.encode(TEXTS), before.encode(TEXTS))


def test_a_convert_that_fails_leaves_nothing(tmp_path):
    source = saved(tiny("bert"), tmp_path / "a")
    with mock.patch(
        "transformers.modeling_utils.safe_save_file", side_effect=SafetensorError("full")
    ):
        with pytest.raises(SystemExit, match=r"could not be written.*full"):
            convert(source, tmp_path / "b")
    assert not (tmp_path / "b").exists()


def test_a_config_follows_its_model(tmp_path):
    model = lfattn.patch(tiny("distilbert", n_layers=3), window=8, layers={0: {"window": 2}})
    model = copy.deepcopy(model)
    del model.transformer.layer[0]
    model.config.n_layers = 2
    model.resize_position_embeddings(200)
    twin = AutoModel.from_config(model.config).eval()
    twin.load_state_dict(model.state_dict())
    assert_same(twin, model)
    model.transformer.layer[0] = lfattn.patch(twin, window=4).transformer.layer[0]
    model.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    assert_same(lfattn.from_pretrained(tmp_path), model)
    assert (
        "import lfattn"
        in json.loads((tmp_path / "config.json").read_text())["experts_implementation"]
    )


def test_an_encoder_that_its_models_config_does_not_describe(tmp_path):
    head = tiny("roberta", transformers.AutoModelForMaskedLM)
    other = tiny("roberta", num_attention_heads=2, hidden_act="relu")
    head.roberta, other.pooler = lfattn.patch(other, window=4, max_length=100), None
    head.tie_weights()
    assert_same(reloaded(head, tmp_path / "head"), head, 100)

    model = Towers(tiny("bert").config).eval()
    del lfattn.patch(model.towers[1], window=2, max_length=100).encoder.layer[0]
    again = reloaded(model, tmp_path / "towers", model_class=Towers)
    assert_same(again.towers[1], model.towers[1], 100)


def test_a_layer_dropped_and_then_another_patch(tmp_path):
    model = lfattn.patch(tiny("longformer", num_hidden_layers=3, attention_window=[4, 8, 16]))
    del model.encoder.layer[1]
    assert_same(reloaded(lfattn.patch(model, max_length=100), tmp_path), model, 100)


def test_a_length_given_on_loading_holds_and_unpatching_leaves_no_trace(tmp_path):
    lfattn.patch(tiny("bert"), window=4, max_length=100).save_pretrained(tmp_path)
    model = lfattn.from_pretrained(
        tmp_path, max_position_embeddings=200, ignore_mismatched_sizes=True
    )
    assert lfattn.describe(model).max_length == 200
    lfattn.unpatch(model).save_pretrained(tmp_path / "stock")
    assert "lfattn" not in (tmp_path / "stock" / "config.json").read_text()


@pytest.mark.parametrize("length", ["any", 80, 200])
def test_an_edited_length_that_the_table_does_not_have_is_refused(length, tmp_path):
    lfattn.patch(tiny("bert"), max_length=100).save_pretrained(tmp_path)
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"lfattn": config["lfattn"] | {"max_length": length}}))
    with pytest.raises(ValueError, match=r"has 100 positions.*pass the new max_length"):
        AutoModel.from_pretrained(tmp_path)


def test_a_subclasses_own_table_is_left_alone():
    model = tiny("bert")
    model.sentences = nn.ModuleDict({"position_embeddings": nn.Embedding(10, 32)})
    assert len(lfattn.patch(model).sentences.position_embeddings.weight) == 10


def test_convert_keeps_the_question_rule_under_a_new_window(tmp_path):
    convert(
        saved(lfattn.patch(tiny("bert"), max_length=100), tmp_path / "a"),
        tmp_path / "b",
        "--window",
        16,
    )
    layer = lfattn.describe(lfattn.from_pretrained(tmp_path / "b")).layers[0]
    assert (layer.window, layer.global_tokens) == ((8, 8), "question")
