"""Tag a document's names. The reference is model-labelled: stock, a few sentences at a time."""

import copy
import functools
import re
from collections.abc import Sequence
from typing import Any

from transformers import AutoModelForTokenClassification, PreTrainedModel, pipeline

from benchmarks.quality.task import Method, Task

_Entities = set[tuple[int, int, str]]  # first character, last, and kind
_GROUP = 300  # characters, after which a group of sentences ends at the next full stop


class Tagging(Task[_Entities]):
    MODEL = "dslim/bert-base-NER"
    HEAD = AutoModelForTokenClassification
    METRIC = "F1"
    TRAINED_LENGTH, HAS_OVERLAP = 128, True

    def make_items(self) -> None:
        self.items = [" ".join(self.source.passage(length - 2)) for length in self.lengths]
        self.tagger = functools.cache(self._tagger)
        self.reference = functools.cache(self._reference)

    def read(self, model: PreTrainedModel, limit: int, item: int) -> _Entities:
        return _entities(self.tagger(model, limit)(self.items[item]))

    def methods(self) -> dict[str, Method[_Entities]]:
        short = functools.partial(self._strided, self.TRAINED_LENGTH)
        return super().methods() | {f"stock, in chunks of {self.TRAINED_LENGTH}": short}

    def read_in_chunks(self, item: int) -> _Entities:
        return self._strided(self.stock_limit, item)

    def _strided(self, limit: int, item: int) -> _Entities:
        tagger = self.tagger(self.stock, limit)
        return _entities(tagger(self.items[item], stride=limit // 4, aggregation_strategy="first"))

    def score(self, outputs: Sequence[_Entities], items: Sequence[int]) -> float:
        shared = sum(len(outputs[at] & self.reference(at)) for at in items)
        total = sum(len(outputs[at]) + len(self.reference(at)) for at in items)
        return 2 * shared / total if total else 1.0  # neither found a name

    def _tagger(self, model: PreTrainedModel, limit: int) -> Any:
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.model_max_length = limit
        return pipeline(
            "token-classification",
            model,
            tokenizer=tokenizer,
            aggregation_strategy="first",
            device="cpu",
        )

    def _reference(self, item: int) -> _Entities:
        tagger = self.tagger(self.stock, self.stock_limit)
        groups = re.finditer(rf".{{{_GROUP}}}.*?(?:\. |$)|.+", self.items[item])
        return {x for group in groups for x in _entities(tagger(group[0]), group.start())}


def _entities(found: Sequence[dict[str, Any]], offset: int = 0) -> _Entities:
    return {(x["start"] + offset, x["end"] + offset, x["entity_group"]) for x in found}
