"""Extract the answer to a question, from a document with the fact and three distractors."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForQuestionAnswering, PreTrainedModel

from benchmarks.quality.task import Task
from examples.question_answering import best_span, scores

_OVERLAP = 128


class Chunk(NamedTuple):
    """For each of the document's tokens in one pass: its logits, and its place in characters."""

    starts: Tensor
    ends: Tensor
    offsets: Tensor


def read_chunks(
    task: Task[Any], model: PreTrainedModel, question: str, document: str, **options: object
) -> Iterator[Chunk]:
    found = task.tokenizer([question], [document], truncation="only_second", **options)
    for chunk, inputs in zip(found.encodings, task.passes(found), strict=True):
        out = model(inputs["input_ids"], inputs["attention_mask"])
        places = torch.tensor([part == 1 for part in chunk.sequence_ids])
        offsets = torch.tensor(chunk.offsets)
        yield Chunk(out.start_logits[0, places], out.end_logits[0, places], offsets[places])


def best_answer(chunks: Iterable[Chunk], document: str) -> str:
    spans = []
    for chunk in chunks:
        score, first, last = best_span(chunk.starts, chunk.ends)
        spans.append((score, document[chunk.offsets[first, 0] : chunk.offsets[last, 1]]))
    return max(spans)[1]


class Reading(Task[str]):
    MODEL = "distilbert/distilbert-base-cased-distilled-squad"
    HEAD = AutoModelForQuestionAnswering
    METRIC = "exact match"
    TRAINED_LENGTH, HAS_OVERLAP = 384, True
    PERIODS, BALANCES = (256, 384, 512), (0, 0.5, 1)

    @property
    def stock_limit(self) -> int:
        return self.TRAINED_LENGTH

    def make_items(self) -> None:
        self.items = []
        for at, (length, depth) in enumerate(self.depths()):
            fact = self.source.fact(at)
            document = self.source.document(length, fact, depth)
            self.items.append((fact, document))
            self.hidden += [at] * self.source.is_cut_off(fact, document, self.stock_limit)

    def read(self, model: PreTrainedModel, limit: int, item: int) -> str:
        return self._answer(model, item, max_length=limit)

    def read_in_chunks(self, item: int) -> str:
        options = {"max_length": self.stock_limit, "stride": _OVERLAP}
        return self._answer(self.stock, item, return_overflowing_tokens=True, **options)

    def _answer(self, model: PreTrainedModel, item: int, **options: object) -> str:
        fact, document = self.items[item]
        return best_answer(read_chunks(self, model, fact.question, document, **options), document)

    def score(self, outputs: Sequence[str], items: Sequence[int]) -> float:
        return sum(scores(outputs[at], self.items[at][0].answer)[0] for at in items) / len(items)
