"""Does `lfattn convert` keep every trained weight, invent none, and name what is wrong?"""

import json
import shutil

import onnxruntime
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize
from torch.testing import assert_close

import lfattn
from compile_tests.support.models import saved, tiny, words
from compile_tests.support.tools import start_python
from lfattn.tools import cli

TABLE = "embeddings.position_embeddings.weight"


def convert(source, out, *options):
    cli.main(["convert", str(source), str(out), "--max-length", "200", *options])
    return out


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.mark.parametrize(
    "model_type, held, named, file",
    [
        ("bert", "ForPreTraining", "BertForMaskedLM", "safetensors"),
        ("bert", "ForPreTraining", "BertForMaskedLM", "old"),
        ("roberta", "ForSequenceClassification", "RobertaForQuestionAnswering", "sharded"),
        ("roberta", "ForMaskedLM", "RobertaForSequenceClassification", "safetensors"),
    ],
)
def test_the_weights_are_the_sources(model_type, held, named, file, tmp_path):
    source, model = tmp_path / "a", tiny(model_type, getattr(transformers, f"AutoModel{held}"))
    saved(model, source)
    before = load_file(source / "model.safetensors")
    if file != "safetensors":
        (source / "model.safetensors").unlink()
    if file == "sharded":
        model.save_pretrained(source, max_shard_size="30KB")
    elif file == "old":
        weights = model.state_dict().items()  # with the tied ones
        old = {name.replace("Norm.weight", "Norm.gamma"): x for name, x in weights}
        torch.save(
            old | {"bert.embeddings.position_ids": torch.arange(66)}, source / "pytorch_model.bin"
        )
    edit(source / "config.json", lambda config: config | {"architectures": [named]})
    after = load_file(convert(source, tmp_path / "b") / "model.safetensors")
    after, before = (
        {
            name.replace(".gamma", ".weight").replace(".beta", ".bias"): x
            for name, x in found.items()
        }
        for found in (after, before)
    )
    assert len(after[f"{model_type}.{TABLE}"]) >= 200
    after[f"{model_type}.{TABLE}"] = after[f"{model_type}.{TABLE}"][:66]
    assert_close(after, before, rtol=0, atol=0)


def test_an_unknown_heads_weights_stay(tmp_path):
    saved(tiny("bert"), source := tmp_path / "a")
    head = {"own_head.weight": torch.randn(3, 3)}
    save_file(load_file(source / "model.safetensors") | head, source / "model.safetensors")
    edit(source / "config.json", lambda config: config | {"architectures": ["Own"]})
    after = load_file(convert(source, tmp_path / "b") / "model.safetensors")
    assert torch.equal(after["own_head.weight"], head["own_head.weight"])


@pytest.fixture
def sentence(tmp_path):
    model = SentenceTransformer(saved(tiny("bert"), tmp_path / "bert"), device="cpu")
    model.extend([Dense(32, 32), Normalize()])
    model.save(str(tmp_path / "a"), create_model_card=False)
    return tmp_path / "a"


@pytest.mark.parametrize("also_on_top", [False, True])
def test_an_encoder_in_a_subfolder(sentence, also_on_top, tmp_path):
    expected = lfattn.patch(SentenceTransformer(str(sentence)), max_length=200).encode(words(150))
    (sentence / "0_Transformer").mkdir()
    for file in sentence.glob("*.*"):
        if file.name not in ("modules.json", "config_sentence_transformers.json"):
            (shutil.copy if also_on_top else shutil.move)(file, sentence / "0_Transformer")
    edit(sentence / "modules.json", lambda x: [x[0] | {"path": "0_Transformer"}, *x[1:]])
    found = SentenceTransformer(str(convert(sentence, tmp_path / "b"))).encode(words(150))
    assert_close(found, expected)


@pytest.mark.parametrize(
    "name, text", [("model.safetensors", "version of a pointer file"), ("modules.json", "[{}]")]
)
def test_damage_is_named(sentence, name, text, tmp_path):
    (sentence / name).write_text(text)
    with pytest.raises(SystemExit, match=f"{name} is damaged"):
        convert(sentence, tmp_path / "b")
    assert not (tmp_path / "b").exists()


@pytest.mark.sweep
def test_the_onnx_file_gives_the_sentence_vector(sentence, tmp_path):
    out, texts = convert(sentence, tmp_path / "b", "--onnx"), [words(150), words(9), words(70)]
    session = onnxruntime.InferenceSession(out / "model.onnx")
    assert [x.name for x in session.get_outputs()] == ["last_hidden_state", "sentence_embedding"]
    model = SentenceTransformer(str(out))
    _, found = session.run(None, dict(model.tokenizer(texts, padding=True, return_tensors="np")))
    assert_close(found, model.encode(texts), atol=1e-4, rtol=0)


@pytest.mark.sweep
def test_a_model_from_the_hub_converts_without_a_complaint(tmp_path):
    code = "from lfattn.tools.cli import main; main()"
    process = start_python(code, "convert", "google/bert_uncased_L-2_H-128_A-2", tmp_path)
    printed, complaints = process.communicate()
    assert f"Saved to {tmp_path}." in printed
    assert "No files matched" not in complaints
    assert "UNEXPECTED" not in complaints
