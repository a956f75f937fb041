"""How each kind of head reads a long document best, by the trials in docs/defaults.md."""

from collections.abc import Sequence
from typing import NamedTuple

from transformers import PreTrainedModel


class Reading(NamedTuple):
    period: int | None = None  # of the positions. None for the length that stays stock
    has_overlap: bool = False  # for heads that read each token's own output
    balance: float = False


# Taggers and readers are tuned on inputs this short, and go wrong at later positions.
TAGGER = Reading(128, has_overlap=True)
READER = Reading(384, has_overlap=True, balance=True)
# A head that sums up the whole input does as well or better with half of BERT's positions.
CLASSIFIER = Reading(256)
# Scores of passages of unlike lengths must compare. With no balance they rise with the length, and
# with all of it they fall.
RERANKER = CLASSIFIER._replace(balance=0.5)
_SUM_UP = ("ForSequenceClassification", "ForMultipleChoice", "T5ForConditionalGeneration")


def reading_for(models: Sequence[PreTrainedModel]) -> Reading:
    """`models` share one encoder. Subclasses count as what they derive from."""
    names = [cls.__name__ for model in models for cls in type(model).__mro__]
    return _by_name(names, any(getattr(x.config, "num_labels", 0) == 1 for x in models))


def earlier_reading(models: Sequence[PreTrainedModel], has_balance: bool) -> Reading:
    """That of the class that it was saved from, if it has been given a new head since.

    A new head overwrites the number of labels, so only its balance shows that it was a ranker.
    """
    now, saved = reading_for(models), models[0].config.architectures
    if not saved or now == Reading():
        return now
    is_new = saved[0] not in (type(x).__name__ for x in models)
    return _by_name(saved, has_balance) if is_new or has_balance else now


def _by_name(classes: Sequence[str], has_one_output: bool) -> Reading:
    names = " ".join(classes)
    if "ForTokenClassification" in names:
        return TAGGER
    if "ForQuestionAnswering" in names:
        return READER
    if "ForSequenceClassification" in names and has_one_output:
        return RERANKER
    return CLASSIFIER if any(x in names for x in _SUM_UP) else Reading()
