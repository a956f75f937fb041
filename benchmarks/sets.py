"""Reads the public labelled sets from the folder that a user has unpacked them into."""

from pathlib import Path
from typing import NamedTuple

from examples.common.tables import read_table
from examples.common.text import read_text
from examples.question_answering import files

WIKITEXT = ("wiki.valid.raw", "wiki.test.raw")  # for results, and for trials
WIKIGOLD = ("wikigold.conll", "wikigold.conll.txt")
COVID_QA = ("covid-qa.json", "200423_covidQA.json")  # not COVID-QA.json, a later release
LITBANK = ("litbank/coref/conll", "litbank")  # a clone, or its CoNLL files alone
REVIEWS = ("txt_sentoken", "movie_reviews", "reviews.jsonl")  # its authors' name, NLTK's, a table


class Review(NamedTuple):
    text: str
    label: int  # 1 if it is favourable
    fold: int


def find(folder: Path, *names: str) -> Path:
    for name in names:
        if (folder / name).exists():
            return folder / name
    raise ValueError(
        f"{folder} has no {' or '.join(names)}. Unpack the set there: docs/results.md says where "
        "to get it."
    )


def reviews(path: Path, encoding: str | None = None) -> list[Review]:
    if path.is_dir():  # pos/cv123_4567.txt is favourable, and in fold 1
        named = [x for kind in ("neg", "pos") for x in path.glob(f"{kind}/cv[0-9]*.txt")]
        found = [
            Review(read_text(one, encoding), int(one.parent.name == "pos"), int(one.name[2]))
            for one in sorted(named, key=lambda x: x.name)  # the order of the recorded runs
        ]
    else:
        table = read_table(path, encoding, Review._fields)
        if not set(table["label"]) <= {"0", "1"} or not all(map(str.isdecimal, table["fold"])):
            raise ValueError(f"{path}: each review needs a label, 0 or 1, and its fold's number.")
        found = [Review(x["text"], int(x["label"]), int(x["fold"])) for x in table]
    if not found:
        raise ValueError(f"{path} has no reviews, such as pos/cv000_29590.txt.")
    return found


def papers(path: Path, encoding: str | None = None) -> dict[str, list[files.Question]]:
    """Each paper's text, with the questions on it."""
    found: dict[str, list[files.Question]] = {}
    for asked in files.read(path, encoding):
        found.setdefault(asked.context, []).append(asked)
    return found
