"""Does the tagging recipe learn, and place and score its entities?"""

import pytest

from compile_tests.support.recipes import WORDS, lines_of, run
from examples import tagging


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
