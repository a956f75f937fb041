"""Does the quality suite run on real weights, and show the gaps that it is there to show?"""

import json

import pytest

from benchmarks.quality.__main__ import main
from benchmarks.quality.task import BARE, CHUNKS, RECOMMENDED, TRUNCATED
from examples.long_document import default_text


@pytest.fixture
def run(tmp_path):
    def scores(task, items, *more, group="all"):
        (tmp_path / "text").write_text(default_text(), encoding="utf-8")
        main(
            [
                str(tmp_path / "text"),
                "--tasks",
                task,
                "--items",
                items,
                "--out",
                str(tmp_path),
                *more,
            ]
        )
        (path,) = tmp_path.glob(f"{task}*.json")
        return {
            name: x[group] for name, x in json.loads(path.read_text())["results"]["methods"].items()
        }

    return scores


def test_a_reader_with_its_trained_length_equals_chunks(run):
    found = run("qa", "700x2", group="cut off")
    assert (found[TRUNCATED], found[CHUNKS], found[RECOMMENDED]) == (0, 1, 1)


@pytest.mark.parametrize("task", ["reranking", "ner", "retrieval", "masked-lm"])
def test_on_inputs_that_fit_a_bare_patch_scores_as_stock(run, task):
    found = run(task, "220x2")
    assert 0 < found[TRUNCATED] == found[BARE] == found[CHUNKS]


def test_squeezed_positions_change_nothing_that_fits(run):
    found = run("retrieval", "200x2", "--trials")
    assert (
        found["interpolated positions, full attention"]
        == found["grouped positions, full attention"]
        == found[CHUNKS]
    )


def test_lengths_are_checked(capsys):
    with pytest.raises(SystemExit):
        main(["text", "--items", "50x3"])
    assert "is not like 800x30" in capsys.readouterr().err


FILLER = "The valley is wide and the fields are green in May . "


def labelled(tmp_path, task, content, items):
    (tmp_path / "set").write_text(content, encoding="utf-8")
    main([str(tmp_path / "set"), "--tasks", task, "--items", items, "--out", str(tmp_path)])
    return json.loads((tmp_path / f"{task}.json").read_text())["results"]["methods"]


def test_wikigolds_layout(tmp_path):
    lines = [f"{word} O" for word in (FILLER * 45 + "It was built by").split()]
    content = "\n".join([*lines, "Paul I-PER", "Green I-PER", ". O", "", "-DOCSTART- O", ""])
    found = labelled(tmp_path, "wikigold", content, "600x1")
    assert [found[x]["all"] for x in (TRUNCATED, CHUNKS, RECOMMENDED)] == [0, 1, 1]
    with pytest.raises(ValueError, match="a word and its tag"):
        labelled(tmp_path, "wikigold", FILLER, "600x1")


@pytest.mark.parametrize("task, count", [("covid-qa", 40), ("covid-reranking", 150)])
def test_covid_qas_layout(tmp_path, task, count):
    paper = FILLER * count + "The Carrow mill was built by Paul Green ."
    answer = {"text": "Paul Green", "answer_start": paper.index("Paul")}
    asked = {"question": "Who built the Carrow mill?", "answers": [answer]}
    papers = [{"context": "For trials .", "qas": []}, {"context": paper, "qas": [asked]}]
    found = labelled(tmp_path, task, json.dumps({"data": [{"paragraphs": papers}]}), "600x1")
    assert all(x["all"] == 1 for name, x in found.items() if name != TRUNCATED)
    with pytest.raises(ValueError, match="SQuAD's layout"):
        labelled(tmp_path, task, FILLER, "600x1")
