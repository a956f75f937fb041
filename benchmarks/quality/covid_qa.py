"""With COVID-QA's questions: read papers, rank passages from them, and find the right paper.

Trials use every other paper from the first, and results the rest.
"""

import bisect
import json
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from benchmarks import sets
from benchmarks.quality.labelled import Labelled
from benchmarks.quality.reading import Reading, best_answer, read_chunks
from benchmarks.quality.reranking import Reranking
from benchmarks.quality.retrieval import BEST_CHUNK, LATE, Retrieval
from benchmarks.quality.task import CHUNKS, Output
from examples.common.text import read_text
from examples.question_answering import LONGEST_ANSWER, scores

_SHORTEST_PASSAGE, _AFTER_ANSWER, _PARAGRAPH = 300, 100, 150  # tokens


class _Question(NamedTuple):
    text: str
    answer: str
    start: int  # the answer's first character
    paper: str
    tokens: list[int]  # each one's first character


class CovidQA(Labelled[Output]):
    SET = sets.COVID_QA

    def questions(self) -> Iterator[_Question]:
        text = read_text(self.path, self.encoding)
        try:
            papers = [x for part in json.loads(text)["data"] for x in part["paragraphs"]]
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError("Give COVID-QA's JSON file, in SQuAD's layout.") from error
        for paper in papers[0 if self.is_trial else 1 :: 2]:
            found = self.tokenizer(paper["context"], add_special_tokens=False, verbose=False)
            tokens = [start for start, _ in found.encodings[0].offsets]
            for one in paper["qas"]:
                for answer in one["answers"][:1]:
                    given = answer["text"], answer["answer_start"]
                    yield _Question(one["question"], *given, paper["context"], tokens)


class Papers(CovidQA[tuple[float, float]]):
    """An output is the best span's F1, and the probability that a span starts in the answer."""

    MODEL, HEAD, METRIC = Reading.MODEL, Reading.HEAD, "F1"
    TRAINED_LENGTH, HAS_OVERLAP = Reading.TRAINED_LENGTH, True
    PERIODS, BALANCES = Reading.PERIODS, Reading.BALANCES
    ITEMS = "4096x16 8192x40 16384x12"

    @property
    def stock_limit(self) -> int:
        return self.TRAINED_LENGTH

    def make_items(self) -> None:
        self.items = self.choose(self.questions(), lambda x, a, b: a < len(x.tokens) <= b and x)

    def read(self, model: PreTrainedModel, limit: int, item: int) -> tuple[float, float]:
        return self._answer(model, item, max_length=limit)

    def read_in_chunks(self, item: int) -> tuple[float, float]:
        """They overlap by as much as a patch's restarts do."""
        options = {"max_length": self.stock_limit, "stride": self.stock_limit // 8}
        return self._answer(self.stock, item, return_overflowing_tokens=True, **options)

    def _answer(self, model: PreTrainedModel, item: int, **options: object) -> tuple[float, float]:
        asked: _Question = self.items[item]
        chunks = list(read_chunks(self, model, asked.text, asked.paper, **options))
        by_start = []
        for starts, ends, _ in chunks:
            ends = torch.nn.functional.pad(ends, (0, LONGEST_ANSWER - 1), value=-torch.inf)
            by_start.append(starts + ends.unfold(0, LONGEST_ANSWER, 1).logsumexp(1))
        first, last = torch.cat([x.offsets for x in chunks]).T
        is_right = (last > asked.start) & (first < asked.start + len(asked.answer))
        belief = torch.cat(by_start).softmax(0)[is_right].sum()
        return scores(best_answer(chunks, asked.paper), asked.answer)[1], float(belief)

    def score(self, outputs: Sequence[tuple[float, float]], items: Sequence[int]) -> float:
        return statistics.fmean(outputs[at][0] for at in items)

    def details(self, name: str, outputs: dict[str, Sequence[Any]]) -> dict[str, float]:
        belief = statistics.fmean(x for _, x in outputs[name])
        return super().details(name, outputs) | {"% on the answer": 100 * belief}


class Passages(CovidQA[list[float]], Reranking):
    """Of three passages from one paper, each of any length up to the limit, one has the answer.

    A fourth is a paragraph without it, which wins if scores fall with the length.
    """

    ITEMS = "1000x50 2000x50 4000x20"

    def make_items(self) -> None:
        self.items = self.choose(self.questions(), self._passages)

    def _passages(self, asked: _Question, _: int, longest: int) -> tuple[str, list[str]] | None:
        chance, tokens = self.source.chance, asked.tokens
        size, *others = (chance.randint(min(_SHORTEST_PASSAGE, longest), longest) for _ in range(3))
        start = max(bisect.bisect(tokens, asked.start) - chance.randint(1, size - _AFTER_ANSWER), 0)
        spans = [(start, start + size)]
        for size in (*others, _PARAGRAPH):
            starts = range(0, len(tokens) - size, 10)
            free = [x for x in starts if all(x + size <= a or x >= b for a, b in spans)]
            if not free:
                return None
            start = chance.choice(free)
            spans.append((start, start + size))
        ends = [*tokens, len(asked.paper)]
        return asked.text, [asked.paper[ends[a] : ends[min(b, len(tokens))]] for a, b in spans]

    def details(self, name: str, outputs: dict[str, Sequence[Any]]) -> dict[str, float]:
        """Also the right passage's score, and how far it is ahead of the best wrong one's."""
        right = statistics.fmean(x[0] for x in outputs[name])
        lead = statistics.fmean(x[0] - max(x[1:]) for x in outputs[name])
        return super().details(name, outputs) | {"right one's score": right, "lead": lead}


class Search(CovidQA[Tensor], Retrieval):
    """An item is a paper, which each question on it should find among all the items."""

    ITEMS = "4096x49 32768x49"

    def make_items(self) -> None:
        papers: dict[str, list[_Question]] = {}
        for asked in self.questions():
            papers.setdefault(asked.paper, []).append(asked)
        chosen = self.choose(papers.values(), lambda x, a, b: a < len(x[0].tokens) <= b and x)
        self.items = [questions[0].paper for questions in chosen]
        self.queries = {
            at: [self._embed(self.stock, x.text, self.stock_limit) for x in questions]
            for at, questions in enumerate(chosen)
        }

    def rival(self, name: str) -> str:
        return BEST_CHUNK if name == LATE else CHUNKS

    def details(self, name: str, outputs: dict[str, Sequence[Any]]) -> dict[str, float]:
        return super().details(name, outputs) | {"queries": sum(map(len, self.queries.values()))}
