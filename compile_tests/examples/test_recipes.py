"""Does each recipe run tiny, learn, and resume where it stopped?"""

import json
import math
import random
import shutil
import types

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BertConfig,
    RobertaConfig,
)

import lfattn
from compile_tests.support.ranks import on_ranks
from examples import classification, make_task, masked_lm, question_answering, tagging
from examples.character_lm import __main__ as character_lm
from examples.character_lm.model import CharacterModel
from examples.character_lm.presets import PRESETS, Preset
from examples.coreference import __main__ as coreference
from examples.coreference import conll
from examples.question_answering import files as questions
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


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def lines_of(path):
    return list(map(json.loads, path.read_text().splitlines()))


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


def short_task(path, labels):
    return write(path, [{"text": x, "label": y} for x, y in zip(WORDS, labels, strict=False)])


def classifier(files, folder, names, **settings):
    model = AutoModelForSequenceClassification.from_pretrained(
        files / "model", id2label=dict(enumerate(names)), **settings
    )
    model.save_pretrained(shutil.copytree(files / "model", folder))
    return model.classifier.out_proj.weight.detach()


NAMED, UNNAMED = ["spam", "ham"], ["LABEL_0", "LABEL_1"]


@pytest.mark.parametrize(
    "start, labels, classes, kept",
    [
        (NAMED, ["ham", "spam"], NAMED, 2),
        (NAMED, ["HAM", "SPAM"], NAMED, 2),
        (NAMED, [1, 0], NAMED, 2),
        (NAMED, ["ham", "eggs"], [*NAMED, "eggs"], 2),
        (NAMED, ["yes", "no"], ["no", "yes"], 0),
        (UNNAMED, UNNAMED[::-1], UNNAMED, 2),
        (UNNAMED, [2, 1, 0], ["0", "1", "2"], 2),
        (UNNAMED, [1, 2, 3], ["1", "2", "3"], 0),
    ],
)
def test_training_further_keeps_classes_on_their_rows(
    files, tmp_path, start, labels, classes, kept
):
    before = classifier(files, tmp_path / "start", start)
    data, out = short_task(tmp_path / "data", labels), tmp_path / "out"
    options = ["--train", data, "--eval", data, "--out", out, "--max-steps", 1]
    result = run(classification, *options, "--model", tmp_path / "start", "--learning-rate", 0)
    assert list(AutoConfig.from_pretrained(out).id2label.values()) == classes
    after = load_file(out / "model.safetensors")["classifier.out_proj.weight"]
    assert (after[:2] == before).all(1).tolist() == [bool(kept)] * 2
    assert run(classification, "--model", out, "--eval", data) == result


@pytest.mark.parametrize("start", [NAMED, UNNAMED])
def test_a_file_may_number_the_classes_or_change_their_case(files, tmp_path, capsys, start):
    classifier(files, tmp_path / "start", start)

    def accuracy(first, second):
        data = short_task(tmp_path / "data", [first] * 4 + [second])
        return run(classification, "--model", tmp_path / "start", "--eval", data)

    assert accuracy(*start) == accuracy(0, 1) == accuracy(*map(str.title, start)) != accuracy(1, 0)
    assert f"'1' is the model's {start[1]!r}" in capsys.readouterr().out


def test_predictions_keep_their_rows_when_training_groups_by_length(files, tmp_path):
    classifier(files, tmp_path / "start", NAMED, initializer_range=0.2)
    new = write(tmp_path / "new", [{"text": f"{x} " * (1 + at % 4)} for at, x in enumerate(WORDS)])
    found = []
    for how in ("random", "group_by_length"):
        options = ["--model", tmp_path / "start", "--predict", new, tmp_path / how]
        run(classification, *options, "--train-sampling-strategy", how)
        found.append([x["scores"]["ham"] for x in lines_of(tmp_path / how)])
    assert len(set(found[0])) == len(WORDS)
    assert found[0] == found[1]


