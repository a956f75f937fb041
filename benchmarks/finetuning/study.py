"""What the studies share: documents in three splits, a recipe, and three ways to read them."""

import abc
import contextlib
import json
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from transformers import AutoTokenizer, TrainerState

CUT, CHUNKS, PATCHED = METHODS = "cut", "chunks", "patched"
LIMIT = 512  # tokens that the stock model reads
RATE = "learning-rate"

Document = TypeVar("Document")
Outcome = TypeVar("Outcome")  # of one document, as JSON, from which any sample can be scored
Line = dict[str, Any]  # of a recipe's predictions
Options = Mapping[str, Any]  # a recipe's, without their dashes. True is for a flag


class Setting(NamedTuple):
    method: str
    options: Options

    def changed(self, change: Options) -> "Setting":
        return Setting(self.method, {**self.options, **change})


class Job(NamedTuple):
    """All that decides the result of one run of a recipe."""

    arguments: list[str]
    train: str
    new: str


class Study(abc.ABC, Generic[Document, Outcome]):
    MODEL: ClassVar[str]
    SET: ClassVar[tuple[str, ...]]  # the names that its file may have
    RECIPE: ClassVar[Callable[[list[str]], object]]
    START: ClassVar[Mapping[str, Options]]  # where each method's search starts
    CHANGES: ClassVar[Mapping[str, Sequence[Options]]]  # what it then tries, in order

    def __init__(self, path: Path, model: str | None = None, more: Sequence[str] = ()) -> None:
        """`more` are arguments for every run."""
        self.model, self.more = model or self.MODEL, more
        self.tokenizer: Any = AutoTokenizer.from_pretrained(self.model)
        self.splits: dict[str, list[Document]] = {"train": [], "dev": [], "test": []}
        for fold, document in self.read(path):
            split = "train" if fold % 10 < 5 else "dev" if fold % 10 < 7 else "test"
            self.splits[split].append(document)
        if not all(self.splits.values()):
            raise ValueError(f"{path} has too few documents to split. Give the whole set.")

    @abc.abstractmethod
    def read(self, path: Path) -> Sequence[tuple[int, Document]]:
        """Each document with a number, whose last digit is its fold."""

    @abc.abstractmethod
    def fixed(self, setting: Setting) -> Options:
        """The options that aren't searched, or that follow from those that are."""

    @abc.abstractmethod
    def written(self, setting: Setting, documents: list[Document], labelled: bool) -> str:
        """The recipe's input file."""

    @abc.abstractmethod
    def outcomes(self, documents: list[Document], lines: list[Line]) -> list[Outcome]:
        """Against each whole document's labels, however little of it the method has read."""

    @abc.abstractmethod
    def scores(self, outcomes: Sequence[Outcome]) -> dict[str, float]:
        """From 0 to 1. Trials go by the first."""

    def job(self, setting: Setting, documents: list[Document], seed: int) -> Job:
        """To train once, and predict on `documents`."""
        options = {**self.fixed(setting), **setting.options, "seed": seed}
        return Job(
            ["--model", self.model, *as_arguments(options), *self.more],
            self.written(setting, self.splits["train"], True),
            self.written(setting, documents, False),
        )

    def run(self, job: Job) -> tuple[list[Line], float]:
        """The predictions, and the seconds that training took."""
        with tempfile.TemporaryDirectory() as name:
            train, new, found, out = (Path(name, x) for x in ("train", "new", "found", "out"))
            train.write_text(job.train, "utf-8")
            new.write_text(job.new, "utf-8")
            files = ["--train", train, "--out", out, "--predict", new, found]
            quiet = ["--save-strategy", "no", "--logging-strategy", "no"]
            with contextlib.redirect_stdout(sys.stderr):
                type(self).RECIPE(list(map(str, [*files, *quiet, *job.arguments])))
            lines = list(map(json.loads, found.read_bytes().splitlines()))
            log = TrainerState.load_from_json(str(out / "trainer_state.json")).log_history
        return lines, log[-1]["train_runtime"]


def as_arguments(options: Options) -> list[str]:
    found = []
    for name, value in sorted(options.items()):
        found += [f"--{name}", *([] if value is True else str(value).split())]
    return found


def json_lines(rows: Sequence[dict[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
