"""Does a patch survive what other code does with a model's config and its position table?"""

import copy
import types
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, BertConfig

import lfattn
from compile_tests.models.test_saving import assert_same, reloaded
from compile_tests.support.models import tiny, tiny_config, tokens, word_tokenizer
from compile_tests.support.tools import run_python


@pytest.mark.sweep
def test_the_guard_survives_stock_round_trips_of_the_config(tmp_path):
    models = {name: lfattn.patch(tiny(name), window=4) for name in ("bert", "distilbert")}
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    code = """
        import pathlib, pickle, sys, transformers as T
        for folder in pathlib.Path(sys.argv[1]).iterdir():
            kind = T.CONFIG_MAPPING[folder.name]
            config = T.AutoConfig.from_pretrained(folder, attn_implementation="sdpa")
            config.id2label, config.label2id = {0: "no", 1: "yes"}, {"no": 0, "yes": 1}
            config.save_pretrained(folder)
            config = kind.from_pretrained(folder)
            config = pickle.loads(pickle.dumps(kind.from_dict(config.to_dict())))
            config.to_json_file(folder / "config.json", use_diff=False)
            for load in (
                lambda: T.AutoModel.from_pretrained(folder),
                lambda: T.AutoModel.from_pretrained(folder, attn_implementation="eager"),
                lambda: T.MODEL_MAPPING[kind].from_pretrained(folder),
                lambda: T.AutoModel.from_config(config),
            ):
                try:
                    load()
                except (ValueError, AttributeError) as error:
                    print("run `import lfattn`" in str(error))
        assert "lfattn" not in sys.modules
    """
    assert run_python(code, tmp_path).split() == ["True"] * 8
    for name, model in models.items():
        again = lfattn.from_pretrained(tmp_path / name)
        assert_same(again, model)
        assert again.config.id2label[1] == "yes"


class Wrapper(nn.Module):
    def __init__(self, config, holder):
        super().__init__()
        self.settings = holder(config)
        self.encoder = AutoModel.from_config(config).eval()


HOLDERS = {
    "itself": (lambda x: x, lambda x: x),
    "in a config": (lambda x: BertConfig(encoder_config=x), lambda x: x.encoder_config),
    "in a dict": (lambda x: {"encoder": x}, lambda x: x["encoder"]),
    "a copy": (lambda x: types.SimpleNamespace(own=copy.deepcopy(x)), lambda x: x.own),
}


@pytest.mark.parametrize("hold, held", HOLDERS.values(), ids=HOLDERS)
def test_a_wrappers_config_follows_and_the_callers_does_not(hold, held, tmp_path):
    def rebuilt(model):
        held(model.settings).save_pretrained(tmp_path)
        again = Wrapper(AutoConfig.from_pretrained(tmp_path), hold)
        again.load_state_dict(model.state_dict())
        assert_same(again.encoder, model.encoder)
        return again

    config = tiny_config("roberta")
    model, sibling = Wrapper(config, hold), AutoModel.from_config(config)
    before = config.to_dict()
    again = rebuilt(lfattn.patch(model, window=8, max_length=100))
    assert (config.to_dict(), lfattn.describe(sibling).patched) == (before, False)
    assert lfattn.describe(rebuilt(lfattn.patch(again, window=2))).layers[0].window == (1, 1)
    assert not lfattn.describe(rebuilt(lfattn.unpatch(again))).patched


def test_a_held_config_of_another_model_stays_stock():
    model = Wrapper(tiny_config("bert"), lambda _: BertConfig())
    assert lfattn.patch(model).settings.to_dict() == BertConfig().to_dict()


@pytest.mark.parametrize("rows", [66, 300])
@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert"])
def test_a_position_table_of_another_length(model_type, rows, tmp_path):
    model = lfattn.patch(tiny(model_type), window=4, max_length=100)
    model.embeddings.position_embeddings.weight = nn.Parameter(torch.randn(rows, 32))
    expected = model(**(inputs := tokens(60)))[0]
    with pytest.raises(ValueError, match=r"position table holds .* lfattn\.patch"):
        model(**tokens(min(rows + 1, 150)))
    assert_close(reloaded(model, tmp_path)(**inputs)[0], expected)
    lfattn.patch(model, window=4, max_length=150)
    assert_close(model(**inputs)[0], expected)
    assert_same(reloaded(model, tmp_path), model, 150)


def test_a_seq2seq_encoders_table_of_another_length(tmp_path):
    model = lfattn.patch(tiny("bart"), window=4, max_length=100)
    model.encoder.embed_positions.weight = tiny("bart").encoder.embed_positions.weight
    with pytest.raises(ValueError, match="position table was replaced"):
        model.save_pretrained(tmp_path)
    lfattn.patch(model, window=4, max_length=100)
    assert_close(reloaded(model, tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("was_patched", [False, True])
@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("step", ["adding weights", "the tokenizer"])
def test_a_patch_that_fails_half_way_changes_nothing(was_patched, step, error):
    model, inputs, tokenizer = tiny("roberta"), tokens(), word_tokenizer(model_max_length=64)
    if was_patched:
        lfattn.patch(model, window=8, max_length=70)

    def state():
        shapes = {name: x.shape for name, x in model.named_buffers()}
        kinds = [type(x) for x in model.modules()]
        return (
            model(**inputs)[0].tolist(),
            lfattn.describe(model),
            model.config.to_dict(),
            shapes,
            kinds,
        )

    def add_module(module, *args, add=nn.Module.add_module):
        if module is model.encoder.layer[1].attention.self:  # and not in the trial run's copy
            raise error
        add(module, *args)

    faults = {
        "adding weights": mock.patch.object(nn.Module, "add_module", add_module),
        "the tokenizer": mock.patch.object(
            type(tokenizer),
            "backend_tokenizer",
            mock.Mock(truncation=None, padding=None, no_padding=mock.Mock(side_effect=error)),
        ),
    }
    before = state()
    with faults[step], pytest.raises(error):
        lfattn.patch(model, window=2, max_length=200, global_projections=True, tokenizer=tokenizer)
    assert (state(), tokenizer.model_max_length) == (before, 64)
