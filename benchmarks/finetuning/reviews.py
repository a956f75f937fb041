"""Tell favourable film reviews from the others."""

import collections
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from benchmarks import sets
from benchmarks.finetuning.study import (
    CHUNKS,
    CUT,
    LIMIT,
    PATCHED,
    RATE,
    Line,
    Options,
    Setting,
    Study,
    json_lines,
)
from benchmarks.sets import Review
from examples import classification

_STEP = 8  # reviews
_USUAL = 870  # tokens in a review
_MARGIN = 12  # a chunk's special tokens, and room to start it at a whole word
_FIRST, _MEAN = {"pooling": "first", RATE: 3e-4}, {"pooling": "mean"}


class Reviews(Study[Review, int]):
    """Each chunk learns its review's label. A review gets the sum of their log odds."""

    MODEL, SET = "google/bert_uncased_L-2_H-128_A-2", sets.REVIEWS
    RECIPE = classification.main
    START: ClassVar = {
        CUT: _FIRST | {"length": LIMIT},
        CHUNKS: _FIRST | {"length": LIMIT},
        PATCHED: _FIRST | {"positions": "shared"},
    }
    CHANGES: ClassVar = {
        CUT: [_MEAN],
        CHUNKS: [_MEAN, *({"length": x} for x in (384, 256, 128, 64))],
        PATCHED: [
            _MEAN,
            {"window": 512},
            {"window": 64},
            {"positions": "copied"},
            {"global-projections": True},
        ],
    }

    def read(self, path: Path) -> list[tuple[int, Review]]:
        return [(review.fold, review) for review in sets.reviews(path)]

    def fixed(self, setting: Setting) -> Options:
        """A step has as many chunks as its reviews would. Few rows at a time are fastest here."""
        rows, batch = _STEP, 1
        if setting.method == CHUNKS:
            length = setting.options["length"]
            rows, batch = round(_STEP * (_USUAL / (length - _MARGIN) + 0.5)), 2 * LIMIT // length
        found = {"num-train-epochs": 2, "per-device-train-batch-size": batch}
        found["gradient-accumulation-steps"] = round(rows / batch)
        # Only a patch gives a head the mean. It leaves the attention of a short text as it is.
        is_stock = setting.method != PATCHED and setting.options["pooling"] == "first"
        return found | ({"stock": True} if is_stock else {})

    def _pieces(self, setting: Setting, review: Review) -> list[str]:
        """Chunks are of one size, since a short last one would say little of the label."""
        if setting.method != CHUNKS:
            return [review.text]
        tokens = self.tokenizer(review.text, add_special_tokens=False, verbose=False).encodings[0]
        count = math.ceil(len(tokens) / (setting.options["length"] - _MARGIN))
        words = [tokens.token_to_word(at * len(tokens) // count) for at in range(1, count)]
        starts = [0, *(tokens.word_to_chars(word)[0] for word in words)]
        return [review.text[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]

    def written(self, setting: Setting, documents: list[Review], labelled: bool) -> str:
        return json_lines(
            [
                {"id": at, "text": text} | ({"label": review.label} if labelled else {})
                for at, review in enumerate(documents)
                for text in self._pieces(setting, review)
            ]
        )

    def outcomes(self, documents: list[Review], lines: list[Line]) -> list[int]:
        log_odds: dict[int, float] = collections.defaultdict(float)
        for line in lines:
            log_odds[int(line["id"])] += math.log(line["scores"]["1"] / line["scores"]["0"])
        return [int((log_odds[at] > 0) == review.label) for at, review in enumerate(documents)]

    def scores(self, outcomes: Sequence[int]) -> dict[str, float]:
        return {"accuracy": statistics.fmean(outcomes)}