def test_resuming_takes_the_checkpoints_order_of_classes(files, tmp_path):
    """Earlier releases sorted them, whatever the model's order was."""
    classifier(files, tmp_path / "start", ["ham", "spam"])
    data, out = short_task(tmp_path / "data", ["spam", "ham"]), tmp_path / "out"
    options = ["--train", data, "--eval", data, "--out", out, "--model", tmp_path / "start"]
    run(classification, *options, "--max-steps", 1)
    shutil.rmtree(tmp_path / "start")
    classifier(files, tmp_path / "start", ["spam", "ham"])
    run(classification, *options, "--max-steps", 2, "--resume")
    assert AutoConfig.from_pretrained(out).id2label == {0: "ham", 1: "spam"}


@pytest.mark.parametrize(
    "start, problem, labels",
    [
        ("abc", "multi_label_classification", [0.5, -1, 1.5, 0]),
        ("a", "regression", [["x"], ["x", "y"], [], ["y"]]),
        ("abc", "multi_label_classification", ["x", "y", "z", "x"]),
    ],
)
def test_each_problem_learns_from_another_ones_model(files, tmp_path, start, problem, labels):
    classifier(files, tmp_path / "start", start, problem_type=problem, initializer_range=0.2)
    data, out = short_task(tmp_path / "data", labels), tmp_path / "out"
    options = ["--train", data, "--eval", data, "--out", out, "--model", tmp_path / "start"]
    options += ["--max-steps", 80, "--learning-rate", 0.01, "--per-device-train-batch-size", 4]
    result = run(classification, *options)
    new = write(tmp_path / "new", [{"id": x, "text": x} for x in WORDS[:4]])
    predict = ["--model", out, "--predict", new, tmp_path / "found"]
    assert run(classification, *predict, "--eval", data) == result
    found = lines_of(tmp_path / "found")
    assert [(x["row"], x["id"]) for x in found] == list(enumerate(WORDS[:4]))
    if isinstance(labels[0], float):
        assert result < 0.1
        assert [x["score"] for x in found] == pytest.approx(labels, abs=0.2)
    else:
        assert result == 1
        assert [x.get("labels", x.get("label")) for x in found] == labels
    with pytest.raises(ValueError, match=r"can't make .*found\. Name a new file"):
        run(classification, *predict)


def test_accuracy_can_hide_a_rare_class_and_f1_does_not():
    found = types.SimpleNamespace(predictions=[[1.0, -1, -1]] * 4, label_ids=[0, 0, 0, 1])
    expected = {"accuracy": 3 / 4, "f1": 3 / 7}
    assert classification.measure("single-label", found) == pytest.approx(expected)
    found.label_ids = [[1, 0, 0]] * 3 + [[0, 1, 0]]
    expected["micro_f1"] = 3 / 4
    assert classification.measure("multi-label", found) == pytest.approx(expected)


def test_a_model_that_cannot_answer_is_refused(files, tmp_path):
    data = short_task(tmp_path / "data", ["LABEL_0"] * 2)
    with pytest.raises(ValueError, match="not trained for this task: it has no classifier"):
        run(classification, "--model", files / "model", "--predict", data, tmp_path / "found")
    classifier(files, tmp_path / "scorer", ["LABEL_0"])
    with pytest.raises(ValueError, match="line 1: label 'LABEL_0' is not a number"):
        run(classification, "--model", tmp_path / "scorer", "--eval", data)


