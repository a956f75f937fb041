"""Tell favourable film reviews from the others. Trials use the even folds, and results the odd."""

import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torchmetrics.functional.classification import binary_auroc
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from benchmarks import sets
from benchmarks.quality.labelled import Labelled
from benchmarks.sets import Review


class Sentiment(Labelled[float]):
    """An output is the log odds that the review is favourable."""

    MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    HEAD = AutoModelForSequenceClassification
    METRIC = "accuracy"
    TRAINED_LENGTH = 128
    SET, ITEMS = sets.REVIEWS, "1024x100 4096x50"

    def make_items(self) -> None:
        def fit(review: Review, shortest: int, longest: int) -> object:
            length = len(self.tokenizer(review.text, verbose=False).input_ids)
            return shortest < length <= longest and review

        reviews = sets.reviews(self.path, self.encoding)
        self.items = self.choose((x for x in reviews if x.fold % 2 != self.is_trial), fit)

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

    def details(self, name: str, outputs: dict[str, Sequence[Any]]) -> dict[str, Any]:
        """The area under the ROC curve tells methods apart with fewer items than accuracy does."""
        labels = torch.tensor([x.label for x in self.items])
        area = binary_auroc(torch.tensor(outputs[name]).double().sigmoid(), labels)
        return super().details(name, outputs) | {"AUC": 100 * float(area)}


class ZeroShot(Sentiment):
    """As the zero-shot pipeline asks: the review comes first, and a claim about it last."""

    MODEL = "cross-encoder/nli-MiniLM2-L6-H768"
    BALANCES, ITEMS = (0, 1), "1024x60 2048x40"
    CLAIMS = ("This review is negative.", "This review is positive.")

    def _log_odds(self, model: PreTrainedModel, item: int, **options: object) -> float:
        entails, each = self.stock.config.label2id["entailment"], []
        for claim in self.CLAIMS:
            found = self.tokenizer(
                [self.items[item].text], [claim], truncation="only_first", **options
            )
            logits = torch.cat([model(**x).logits[:, entails] for x in self.passes(found)])
            sizes = torch.tensor([x.sequence_ids.count(0) for x in found.encodings])
            each.append(float((logits * sizes).sum() / sizes.sum()))
        return each[1] - each[0]
