"""Does each recipe run tiny, learn, and resume where it stopped?"""

import json
import math
import random
import shutil
import types

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoTokenizer, BertConfig, RobertaConfig

import lfattn
from compile_tests.support.ranks import on_ranks
from examples import classification, make_task, masked_lm, question_answering
from examples.character_lm import __main__ as character_lm
from examples.character_lm.model import CharacterModel
from examples.character_lm.presets import PRESETS, Preset
from examples.coreference import __main__ as coreference
from examples.coreference import conll
from lfattn.hf.runtime import attention

WORDS = "one two small large water stone house river walks finds keeps under over with and".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A tiny encoder that was never trained, a text, and tasks made from it."""
    folder = tmp_path_factory.mktemp("recipes")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    sizes |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = RobertaConfig(num_hidden_layers=1, max_position_embeddings=514, **sizes)
    AutoModel.from_config(config).save_pretrained(folder / "model")
    AutoTokenizer.from_pretrained("FacebookAI/roberta-base").save_pretrained(folder / "model")
    words = random.Random(0).choices([*WORDS, "."], k=5000)
    (folder / "text").write_text(" ".join(words))
    for task in make_task.TASKS:
        for seed, (part, count) in enumerate((("train", 256), ("eval", 60))):
            out, options = folder / f"{task}-{part}", ["--count", count, "--seed", seed]
            make_task.main(list(map(str, [task, folder / "text", out, *options, "--words", 560])))
    return folder


def run(recipe, *arguments):
    return recipe.main([str(x) for x in (*arguments, "--disable-tqdm", "true")])


def on_task(files, task, out, steps, rate=3e-3):
    data = ["--train", files / f"{task}-train", "--eval", files / f"{task}-eval", "--out", out]
    return [*data, "--model", files / "model", "--max-steps", steps, "--learning-rate", rate]


def last_log(checkpoint):
    state = json.loads((checkpoint / "trainer_state.json").read_text())
    return state | (state["log_history"] or [{}])[-1]


def test_masked_lm_learns_and_resumes(files, tmp_path):
    common = ["--eval", files / "text", "--eval-tokens", 300, "--length", 130, "--window", 16]
    before = run(masked_lm, *common, "--model", files / "model")
    assert before == pytest.approx(math.log2(50265), abs=0.3)
    training = [*common, "--model", files / "model", "--train", files / "text", "--out", tmp_path]
    training += ["--max-steps", 12, "--save-steps", 8, "--learning-rate", 0.02]
    after = run(masked_lm, *training)
    assert after < before - 3
    assert run(masked_lm, *common, "--model", tmp_path) == pytest.approx(after)
    assert run(masked_lm, *common[:4], "--out", tmp_path, "--resume") == pytest.approx(after)
    with pytest.raises(ValueError, match="was started with --window 16"):
        run(masked_lm, *training, "--resume", "--window", 32)

    with pytest.raises(ValueError, match=r"not empty\. Add --resume"):
        run(masked_lm, *training)
    assert run(masked_lm, *training, "--resume") == after  # it has finished
    (tmp_path / "checkpoint-12" / "trainer_state.json").write_text("{")  # as if killed while saving
    (tmp_path / "checkpoint-12" / "model.safetensors").write_bytes(b"cut short")
    earlier = (tmp_path / "checkpoint-8" / "model.safetensors").stat().st_mtime_ns
    # Trainer fetches a batch ahead, so after resuming the random masks differ.
    assert run(masked_lm, *training, "--resume") == pytest.approx(after, abs=0.1)
    assert (tmp_path / "checkpoint-8" / "model.safetensors").stat().st_mtime_ns == earlier
    assert last_log(tmp_path / "checkpoint-12")["global_step"] == 12


def test_random_positions_replace_the_new_rows_only(files):
    model = lfattn.patch(AutoModel.from_pretrained(files / "model"), max_length=600)
    before = model.embeddings.position_embeddings.weight.clone()
    masked_lm.randomise_new_positions(model)
    changed = (model.embeddings.position_embeddings.weight != before).any(1)
    assert changed.nonzero()[:, 0].tolist() == list(range(514, 602))


def test_classification_needs_the_whole_document(files, tmp_path, capsys):
    # With the usual tiny weights, how long the loss stays flat at first is a matter of luck.
    model = AutoModel.from_pretrained(files / "model", initializer_range=0.2)
    for part in (
        model.encoder.layer[0].attention.self.value,
        model.encoder.layer[0].attention.output.dense,
    ):
        part.weight.data *= 10
    model.save_pretrained(shutil.copytree(files / "model", tmp_path / "model"))
    steady = [
        "--model",
        tmp_path / "model",
        "--per-device-train-batch-size",
        8,
        "--adam-beta2",
        0.95,
    ]
    task = on_task(files, "classification", tmp_path / "long", 200, 2e-3)
    assert run(classification, *task, *steady, "--window", 16) >= 0.9
    assert "0 of 60 documents are cut" in capsys.readouterr().out
    saved = ["--eval", files / "classification-eval", "--model", tmp_path / "long"]
    assert run(classification, *saved) >= 0.9
    task = on_task(files, "classification", tmp_path / "short", 200, 2e-3)
    assert run(classification, *task, *steady, "--stock") <= 0.7
    assert "60 of 60 documents are cut to 512" in capsys.readouterr().out


def test_resuming_is_exact_even_from_old_weight_names(files, tmp_path):
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 8}
    AutoModel.from_config(BertConfig(vocab_size=50265, **sizes)).save_pretrained(tmp_path / "bert")
    AutoTokenizer.from_pretrained(files / "model").save_pretrained(tmp_path / "bert")
    weights = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x.clone()
        for name, x in load_file(tmp_path / "bert" / "model.safetensors").items()
    }
    save_file(weights, tmp_path / "bert" / "model.safetensors")
    task = [*on_task(files, "classification", tmp_path / "out", 6), "--save-steps", 3]
    task += ["--model", tmp_path / "bert", "--length", 64]
    run(classification, *task)
    whole = {k: x.clone() for k, x in load_file(tmp_path / "out" / "model.safetensors").items()}
    shutil.rmtree(tmp_path / "out" / "checkpoint-6")
    run(classification, *task, "--resume")
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), whole)


def classify(*arguments):
    classification.main(list(arguments))


def test_two_processes_and_accumulation_train_as_one_batch_does(files, tmp_path):
    def task(out, *more):
        return [*on_task(files, "classification", tmp_path / out, 2), "--logging-steps", 1, *more]

    run(classification, *task("one", "--per-device-train-batch-size", 4))
    run(classification, *task("accumulated", "--gradient-accumulation-steps", 2))
    on_ranks(2, classify, *task("two"))
    expected = last_log(tmp_path / "one" / "checkpoint-2")
    for out in ("accumulated", "two"):
        found = last_log(tmp_path / out / "checkpoint-2")
        for name in ("loss", "grad_norm"):
            assert found[name] == pytest.approx(expected[name], rel=1e-3)
    assert lfattn.from_pretrained(tmp_path / "two").config.id2label == {
        0: "astronomy",
        1: "cooking",
    }


@pytest.mark.parametrize("how", [["--window", 16], ["--stock", "--length", 200, "--overlap", 40]])
def test_question_answering_learns(files, tmp_path, how, monkeypatch):
    def watch(call):
        counts.update(call.masks.global_attention_mask.sum(1).tolist())
        return compute(call)

    counts, compute = set(), attention.compute
    monkeypatch.setattr(attention, "compute", watch)
    rows = [
        {"question": "Which?", "context": f"{'and so ' * at}a  red café {'on ' * (300 - at)}"}
        for at in range(0, 300, 25)
    ]
    data = tmp_path / "data.jsonl"
    data.write_text("\n".join(json.dumps(row | {"answer": "red café"}) for row in rows))
    options = ["--train", data, "--eval", data, "--out", tmp_path / "out", "--max-steps", 60]
    options += ["--model", files / "model", "--learning-rate", 0.01]
    assert run(question_answering, *options, *how) == (1, 1)
    answers = (tmp_path / "out" / "answers.jsonl").read_text().splitlines()
    assert [json.loads(line)["answer"] for line in answers] == ["red café"] * 12
    assert counts == (set() if "--stock" in how else {3})  # <s>Which?


def test_the_questions_tokens_are_global_and_answers_are_placed(files):
    tokenizer = AutoTokenizer.from_pretrained(files / "model", model_max_length=4096)
    columns = question_answering.COLUMNS
    table = question_answering.read_table(files / "questions-eval", None, columns, ["answer_start"])
    for row, one in zip(table, question_answering.passes(table, tokenizer, 0, True), strict=True):
        ids = torch.tensor(one["input_ids"])
        assert one["start_positions"] > 512
        answer = ids[one["start_positions"] : one["end_positions"] + 1]
        assert tokenizer.decode(answer).strip() == row["answer"]
        chosen = ids[torch.tensor(one["global_attention_mask"]) == 1]
        assert tokenizer.decode(chosen) == "<s>" + row["question"]
    assert question_answering.scores("The red, old mill", "red mill") == (0, 0.8)
    age = {"context": "In 1987 he was 19.", "answer": "19", "answer_start": ""}
    assert question_answering.answer_range(age) == (15, 17)
    with pytest.raises(ValueError, match=r"line 60: the context doesn't have .* at answer_start 0"):
        question_answering.answer_range(row | {"answer_start": "0"})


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
    assert run(coreference, *task[2:6], "--resume") == found


MINUTE = Preset(
    6, 2, 16, 0.1, (16, 32, 64, 128, 180), 0.02, (20, 3, 3, 3, 3), (4, 4, 2, 1, 1), 200, 70
)


def test_character_lm_goes_through_five_phases(files, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(PRESETS, "tiny", MINUTE)
    common = ["--eval", files / "text", "--eval-characters", 500, "--out", tmp_path]
    found = run(character_lm, *common, "--train", files / "text")
    assert found < 4  # of the 8 that a guess takes
    printed = capsys.readouterr().out
    assert "Phase 1: length 16, rate 0.02, windows [32, 56, 97, 169, 294, 512], batch 4" in printed
    assert (
        "Phase 5: length 180, rate 0.00125, windows [512, 896, 1552, 2704, 4704, 8192]" in printed
    )
    assert run(character_lm, *common, "--resume") == found

    whole = load_file(tmp_path / "phase-5" / "model.safetensors")
    for phase in (4, 5):
        shutil.rmtree(tmp_path / f"phase-{phase}")
    run(character_lm, *common, "--train", files / "text", "--resume")
    torch.testing.assert_close(load_file(tmp_path / "phase-5" / "model.safetensors"), whole)


def test_sliding_evaluation_scores_each_byte_once_without_seeing_it():
    text = "déjà vu, " * 11
    rows = list(map(character_lm.Sequences(text, 40, 15).__getitem__, range(7)))
    assert bytes(torch.cat([x["labels"][x["labels"] >= 0] for x in rows]).tolist()) == text.encode()
    model, ids, labels = CharacterModel(MINUTE).eval(), *(x[None] for x in rows[0].values())
    first_half = labels.where(torch.arange(40) < 20, -100)
    other_future = ids.where(torch.arange(40) < 20, 0)
    assert model(ids, first_half)["nats"] == model(other_future, first_half)["nats"]


@pytest.mark.parametrize("name, millions, part", [("small", 38, 2), ("large", 95, 5)])
def test_the_papers_presets(name, millions, part):
    preset = PRESETS[name]
    with torch.device("meta"):
        assert round(sum(x.numel() for x in CharacterModel(preset).parameters()) / 1e6) == millions
    steps = [1] * (3 * part) + [2] * part + [3] * part + [4] * part
    assert [preset.dilation(i) for i in range(preset.layers)] == [[1] * 6 + [x] * 2 for x in steps]
    assert preset.windows(0)[:: preset.layers - 1] == [32, 512]
    assert preset.lengths == (2048, 4096, 8192, 16384, 23040)


@pytest.mark.parametrize(
    "devices, accumulated, asked, expected",
    [
        (1, 1, 0, [32, 32, 16, 16, 16]),
        (4, 1, 0, [8, 8, 4, 4, 4]),
        (2, 8, 0, [2, 2, 1, 1, 1]),
        (4, 2, 6, [6, 6, 3, 3, 3]),
    ],
)
def test_the_papers_batches_are_over_all_devices(devices, accumulated, asked, expected):
    training = types.SimpleNamespace(
        world_size=devices,
        n_gpu=1,
        gradient_accumulation_steps=accumulated,
        per_device_train_batch_size=asked,
    )
    for preset in (PRESETS["small"], PRESETS["large"]):
        found = [character_lm.batch_on_each_device(preset, training, x) for x in range(5)]
        assert found == expected
