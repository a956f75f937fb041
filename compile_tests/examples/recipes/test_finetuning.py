"""Does the fine-tuning benchmark split, choose and score as its page says?"""

import json

import pytest

from benchmarks import gaps
from benchmarks.finetuning.__main__ import main
from benchmarks.finetuning.books import FAR, Books
from benchmarks.finetuning.papers import Papers
from benchmarks.finetuning.reviews import Reviews
from benchmarks.finetuning.study import CHUNKS, CUT, METHODS, PATCHED
from compile_tests.support.recipes import lines_of, write
from examples.coreference import conll

FILLER = "and so " * 300


def written(study, method, tmp_path):
    (tmp_path / "written").write_text(study.written(method, study.splits["test"], True))
    return tmp_path / "written"


@pytest.fixture
def reviews(tmp_path):
    """Only the end of each tells its label."""
    rows = [
        {"text": FILLER + f"{word} " * 300, "label": label, "fold": fold}
        for fold in range(10)
        for label, word in enumerate(("stone", "water"))
    ]
    return write(tmp_path / "reviews.jsonl", rows)


@pytest.mark.sweep
def test_trials_choose_the_rate_and_only_finals_see_the_test_split(
    files, reviews, tmp_path, monkeypatch
):
    def watch(study, method, split, *more):
        seen.append(split)
        return run(study, method, split, *more)

    seen, run = [], Reviews.run
    monkeypatch.setattr(Reviews, "run", watch)
    monkeypatch.setattr(Reviews, "RATES", (0.0, 0.02))
    command = [tmp_path, "--tasks", "reviews", "--model", files / "model", "--out", tmp_path]
    command = list(map(str, [*command, "--max-steps", 8, "--disable-tqdm", "true"]))
    with pytest.raises(ValueError, match="Run with --trials first"):
        main(command)
    main([*command, "--trials"])
    assert seen == ["dev"] * 6
    with pytest.raises(ValueError, match="Run with --trials first"):
        main([*command, "--max-steps", "9"])
    main(command)
    assert seen.count("test") == len(METHODS)
    results = json.loads((tmp_path / "reviews.json").read_text())["results"]
    assert results["documents"] == {"train": 12, "dev": 2, "test": 6}
    found = results["methods"]
    assert [found[x]["scores"]["accuracy"]["mean"] for x in (CUT, PATCHED)] == [0.5, 1]
    assert found[PATCHED]["rate"] == 0.02
    assert found[CUT]["scores"]["accuracy"]["gap from"] > 0


def test_a_reviews_chunks_hold_all_of_it_and_fit(files, reviews, tmp_path):
    study = Reviews(reviews, files / "model")
    rows = lines_of(written(study, CHUNKS, tmp_path))
    assert "".join(x["text"] for x in rows) == "".join(x.text for x in study.splits["test"])
    assert all(400 < len(study.tokenizer.encode(x["text"])) <= 512 for x in rows)


def test_a_cut_paper_teaches_its_early_answers_and_is_asked_all(files, tmp_path):
    rows = [
        {"question": "Which?", "context": f"paper {at} red {FILLER}blue sky", "answer": answer}
        for at in range(10)
        for answer in ("red", "blue sky")
    ]
    study = Papers(write(tmp_path / "papers", rows), files / "model")
    assert [len(x) for x in study.splits.values()] == [6, 1, 3]
    assert len(lines_of(written(study, PATCHED, tmp_path))) == 6
    lessons = lines_of(written(study, CUT, tmp_path))
    assert [x["answer"] for x in lessons] == ["red"] * 3
    assert 500 < len(study.tokenizer("Which?", lessons[0]["context"]).input_ids) <= 512
    assert study.written(CUT, study.splits["test"], False).count("\n") == 6
    guesses = [{"answer": "red and", "start": 8, "end": 15}] * 6
    found = study.scores(study.outcomes(CUT, study.splits["test"], guesses))
    assert found == pytest.approx(
        {"F1": 1 / 3, "exact match": 0, "touches the answer": 1 / 2}, 1e-5
    )


def test_far_links_are_counted_in_tokens_and_a_cut_book_misses_them(files, tmp_path):
    words = ["Ann (1)", "she (1)", *["Halvernwick -"] * 200, "her (1)"]  # of three tokens or more
    (tmp_path / "books").write_text("\n".join(["#begin document", *words] * 10))
    study = Books(tmp_path / "books", files / "model")
    found = {}
    for method in (CUT, PATCHED):
        lines = [
            {"row": at, "start": first, "end": last + 1, "entity": entity}
            for at, book in enumerate(conll.read(written(study, method, tmp_path)))
            for (first, last), entity in book.entities.items()
        ]
        found[method] = study.scores(study.outcomes(method, study.splits["test"], lines))
    assert set(found[PATCHED].values()) == {1}
    assert (found[CUT]["MUC"], found[CUT][FAR]) == (pytest.approx(2 / 3), 0)


def test_the_interval_is_a_binomials():
    """Half of 400 has a standard error of 2.5 points."""
    found = gaps.interval(lambda sample: sum(at % 2 for at in sample) / 400, 400)
    assert found == pytest.approx({"gap from": 45.1, "gap to": 54.9}, abs=0.6)
