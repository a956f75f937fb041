"""Tell favourable film reviews from the others. Trials use the even folds, and results the odd."""

import functools
import statistics
from collections.abc import Sequence

from transformers import AutoModelForSequenceClassification, PreTrainedModel

from benchmarks import sets
from benchmarks.quality.labelled import WHOLE, Labelled
from benchmarks.quality.task import BARE, Method
from benchmarks.sets import Review


class Sentiment(Labelled[float]):
    """An output is the log odds that the review is favourable."""

    MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    HEAD = AutoModelForSequenceClassification
    METRIC = "accuracy"
    TRAINED_LENGTH, NEEDS_TRAINED_LENGTH = 128, False
    SET, ITEMS = sets.REVIEWS, "1024x100 4096x50"

    def make_items(self) -> None:
        def fit(review: Review, shortest: int, longest: int) -> object:
            length = len(self.tokenizer(review.text, verbose=False).input_ids)
            return shortest < length <= longest and review

        reviews = sets.reviews(self.path, self.encoding)
        self.items = self.choose((x for x in reviews if x.fold % 2 != self.is_trial), fit)

    def methods(self) -> dict[str, Method[float]]:
        model = self.patched_model(max_length="any")
        return super().methods() | {BARE: functools.partial(self.read, model, WHOLE)}

    def read(self, model: PreTrainedModel, limit: int, item: int) -> float:
        return self._log_odds(model, item, max_length=limit)

    def read_in_chunks(self, item: int) -> float:
        """Each counts by its length."""
        options = {"max_length": self.stock_limit, "return_overflowing_tokens": True}
        return self._log_odds(self.stock, item, **options)

    def _log_odds(self, model: PreTrainedModel, item: int, **options: object) -> float:
        found = self.tokenizer([self.items[item].text], truncation=True, **options)
        passes = (model(x["input_ids"], x["attention_mask"]) for x in self.passes(found))
        each = [float(out.logits.diff()) for out in passes]
        sizes = list(map(len, found.input_ids))
        return sum(x * size for x, size in zip(each, sizes, strict=True)) / sum(sizes)

    def score(self, outputs: Sequence[float], items: Sequence[int]) -> float:
        return statistics.fmean((outputs[at] > 0) == self.items[at].label for at in items)