@pytest.mark.parametrize("how", [["--window", 16], ["--stock", "--length", 40, "--overlap", 9]])
def test_tagging_learns_and_places_its_entities(files, tmp_path, how):
    words = [*WORDS * 3, "\xad", "Ostrey", "lighthouse", *WORDS * 2, "Halvern"]
    tags = {"Ostrey": "B-LOC", "lighthouse": "I-LOC", "Halvern": "B-PER"}
    documents = [words, words[30:], words[11:]]
    for name, line in (("data", "{} {}\n"), ("new", "{}\n")):
        blocks = ("".join(line.format(x, tags.get(x, "O")) for x in own) for own in documents)
        (tmp_path / name).write_text("\n".join(blocks), "utf-8")
    options = ["--train", tmp_path / "data", "--eval", tmp_path / "data", "--out", tmp_path / "out"]
    options += ["--model", files / "model", "--max-steps", 60, "--learning-rate", 0.01]
    assert run(tagging, *options, *how, "--predict", tmp_path / "new", tmp_path / "found") == (1, 1)
    found, written = lines_of(tmp_path / "found"), (tmp_path / "new").read_text("utf-8").split("\n")
    expected = [("Ostrey lighthouse", "LOC"), ("Halvern", "PER")] * 3
    assert [(x["text"], x["label"]) for x in found] == expected
    for one in found:
        assert documents[one["row"]][one["start"] : one["end"]] == one["text"].split()
        assert written[one["line"] - 1] == one["text"].split()[0]
        assert 0.5 < one["score"] <= 1


def test_entity_f1_counts_whole_entities():
    true = tagging.Document(list("abcd"), ["I-X", "I-X", "O", "I-Y"], [1, 2, 3, 4])
    assert tagging.measure([true], [["I-X", "O", "O", "I-Y"]], whole=True) == (3 / 4, 1 / 2)
    assert tagging.measure([true], [["B-X", "I-X", "O", "B-Y"]], whole=True) == (1, 1)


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
    for asked, span in questions.lessons(questions.read(files / "questions-eval", None))[0]:
        (row,) = question_answering.passes(asked, tokenizer, 0)
        one = question_answering.with_answer(row, span)
        ids = torch.tensor(one["input_ids"])
        assert one["start_positions"] > 512
        answer = ids[one["start_positions"] : one["end_positions"] + 1]
        assert tokenizer.decode(answer).strip() == asked.answers[0].text
        chosen = ids[torch.tensor(one["global_attention_mask"]) == 1]
        assert tokenizer.decode(chosen) == "<s>" + asked.text
    assert question_answering.scores("The red, old mill", "a barn", "red mill") == (0, 0.8)
    assert (question_answering.scores(""), question_answering.scores("mill")) == ((1, 1), (0, 0))


def test_a_reader_keeps_long_answers_and_none_from_its_training(files, tmp_path, capsys):
    answer = f"red {'on ' * 40}café"
    rows = [
        {"question": "Which?", "context": f"and\r\n{'so ' * at}{text} so", "answers": own}
        for at in range(4)
        for text, own in ((answer, [answer]), ("on on", []))
    ]
    data, out = write(tmp_path / "data", rows), tmp_path / "out"
    options = ["--train", data, "--eval", data, "--out", out, "--model", files / "model"]
    options += ["--max-steps", 80, "--learning-rate", 0.01, "--per-device-train-batch-size", 8]
    assert run(question_answering, *options) == (1, 1)
    new = write(tmp_path / "new", [{"question": "Which?", "context": x["context"]} for x in rows])
    run(question_answering, "--model", out, "--predict", new, tmp_path / "found")
    for row, one in zip(rows, lines_of(tmp_path / "found"), strict=True):
        assert one["start"] == (row["context"].index("red") if row["answers"] else None)
        assert one["answer"] == "".join(row["answers"])
        assert 0.25 < one["score"] <= 1
    limits = ["--longest-answer", 30, "--no-allow-no-answer"]
    with pytest.raises(ValueError, match="--eval writes its results to"):
        run(question_answering, "--out", tmp_path, "--predict", new, tmp_path / "answers.jsonl")
    assert run(question_answering, "--out", out, "--resume", "--eval", data, *limits)[0] == 0
    printed = capsys.readouterr().out
    assert "4 of --eval's answers are longer" in printed
    assert "4 of --eval's questions have no answer" in printed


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
