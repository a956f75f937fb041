"""Does a saved model load, patched, through every library's own functions, or else not at all?"""

import copy

import peft
import pytest
import torch
from datasets import Dataset
from sentence_transformers import (
    CrossEncoder,
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss
from torch.testing import assert_close
from transformers import AutoModel
from transformers import AutoModelForSequenceClassification as Classifier

import lfattn
from compile_tests.models import routes
from compile_tests.models.remote_model import RemoteConfig, RemoteModel
from compile_tests.support.models import saved, tiny, tokens, words
from compile_tests.support.tools import run_python

OPTIONS = {"window": 8, "max_length": 100, "global_projections": True}
LORA = {"task_type": "SEQ_CLS", "init_lora_weights": False}


@pytest.fixture
def stock(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return saved(tiny("bert", Classifier, num_labels=1), "stock")


def remote_model():
    model = RemoteModel(
        RemoteConfig(vocab_size=100, max_position_embeddings=66, num_attention_heads=4)
    ).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


@pytest.mark.sweep
@torch.no_grad()
def test_every_route_in_a_process_of_its_own(stock, tmp_path, monkeypatch):
    model = lfattn.patch(Classifier.from_pretrained(stock), **OPTIONS)
    adapters = {
        "lora": peft.LoraConfig(**LORA),
        "prompt": peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3),
    }
    adapted = {name: peft.get_peft_model(copy.deepcopy(model), x) for name, x in adapters.items()}
    model.bert.encoder.layer[0].attention.self.key_global.weight.neg_()
    saved(model, "classifier")
    torch.save(model.state_dict(), "weights.pt")
    sentence = lfattn.patch(SentenceTransformer(stock, device="cpu"), **OPTIONS)
    sentence.save("sentence", create_model_card=False)
    monkeypatch.setattr(RemoteConfig, "_auto_class", "AutoConfig")
    monkeypatch.setattr(RemoteModel, "_auto_class", "AutoModel")
    remote = lfattn.patch(remote_model(), window=8, max_length=100)
    remote.save_pretrained("remote")
    expected = {
        "logits": routes.logits(model),
        "hidden": routes.hidden(model.bert),
        "embed": routes.embed(sentence),
        "remote": routes.hidden(remote),
    }
    pair = routes.transformers.AutoTokenizer.from_pretrained("classifier")(
        "w1 w2", routes.TEXTS[0], return_tensors="pt"
    )
    expected["rank"] = model(**pair).logits[0].sigmoid()
    for name, each in adapted.items():
        each.save_pretrained(name)
        expected[name] = routes.logits(each)
    torch.save(expected, "expected.pt")

    code = "import sys; from compile_tests.models import routes; routes.main(sys.argv[1])"
    # Chunks need no kernel, which each process would have to load.
    said = run_python(code, tmp_path, LFATTN_BACKEND="chunks", HF_MODULES_CACHE=tmp_path / "code")
    assert said == "ran 35"


def test_a_remote_encoder_under_a_built_in_name():
    stock, inputs = remote_model(), tokens()
    wide = lfattn.patch(copy.deepcopy(stock), window=66, block=40)
    assert_close(wide(**inputs)[0][:, :33], stock(**inputs)[0][:, :33], atol=1e-4, rtol=1e-4)
    with pytest.raises(lfattn.UnsupportedModelError, match="takes no position_ids"):
        lfattn.patch(wide, trained_length=30)
    narrow = lfattn.patch(wide, window=2)
    assert not torch.allclose(narrow(**inputs)[0], stock(**inputs)[0], atol=0.1)


def test_an_adapter_brings_its_settings_to_a_model_with_others(stock):
    trained = peft.get_peft_model(
        lfattn.patch(Classifier.from_pretrained(stock), **OPTIONS), peft.LoraConfig(**LORA)
    )
    trained.save_pretrained("lora")
    other, inputs = lfattn.patch(Classifier.from_pretrained(stock), window=2), tokens(90)
    with pytest.warns(UserWarning, match="trained under other lfattn settings"):
        loaded = peft.PeftModel.from_pretrained(other, "lora")
    assert_close(loaded(**inputs).logits, trained.eval()(**inputs).logits)

    lfattn.unpatch(loaded).save_pretrained("plain")
    assert not lfattn.describe(
        peft.AutoPeftModelForSequenceClassification.from_pretrained("plain")
    ).patched


@pytest.mark.parametrize("targets", [None, ["query", "value"], r".*\.(query|value)"])
def test_lora_reaches_the_global_projections(targets):
    model = lfattn.patch(tiny("bert", Classifier), **OPTIONS)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **LORA))
    model(**tokens()).logits.sum().backward()
    trained = {
        name.split(".")[-4]
        for name, x in model.named_parameters()
        if "lora_A" in name and x.grad.any()
    }
    assert trained == {"query", "value", "query_global", "value_global"}


