"""Pick, of four passages, the one with the fact asked for. All have the same three distractors."""

from collections.abc import Sequence

from transformers import AutoModelForSequenceClassification, PreTrainedModel

from benchmarks.quality.task import Task

_OTHERS = 3
_OVERLAP = 64


class Reranking(Task[list[float]]):
    MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
    HEAD = AutoModelForSequenceClassification
    METRIC = "right passage first"
    TRAINED_LENGTH, BALANCES = 512, (0, 0.5, 1)

    def make_items(self) -> None:
        self.items = []
        for at, (length, depth) in enumerate(self.depths()):
            fact = self.source.fact(at)
            passages = [self.source.document(length, fact, x) for x in (depth, *[None] * _OTHERS)]
            self.items.append((fact.question, passages))
            self.hidden += [at] * self.source.is_cut_off(fact, passages[0], self.stock_limit)

    def read(self, model: PreTrainedModel, limit: int, item: int) -> list[float]:
        return self._scores(model, item, max_length=limit)

    def read_in_chunks(self, item: int) -> list[float]:
        """A passage scores as its best chunk."""
        options = {"max_length": self.stock_limit, "stride": _OVERLAP}
        return self._scores(self.stock, item, return_overflowing_tokens=True, **options)

    def _scores(self, model: PreTrainedModel, item: int, **options: object) -> list[float]:
        question, passages = self.items[item]
        found = (
            self.tokenizer([question], [x], truncation="only_second", **options) for x in passages
        )
        return [max(float(model(**one).logits) for one in self.passes(x)) for x in found]

    def score(self, outputs: Sequence[list[float]], items: Sequence[int]) -> float:
        return sum(outputs[at][0] > max(outputs[at][1:]) for at in items) / len(items)
