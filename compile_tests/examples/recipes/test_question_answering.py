"""Does the reading recipe learn, and place its answers?"""

import json
import shutil

import pytest
import torch
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

import lfattn
from compile_tests.support.recipes import lines_of, run, write
from examples import question_answering
from examples.question_answering import files as questions
from lfattn.backends import selection


@pytest.mark.parametrize("how", [["--window", 16], ["--stock", "--length", 200, "--overlap", 40]])
def test_question_answering_learns(files, tmp_path, how, monkeypatch):
    def watch(call, *args, forward=selection.forward):
        counts.update(call.masks.global_attention_mask.sum(1).tolist())
        return forward(call, *args)

    counts = set()
    monkeypatch.setattr(selection, "forward", watch)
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
    assert counts == (set() if "--stock" in how else {5})  # <s>Which?</s></s>
    if "--stock" not in how:  # and by the ordinary routes too
        assert (
            lfattn.describe(lfattn.from_pretrained(tmp_path / "out")).layers[0].global_tokens
            == "question"
        )


def test_answers_are_placed(files):
    tokenizer = AutoTokenizer.from_pretrained(files / "model", model_max_length=4096)
    for asked, span in questions.lessons(questions.read(files / "questions-eval", None))[0]:
        (row,) = question_answering.passes(asked, tokenizer, 0)
        one = question_answering.with_answer(row, span)
        ids = torch.tensor(one["input_ids"])
        assert one["start_positions"] > 512
        answer = ids[one["start_positions"] : one["end_positions"] + 1]
        assert tokenizer.decode(answer).strip() == asked.answers[0].text
    assert question_answering.scores("The red, old mill", "a barn", "red mill") == (0, 0.8)
    assert (question_answering.scores(""), question_answering.scores("mill")) == ((1, 1), (0, 0))


@pytest.mark.sweep
def test_a_real_reader_needs_no_options(tmp_path):
    filler = "The valley is wide and the fields are green in May. "
    rows = [
        {"question": "Who built the mill?", "answer": "Paul Green"}
        | {"context": f"{filler * count}The mill was built by Paul Green. {filler * 20}"}
        for count in (36, 40, 80)
    ]
    (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert run(question_answering, "--eval", data) == (1, 1)


@pytest.mark.parametrize(
    "how, lead, chunk",
    [
        (["lead", "--no-allow-no-answer"], 2.0, "last"),
        (["logits", "--no-allow-no-answer"], 2.0, "first"),
        (["logits", "--allow-no-answer"], 2.0, "last"),
        (["logits", "--allow-no-answer"], -1.0, None),
        (["lead", "--allow-no-answer"], -1.0, None),
    ],
)
def test_how_chunks_are_compared(files, tmp_path, monkeypatch, how, lead, chunk):
    """The first chunk has by far the highest logits, and says that it has no answer."""

    def outputs(trainer, rows):
        logits = torch.full((len(rows), 60), -50.0)
        for one, row in zip(logits, rows, strict=True):
            one[0], one[row["first"]] = 0, -3
        logits[0] += 100
        logits[-1][rows[-1]["first"]] = lead
        return logits, logits

    monkeypatch.setattr(question_answering, "outputs", outputs)
    data = write(tmp_path / "data", [{"question": "Which?", "context": "so " * 99, "answer": "so"}])
    options = ["--train", data, "--out", tmp_path / "out", "--model", files / "model"]
    options += ["--max-steps", 1, "--stock", "--length", 60, "--overlap", 8, "--best-chunk", *how]
    run(question_answering, *options, "--predict", data, tmp_path / "found")
    (found,) = lines_of(tmp_path / "found")
    assert found["start"] > 100 if chunk == "last" else found["start"] == (chunk and 0)
    margin = -3.0 if chunk == "first" else abs(lead)
    assert found["score"] == pytest.approx(torch.tensor(margin).sigmoid().item() ** 2, rel=1e-4)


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


@pytest.mark.parametrize("classes", [1, 3])
def test_a_reader_may_start_from_a_reranker_or_a_classifier(files, tmp_path, classes):
    start = shutil.copytree(files / "model", tmp_path / "start")
    model = AutoModelForSequenceClassification.from_pretrained(start, num_labels=classes)
    model.save_pretrained(tmp_path / "weights")
    shutil.copytree(tmp_path / "weights", start, dirs_exist_ok=True)
    data = write(tmp_path / "data", [{"question": "Which?", "context": "so red", "answer": "red"}])
    options = ["--train", data, "--eval", data, "--out", tmp_path / "out", "--model", start]
    assert run(question_answering, *options, "--max-steps", 10, "--learning-rate", 0.01) == (1, 1)
