"""Tell favourable film reviews from the others."""

import collections
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks import sets
from benchmarks.finetuning.study import CHUNKS, LIMIT, Line, Study, json_lines
from benchmarks.sets import Review
from examples import classification


class Reviews(Study[Review, bool]):
    """Each chunk learns its review's label. A review gets the sum of their log odds."""

    MODEL, SET = "google/bert_uncased_L-2_H-128_A-2", sets.REVIEWS
    RECIPE = classification.main
    OPTIONS = "--num-train-epochs 2 --per-device-train-batch-size 1"  # so none pays for padding
    RATES = (1e-4, 3e-4, 1e-3)

    def read(self, path: Path) -> list[tuple[int, Review]]:
        return [(review.fold, review) for review in sets.reviews(path)]

    def options(self, method: str) -> str:
        """A step has eight reviews, or about as many chunks as they have."""
        rows = 17 if method == CHUNKS else 8
        return f"{super().options(method)} --gradient-accumulation-steps {rows}"

    def _pieces(self, method: str, review: Review) -> list[str]:
        """Chunks are of one size, since a short last one would say little of the label."""
        if method != CHUNKS:
            return [review.text]
        tokens = self.tokenizer(review.text, add_special_tokens=False, verbose=False).encodings[0]
        count = math.ceil(len(tokens) / (LIMIT - 12))  # leaves room to start at a whole word
        words = [tokens.token_to_word(at * len(tokens) // count) for at in range(1, count)]
        starts = [0, *(tokens.word_to_chars(word)[0] for word in words)]
        return [review.text[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]

    def written(self, method: str, documents: list[Review], labelled: bool) -> str:
        return json_lines(
            [
                {"id": at, "text": text} | ({"label": review.label} if labelled else {})
                for at, review in enumerate(documents)
                for text in self._pieces(method, review)
            ]
        )

    def outcomes(self, method: str, documents: list[Review], lines: list[Line]) -> list[bool]:
        log_odds: dict[int, float] = collections.defaultdict(float)
        for line in lines:
            log_odds[int(line["id"])] += math.log(line["scores"]["1"] / line["scores"]["0"])
        return [(log_odds[at] > 0) == review.label for at, review in enumerate(documents)]

    def scores(self, outcomes: Sequence[bool]) -> dict[str, float]:
        return {"accuracy": statistics.fmean(outcomes)}
