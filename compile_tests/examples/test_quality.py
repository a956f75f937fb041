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
