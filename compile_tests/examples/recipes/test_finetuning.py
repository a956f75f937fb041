"""Does the fine-tuning benchmark split, choose and score as its page says?"""

import math
import statistics

import pytest

from benchmarks import gaps
from benchmarks.finetuning import search
from benchmarks.finetuning.__main__ import lead, main
from benchmarks.finetuning.books import FAR, Books
from benchmarks.finetuning.papers import Papers
from benchmarks.finetuning.reviews import Reviews
from benchmarks.finetuning.runs import Run
from benchmarks.finetuning.study import CHUNKS, CUT, METHODS, PATCHED, RATE, Setting
from compile_tests.support.recipes import lines_of, write
from examples.coreference import conll

FILLER = "and so " * 300


def written(study, method, tmp_path, labelled=True, **options):
    text = study.written(Setting(method, options), study.splits["test"], labelled)
    (tmp_path / "written").write_text(text)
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
def test_only_finals_see_the_test_split_and_nothing_runs_twice(
    files, reviews, tmp_path, monkeypatch, capsys
):
    start = {x: y | {RATE: 1e-2, "pooling": "mean"} for x, y in Reviews.START.items()}
    monkeypatch.setattr(Reviews, "START", start)
    monkeypatch.setattr(Reviews, "CHANGES", {CUT: [], CHUNKS: [], PATCHED: [{"window": 16}]})
    folders = [tmp_path, "--model", files / "model", "--out", tmp_path / "out"]
    command = [*map(str, folders), "--tasks", "reviews", "--seeds", "1", "--max-steps", "8"]
    command += ["--gradient-accumulation-steps", "4", "--disable-tqdm", "true"]
    main([*command, "--trials", PATCHED])
    trials = lines_of(tmp_path / "out" / "reviews.jsonl")
    assert {(x["method"], x["split"], len(x["outcomes"])) for x in trials} == {(PATCHED, "dev", 4)}
    capsys.readouterr()
    main(command)
    runs, printed = lines_of(tmp_path / "out" / "reviews.jsonl"), capsys.readouterr().out
    assert [x for x in runs if (x["method"], x["split"]) == (PATCHED, "dev")] == trials
    finals = {x["method"]: sum(x["outcomes"]) for x in runs[-3:] if x["split"] == "test"}
    assert (finals[CUT], finals[PATCHED]) == (3, 6)
    assert [x["split"] for x in runs].count("test") == len(METHODS)
    assert "10 train, 4 dev, 6 test" in printed

    monkeypatch.setattr(Reviews, "run", None)
    main(command)
    assert capsys.readouterr().out == printed
    reviews.write_text(reviews.read_text().replace("stone", "house"))
    with pytest.raises(TypeError, match="not callable"):  # other documents need other runs
        main(command)


def searched(right, changes):
    """`right` says how many of 400 documents a setting gets right."""

    def run(setting):
        count = right(setting.options)
        # Two settings share half of their answers, so their gap has a standard error of 2.5 points.
        return [at < count for at in range(400)][:: -1 if "other" in setting.options else 1]

    return search.best(Setting(PATCHED, {RATE: 1e-4}), changes, run, statistics.fmean)


@pytest.mark.parametrize("gain, is_kept", [(-40, False), (4, False), (40, True)])
def test_a_change_is_kept_only_if_it_is_ahead_of_the_noise(gain, is_kept):
    setting, trials = searched(lambda x: 300 + gain * ("other" in x), [{"other": True}])
    assert ("other" in setting.options) == trials[1].is_kept == is_kept


@pytest.mark.parametrize(
    "peak, tried",
    [
        (1e-4, [3e-5, 1e-4, 3e-4]),
        (3e-3, [3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2]),
        (3e-5, [1e-5, 3e-5, 1e-4, 3e-4]),
    ],
)
def test_the_rates_widen_until_the_best_lies_inside(peak, tried):
    setting, trials = searched(lambda x: 300 - 20 * abs(math.log(x[RATE] / peak)), [])
    assert setting.options == {RATE: peak}
    assert [x.change[RATE] for x in trials[1:]] == tried


@pytest.mark.parametrize("study", [Reviews, Papers, Books])
def test_chunks_get_as_many_trials(study):
    assert len(study.CHANGES[CHUNKS]) == len(study.CHANGES[PATCHED])


def test_the_interval_covers_seeds(files, reviews):
    """No sample of documents changes these scores, so all doubt is the seeds'."""
    study = Reviews(reviews, files / "model")
    steady, uneven = (
        [Run([x] * 50, 0, {}) for x in seeds] for seeds in ((0.5,) * 3, (0.4, 0.6, 0.8))
    )
    assert lead(study, "accuracy", steady, steady) == (0, 0)
    margin = 4.303 * 20 / 3**0.5  # Student's t with two degrees of freedom
    assert lead(study, "accuracy", uneven, steady) == pytest.approx(
        (10 - margin, 10 + margin), 1e-3
    )


@pytest.mark.parametrize("length", [512, 64])
def test_a_reviews_chunks_hold_all_of_it_and_fit(files, reviews, tmp_path, length):
    study = Reviews(reviews, files / "model")
    rows = lines_of(written(study, CHUNKS, tmp_path, length=length))
    assert "".join(x["text"] for x in rows) == "".join(x.text for x in study.splits["test"])
    assert all(0.75 < len(study.tokenizer.encode(x["text"])) / length <= 1 for x in rows)


def test_a_cut_paper_teaches_its_early_answers_and_is_asked_all(files, tmp_path):
    rows = [
        {"question": "Which?", "context": f"paper {at} red {FILLER}blue sky", "answer": answer}
        for at in range(10)
        for answer in ("red", "blue sky")
    ]
    study = Papers(write(tmp_path / "papers", rows), files / "model")
    assert [len(x) for x in study.splits.values()] == [5, 2, 3]
    assert len(lines_of(written(study, PATCHED, tmp_path))) == 6
    lessons = lines_of(written(study, CUT, tmp_path))
    assert [x["answer"] for x in lessons] == ["red"] * 3
    assert 500 < len(study.tokenizer("Which?", lessons[0]["context"]).input_ids) <= 512
    assert len(lines_of(written(study, CUT, tmp_path, labelled=False))) == 6
    guesses = [{"answer": "red and", "start": 8, "end": 15}] * 6
    found = study.scores(study.outcomes(study.splits["test"], guesses))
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
        found[method] = study.scores(study.outcomes(study.splits["test"], lines))
    assert set(found[PATCHED].values()) == {1}
    assert (found[CUT]["MUC"], found[CUT][FAR]) == (pytest.approx(2 / 3), 0)


def test_the_interval_is_a_binomials():
    """Half of 400 has a standard error of 2.5 points."""
    found = gaps.interval(lambda sample: sum(at % 2 for at in sample) / 400, 400)
    assert found == pytest.approx({"gap from": 45.1, "gap to": 54.9}, abs=0.6)
