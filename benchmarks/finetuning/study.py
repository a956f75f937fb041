"""What the studies share: documents in three splits, a recipe, and three ways to read them."""

import abc
import contextlib
import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from transformers import AutoTokenizer, TrainerState

CUT, CHUNKS, PATCHED = METHODS = "stock, cut", "stock, in chunks", "patched"
LIMIT = 512  # tokens that the stock model reads

Document = TypeVar("Document")
Outcome = TypeVar("Outcome")  # of one document, from which any sample of them can be scored
Line = dict[str, Any]  # of a recipe's predictions


class Study(abc.ABC, Generic[Document, Outcome]):
    MODEL: ClassVar[str]
    SET: ClassVar[tuple[str, ...]]  # the names that its file may have
    RECIPE: ClassVar[Callable[[list[str]], object]]
    OPTIONS: ClassVar[str]  # the recipe's, for every method
    RATES: ClassVar[tuple[float, ...]]  # the learning rates that each method may choose from

    def __init__(self, path: Path, model: str | None = None) -> None:
        self.model = model or self.MODEL
        self.tokenizer: Any = AutoTokenizer.from_pretrained(self.model)
        self.splits: dict[str, list[Document]] = {"train": [], "dev": [], "test": []}
        for fold, document in self.read(path):
            split = "train" if fold % 10 < 6 else "dev" if fold % 10 == 6 else "test"
            self.splits[split].append(document)
        if not all(self.splits.values()):
            raise ValueError(f"{path} has too few documents to split. Give the whole set.")

    @abc.abstractmethod
    def read(self, path: Path) -> Sequence[tuple[int, Document]]:
        """Each document with a number, whose last digit is its fold."""

    @abc.abstractmethod
    def written(self, method: str, documents: list[Document], labelled: bool) -> str:
        """The recipe's input file."""

    @abc.abstractmethod
    def outcomes(self, method: str, documents: list[Document], lines: list[Line]) -> list[Outcome]:
        """Against each whole document's labels, however little of it the method has read."""

    @abc.abstractmethod
    def scores(self, outcomes: Sequence[Outcome]) -> dict[str, float]:
        """From 0 to 1. Trials go by the first."""

    def options(self, method: str) -> str:
        return f"--window {LIMIT}" if method == PATCHED else f"--stock --length {LIMIT}"

    def arguments(self, method: str) -> list[str]:
        return f"{self.OPTIONS} {self.options(method)}".split()

    def run(
        self, method: str, split: str, rate: float, seed: int, more: Sequence[str]
    ) -> tuple[list[Outcome], float]:
        """Trains once. Gives the outcomes on `split`, and the seconds that training took."""
        with tempfile.TemporaryDirectory() as name:
            train, new, found, out = (Path(name, x) for x in ("train", "new", "found", "out"))
            train.write_text(self.written(method, self.splits["train"], True), "utf-8")
            new.write_text(self.written(method, self.splits[split], False), "utf-8")
            arguments = ["--train", train, "--out", out, "--predict", new, found]
            arguments += ["--model", self.model, "--learning-rate", rate, "--seed", seed]
            arguments += [*self.arguments(method), "--encoding", "utf-8"]
            arguments += ["--save-strategy", "no", "--logging-strategy", "no", *more]
            with contextlib.redirect_stdout(sys.stderr):
                type(self).RECIPE(list(map(str, arguments)))
            lines = list(map(json.loads, found.read_bytes().splitlines()))
            log = TrainerState.load_from_json(str(out / "trainer_state.json")).log_history
        return self.outcomes(method, self.splits[split], lines), log[-1]["train_runtime"]


def json_lines(rows: Sequence[dict[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
