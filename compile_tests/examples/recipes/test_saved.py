"""Does a recipe's saved model predict the same by transformers' own routes, on a long text?"""

import math

import pytest
import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer, pipeline

from compile_tests.support.recipes import WORDS, lines_of, run, write
from examples import masked_lm, question_answering, tagging

pytestmark = pytest.mark.sweep
LONG = WORDS * 45


def predictions(recipe, files, folder):
    options = ["--train", folder / "train", "--out", folder / "out", "--model", files / "model"]
    options += ["--max-steps", 3, "--learning-rate", 0.02]
    run(recipe, *options, "--predict", folder / "new", folder / "found")
    return lines_of(folder / "found")


def test_a_tagger(files, tmp_path):
    (tmp_path / "train").write_text("".join(f"{x} {x[0].upper()}\n" for x in LONG))
    (tmp_path / "new").write_text("\n".join(LONG))
    expected = predictions(tagging, files, tmp_path)
    found = pipeline("token-classification", str(tmp_path / "out"))(
        " ".join(LONG), ignore_labels=[]
    )
    assert [(x["entity"], pytest.approx(x["score"], abs=1e-6)) for x in found] == [
        (x["label"], x["score"]) for x in expected
    ]


def test_a_masked_lm(files, tmp_path):
    (tmp_path / "train").write_text(" ".join(LONG))
    (tmp_path / "new").write_text(text := " ".join([*LONG, "<mask>", "stone"]))
    (expected,) = predictions(masked_lm, files, tmp_path)
    found = pipeline("fill-mask", str(tmp_path / "out"))(text)[0]
    assert found["token_str"].strip() == expected["text"]
    assert found["score"] == pytest.approx(expected["score"], rel=1e-4)


def test_a_reader(files, tmp_path):
    row = {"question": "Which?", "context": " ".join([*LONG, "mill"])}
    write(tmp_path / "train", [row | {"answer": "mill"}])
    write(tmp_path / "new", [row])
    (expected,) = predictions(question_answering, files, tmp_path)

    inputs = AutoTokenizer.from_pretrained(tmp_path / "out")(*row.values(), return_tensors="pt")
    with torch.no_grad():
        found = AutoModelForQuestionAnswering.from_pretrained(tmp_path / "out")(**inputs)
    candidates = [0, *(at for at, part in enumerate(inputs.sequence_ids()) if part == 1)]
    starts, ends = (x[0, candidates].log_softmax(0)[1:] for x in found[:2])
    score, first, _ = question_answering.best_span(starts, ends)
    assert inputs.token_to_chars(candidates[1 + first]).start == expected["start"]
    assert math.exp(score) == pytest.approx(expected["score"], rel=1e-4)
