"""Summarise COVID-QA's papers. The reference is each one's own abstract, which is taken out."""

import statistics
from collections.abc import Sequence
from typing import Any

from torchmetrics.functional.text import rouge_score
from transformers import AutoModelForSeq2SeqLM, PreTrainedModel

from benchmarks.quality.covid_qa import CovidQA

_PREFIX = "summarize: "
_SUMMARY, _OF_A_CHUNK = 150, 50  # tokens


class Summaries(CovidQA[float]):
    """An output is the summary's ROUGE-1."""

    MODEL, HEAD, METRIC = "google-t5/t5-small", AutoModelForSeq2SeqLM, "ROUGE-1"
    TRAINED_LENGTH, ITEMS = 512, "8192x20"

    def make_items(self) -> None:
        def fit(paper: str, shortest: int, longest: int) -> object:
            abstract, _, body = paper.partition("Abstract: ")[2].partition("Text: ")
            length = len(self.tokenizer(body, verbose=False).input_ids)
            return (
                len(abstract.split()) > _OF_A_CHUNK
                and shortest < length <= longest
                and (body, abstract)
            )

        self.items = self.choose(dict.fromkeys(x.paper for x in self.questions()), fit)

    def read(self, model: PreTrainedModel, limit: int, item: int) -> float:
        return self._scored(self._summaries(model, [self.items[item][0]], limit, _SUMMARY), item)

    def read_in_chunks(self, item: int) -> float:
        """Each chunk is summarised, and then those summaries are, until they fit one pass."""
        text = self.items[item][0]
        while len(chunks := self._chunks(text)) > 1:
            text = " ".join(self._summaries(self.stock, chunks, self.stock_limit, _OF_A_CHUNK))
        return self._scored(self._summaries(self.stock, [text], self.stock_limit, _SUMMARY), item)

    def _chunks(self, text: str) -> list[str]:
        room = self.stock_limit - len(self.tokenizer.tokenize(_PREFIX))
        found = self.tokenizer(
            text, truncation=True, max_length=room, return_overflowing_tokens=True
        )
        return list(self.tokenizer.batch_decode(found.input_ids, skip_special_tokens=True))

    def _summaries(self, model: Any, texts: list[str], limit: int, most: int) -> list[str]:
        inputs = self.tokenizer(
            [_PREFIX + x for x in texts],
            truncation=True,
            max_length=limit,
            padding=True,
            return_tensors="pt",
        )
        ids = model.generate(**inputs, max_new_tokens=most, no_repeat_ngram_size=3)
        return list(self.tokenizer.batch_decode(ids, skip_special_tokens=True))

    def _scored(self, summaries: list[str], item: int) -> float:
        found = rouge_score(summaries[0], self.items[item][1], rouge_keys="rouge1")
        return float(found["rouge1_fmeasure"])

    def score(self, outputs: Sequence[float], items: Sequence[int]) -> float:
        return statistics.fmean(outputs[at] for at in items)