def test_a_prompt_is_global_beside_the_callers_global_tokens():
    base, inputs = lfattn.patch(tiny("bert"), window=4), tokens()
    config = peft.PromptTuningConfig(task_type="FEATURE_EXTRACTION", num_virtual_tokens=3)
    model, given = peft.get_peft_model(base, config).eval(), torch.rand(2, 40) < 0.1
    vectors = torch.cat([model.get_prompt(2), base.get_input_embeddings()(inputs["input_ids"])], 1)
    real, is_global = (
        torch.nn.functional.pad(x, (3, 0), value=1) for x in (inputs["attention_mask"], given)
    )
    expected = base(inputs_embeds=vectors, attention_mask=real, global_attention_mask=is_global)
    assert_close(model(**inputs, global_attention_mask=given)[0], expected[0])


def test_prefix_tuning_is_refused():
    config = peft.PrefixTuningConfig(task_type="FEATURE_EXTRACTION", num_virtual_tokens=3)
    with pytest.raises(ValueError, match="In place of prefix tuning"):
        peft.get_peft_model(lfattn.patch(tiny("bert")), config)(**tokens())


def test_the_sentence_trainer_keeps_the_best_weights_and_resumes(stock):
    rows = {"a": [words(80, at) for at in range(4)], "b": [words(70, 9 + at) for at in range(4)]}
    # Training pulls away from the held-out labels, so the first checkpoint is the best.
    lessons, held_out = (Dataset.from_dict(rows | {"label": [x] * 4}) for x in (-1.0, 1.0))

    def train(folder, checkpoint=None, **options):
        model = lfattn.patch(SentenceTransformer(stock, device="cpu"), **OPTIONS)
        steps = {"max_steps": 3, "save_steps": 1, "eval_steps": 1, "eval_strategy": "steps"}
        settings = SentenceTransformerTrainingArguments(
            folder, learning_rate=0.01, use_cpu=True, report_to=[], **steps, **options
        )
        loss = CosineSimilarityLoss(model)
        SentenceTransformerTrainer(model, settings, lessons, held_out, loss).train(checkpoint)
        return model.state_dict()

    best = train("whole", load_best_model_at_end=True)
    first, last = (SentenceTransformer(f"whole/checkpoint-{x}").state_dict() for x in (1, 3))
    assert_close(best, first)
    assert not all(torch.equal(best[name], last[name]) for name in best)
    assert_close(train("resumed", "whole/checkpoint-2"), last)


def test_a_stock_model_is_built_and_saved_as_ever(stock, tmp_path):
    config = tiny("bert").config
    assert AutoModel.from_config(config).config is config
    files = {path.name for path in (tmp_path / stock).iterdir()}
    assert files == {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
    assert "lfattn" not in (tmp_path / stock / "config.json").read_text()
    with pytest.raises(ValueError, match="was not saved patched"):
        lfattn.from_pretrained(stock, model_class=CrossEncoder)


@pytest.mark.sweep
def test_lora_added_before_the_patch_loads_with_only_lfattn_imported(stock, tmp_path):
    model = peft.get_peft_model(Classifier.from_pretrained(stock), peft.LoraConfig(**LORA))
    lfattn.patch(model, **OPTIONS).eval().save_pretrained("lora")
    torch.save((inputs := tokens(90), model(**inputs).logits), "expected.pt")
    code = """
        import os, sys, torch, lfattn
        os.chdir(sys.argv[1])
        inputs, expected = torch.load("expected.pt")
        torch.testing.assert_close(lfattn.from_pretrained("lora")(**inputs).logits, expected)
    """
    assert run_python(code, tmp_path, LFATTN_BACKEND="chunks") == ""
