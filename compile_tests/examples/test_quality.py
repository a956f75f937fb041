"""Does the quality suite run on real weights, and show the gaps that it is there to show?"""

import json

import pytest

from benchmarks import images
from benchmarks.quality.__main__ import main
from benchmarks.quality.retrieval import BEST_CHUNK, LATE
from benchmarks.quality.task import BARE, CHUNKS, TRUNCATED
from compile_tests.support.tools import ROOT, long_text


@pytest.fixture
def run(tmp_path):
    def scores(task, items, *more, group="all"):
        (tmp_path / "text").write_text(long_text(), encoding="utf-8")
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


@pytest.mark.sweep
def test_a_bare_reader_equals_chunks(run):
    found = run("qa", "700x2", group="cut off")
    assert (found[TRUNCATED], found[CHUNKS], found[BARE]) == (0, 1, 1)


@pytest.mark.sweep
@pytest.mark.parametrize("task", ["reranking", "ner", "retrieval", "masked-lm"])
def test_on_inputs_that_fit_a_bare_patch_scores_as_stock(run, task):
    found = run(task, "220x2")
    assert 0 < found[TRUNCATED] == found[BARE] == found[CHUNKS]


def test_squeezed_positions_change_nothing_that_fits(run):
    found = run("retrieval", "200x2", "--trials", "windows")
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
    name = "wikigold.conll" if task == "wikigold" else "covid-qa.json"
    (tmp_path / name).write_text(content, encoding="utf-8")
    return from_folder(tmp_path, task, items)


def from_folder(tmp_path, task, items):
    out = tmp_path / "out"
    main([str(tmp_path), "--tasks", task, "--items", items, "--out", str(out)])
    return json.loads((out / f"{task}.json").read_text())["results"]["methods"]


@pytest.mark.sweep
def test_wikigolds_layout(tmp_path):
    lines = [f"{word} O" for word in (FILLER * 45 + "It was built by").split()]
    content = "\n".join([*lines, "Paul I-PER", "Green I-PER", ". O", "", "-DOCSTART- O", ""])
    found = labelled(tmp_path, "wikigold", content, "600x1")
    assert [found[x]["all"] for x in (TRUNCATED, CHUNKS, BARE)] == [0, 1, 1]
    with pytest.raises(ValueError, match="a word and its tag"):
        labelled(tmp_path, "wikigold", FILLER, "600x1")


@pytest.mark.sweep
@pytest.mark.parametrize("task, count", [("covid-qa", 45), ("covid-reranking", 150)])
def test_covid_qas_layout(tmp_path, task, count):
    paper = FILLER * count + "The Carrow mill was built by Paul Green ."
    answer = {"text": "Paul Green", "answer_start": paper.index("Paul")}
    asked = {"question": "Who built the Carrow mill?", "answers": [answer]}
    papers = [{"context": "For trials .", "qas": []}, {"context": paper, "qas": [asked]}]
    found = labelled(tmp_path, task, json.dumps({"data": [{"paragraphs": papers}]}), "600x1")
    assert all(x["all"] == 1 for name, x in found.items() if name != TRUNCATED)
    with pytest.raises(ValueError, match="SQuAD's layout"):
        labelled(tmp_path, task, FILLER, "600x1")


def test_a_paper_is_found_by_what_truncation_cuts_off(tmp_path):
    topics = {"Which virus causes measles?": "Measles is a disease caused by a virus . "}
    topics["How is bread baked?"] = "Bread is baked from dough in a hot oven . "
    papers = []
    for question, text in topics.items():
        asked = {"question": question, "answers": [{"text": "The", "answer_start": 0}]}
        papers += [{"context": "", "qas": []}, {"context": FILLER * 25 + text * 30, "qas": [asked]}]
    content = json.dumps({"data": [{"paragraphs": papers}]})
    found = labelled(tmp_path, "covid-retrieval", content, "900x2")
    assert [found[x]["all"] for x in (CHUNKS, BARE, BEST_CHUNK, LATE)] == [1] * 4
    assert (found[TRUNCATED]["all"], found[TRUNCATED]["gap to"]) == (0.5, 0)


@pytest.mark.sweep
def test_reviews_as_they_are_published(tmp_path):
    with pytest.raises(ValueError, match=r"has no txt_sentoken or .* docs/results\.md says where"):
        from_folder(tmp_path, "reviews", "1200x2")
    for name, verdict in (("pos", "A warm, wonderful film . "), ("neg", "A dull, awful mess . ")):
        (folder := tmp_path / "txt_sentoken" / name).mkdir(parents=True)
        (folder / "cv100_1.txt").write_text(FILLER * 43 + verdict * 90)
    found = from_folder(tmp_path, "reviews", "1200x2")
    assert (found[TRUNCATED]["all"], found[BARE]["all"]) == (0.5, 1)
    found = from_folder(tmp_path, "zero-shot", "1200x2")
    assert [found[x]["AUC"] for x in (TRUNCATED, CHUNKS, BARE)] == [50, 100, 100]


@pytest.mark.sweep
def test_a_paper_is_summarised_without_its_abstract(tmp_path):
    fact = "The Carrow mill was built by Paul Green, and it grinds the wheat of the whole valley. "
    asked = {"question": "Who?", "answers": [{"text": "The", "answer_start": 0}]}
    paper = {"context": f"Abstract: {fact * 4} Text: {fact * 30}", "qas": [asked]}
    content = json.dumps({"data": [{"paragraphs": [{"context": "", "qas": []}, paper]}]})
    found = labelled(tmp_path, "summaries", content, "900x1")
    assert all(0.1 < x["all"] < 1 for x in found.values())


@pytest.mark.sweep
def test_a_large_photo_keeps_stocks_features(tmp_path):
    images.main([str(ROOT / "docs/attention.png"), "--size", "532", "--out", str(tmp_path)])
    found = json.loads((tmp_path / "images.json").read_text())["results"]["methods"]
    cosines = {name: x["least cosine with stock"] for name, x in found.items()}
    assert cosines["window=512"] < 0.999 < cosines["bare patch"]
