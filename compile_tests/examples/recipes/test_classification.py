"""Does the classification recipe learn each kind of label, and keep a model's classes?"""

import json
import shutil
import types

import pytest
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    pipeline,
)

import lfattn
from compile_tests.support.recipes import WORDS, lines_of, on_task, run, write
from examples import classification


@pytest.mark.sweep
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
    assert "all 60 documents are read whole" in capsys.readouterr().out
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


@pytest.mark.sweep_after_first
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


@pytest.mark.sweep
@pytest.mark.parametrize("start", [NAMED, UNNAMED])
def test_a_file_may_number_the_classes_or_change_their_case(files, tmp_path, capsys, start):
    classifier(files, tmp_path / "start", start)

    def accuracy(first, second):
        data = short_task(tmp_path / "data", [first] * 4 + [second])
        return run(classification, "--model", tmp_path / "start", "--eval", data)

    assert accuracy(*start) == accuracy(0, 1) == accuracy(*map(str.title, start)) != accuracy(1, 0)
    assert f"'1' is the model's {start[1]!r}" in capsys.readouterr().out


@pytest.mark.sweep_after_first
@pytest.mark.parametrize(
    "options, expected",
    [
        ([], {"pooling": "mean", "max_length": "any"}),
        (["--pooling", "first"], {"pooling": None}),
        (["--window", 16], {"max_length": 4096}),
        (["--window", 16, "--positions", "shared"], {"window": 16, "max_length": "any"}),
        (["--positions", "copied"], {"window": None, "max_length": 4096}),
        (["--global-projections"], {"global_projections": True, "global_tokens": "first"}),
    ],
)
def test_a_saved_classifier_predicts_the_same_in_a_pipeline(files, tmp_path, options, expected):
    texts = [x["text"] for x in lines_of(files / "classification-eval")[:3]] + ["Short."]
    new, out = write(tmp_path / "new", [{"text": x} for x in texts]), tmp_path / "out"
    task = ["--train", files / "classification-train", "--out", out, "--model", files / "model"]
    task += ["--max-steps", 3, "--learning-rate", 0.02, *options]
    run(classification, *task, "--predict", new, tmp_path / "trained")
    run(classification, "--model", out, "--predict", new, tmp_path / "loaded")
    classify = pipeline("text-classification", str(out))
    found = lfattn.describe(classify).options
    assert {name: found.get(name) for name in expected} == expected
    piped = [(x["label"], pytest.approx(x["score"], abs=1e-6)) for x in classify(texts)]
    for name in ("trained", "loaded"):
        assert [(x["label"], x["score"]) for x in lines_of(tmp_path / name)] == piped


@pytest.mark.sweep
def test_a_pipeline_cuts_as_the_recipe_did_when_it_is_told_to(files, tmp_path):
    new, out = write(tmp_path / "new", [{"text": " ".join(WORDS * 9)}]), tmp_path / "out"
    task = [*on_task(files, "classification", out, 2), "--length", 64]
    run(classification, *task, "--predict", new, tmp_path / "found")
    classify = pipeline("text-classification", str(out))
    (found,) = classify(" ".join(WORDS * 9), truncation=True, max_length=64)
    assert found["score"] == pytest.approx(lines_of(tmp_path / "found")[0]["score"], abs=1e-6)


def test_a_trained_head_goes_on_reading_the_first_token(files, tmp_path):
    classifier(files, tmp_path / "start", NAMED)
    config = tmp_path / "start" / "config.json"
    config.write_text(config.read_text().replace("RobertaForSequenceClassification", "OwnClass"))
    data, out = short_task(tmp_path / "data", NAMED), tmp_path / "out"
    options = ["--eval", data, "--model", tmp_path / "start"]
    with pytest.raises(ValueError, match="--pooling mean needs --train"):
        run(classification, *options, "--pooling", "mean")
    run(classification, *options, "--train", data, "--out", out, "--max-steps", 1)
    assert lfattn.describe(lfattn.from_pretrained(out)).pooling == "first"


def test_a_run_from_before_the_mean_resumes_without_it(files, tmp_path):
    data, out = short_task(tmp_path / "data", NAMED), tmp_path / "out"
    options = ["--train", data, "--eval", data, "--out", out, "--model", files / "model"]
    run(classification, *options, "--max-steps", 1, "--pooling", "first")
    saved = json.loads((out / "recipe.json").read_text())
    for name in ("pooling", "positions", "global_projections"):
        del saved[name]
    (out / "recipe.json").write_text(json.dumps(saved))
    run(classification, *options, "--max-steps", 2, "--resume")
    assert lfattn.describe(lfattn.from_pretrained(out)).pooling == "first"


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


@pytest.mark.sweep_after_first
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
