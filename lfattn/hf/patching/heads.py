"""How each kind of head reads a long document best, by the trials in docs/results.md."""

from collections.abc import Sequence
from typing import NamedTuple

from transformers import PreTrainedModel


class Reading(NamedTuple):
    period: int | None = None  # of the positions. None for the length that stays stock
    has_overlap: bool = False  # for heads that read each token's own output
    balance: bool = False
    global_tokens: str = "question"


# Taggers and readers are tuned on inputs this short, and go wrong at later positions.
TAGGER = Reading(128, has_overlap=True)
READER = Reading(384, has_overlap=True, balance=True)
# A head that sums up the whole input does as well or better with half of BERT's positions.
CLASSIFIER = Reading(256)
RERANKER = CLASSIFIER._replace(balance=True)
MASKED_LM = Reading(global_tokens="ends")  # whose input is many texts, joined by separators
_SUM_UP = ("ForSequenceClassification", "ForMultipleChoice", "T5ForConditionalGeneration")


def reading_for(models: Sequence[PreTrainedModel]) -> Reading:
    """`models` share one encoder. Subclasses count as what they derive from."""
    for model in models:
        names = " ".join(cls.__name__ for cls in type(model).__mro__)
        if "ForTokenClassification" in names:
            return TAGGER
        if "ForQuestionAnswering" in names:
            return READER
        if "ForSequenceClassification" in names and model.config.num_labels == 1:
            return RERANKER
        if any(x in names for x in _SUM_UP):
            return CLASSIFIER
        if "ForMaskedLM" in names:
            return MASKED_LM
    return Reading()
