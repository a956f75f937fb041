"""Tag the names in wikigold's articles that are too long for the stock model."""

from collections.abc import Sequence

import torch
from seqscore.encoding import get_encoding
from transformers import AutoModelForTokenClassification, PreTrainedModel

from benchmarks import sets
from benchmarks.quality.labelled import Labelled
from examples.common.text import read_text

_Entities = set[tuple[int, int, str]]  # first word, the one after the last, and kind
_OVERLAP = 128  # of chunks
_MARGIN = 8  # tokens at a chunk's start, which lack their context


class Wikigold(Labelled[_Entities]):
    MODEL = "dslim/distilbert-NER"
    HEAD = AutoModelForTokenClassification
    METRIC = "F1"
    TRAINED_LENGTH, HAS_OVERLAP = 128, True
    SET, ITEMS = sets.WIKIGOLD, "8192x145"

    def make_items(self) -> None:
        def fit(article: str, shortest: int, longest: int) -> object:
            rows = [line.split() for line in article.splitlines() if line.strip()]
            if any(len(row) != 2 for row in rows):
                raise ValueError("Give wikigold's file, with a word and its tag on each line.")
            words = [word for word, _ in rows]
            length = len(self.tokenizer(words, is_split_into_words=True, verbose=False).input_ids)
            return shortest < length <= longest and (words, _entities([tag for _, tag in rows]))

        articles = read_text(self.path, self.encoding).split("-DOCSTART- O")
        self.items = self.choose(filter(str.strip, articles), fit)

    def read(self, model: PreTrainedModel, limit: int, item: int) -> _Entities:
        return self._tag(model, item, max_length=limit)

    def read_in_chunks(self, item: int) -> _Entities:
        options = {"max_length": self.stock_limit, "stride": _OVERLAP}
        return self._tag(self.stock, item, return_overflowing_tokens=True, **options)

    def _tag(self, model: PreTrainedModel, item: int, **options: object) -> _Entities:
        """A word takes its first token's tag. A tagger is better early in a chunk than late."""
        words, _ = self.items[item]
        found = self.tokenizer([words], is_split_into_words=True, truncation=True, **options)
        best: dict[int, str] = {}
        for chunk, inputs in zip(found.encodings, self.passes(found), strict=True):
            tags = torch.argmax(model(**inputs).logits[0], 1).tolist()
            for at, word in enumerate(chunk.word_ids):
                is_first = word is not None and chunk.offsets[at][0] == 0
                if is_first and (word not in best or at > _MARGIN):
                    best[word] = self.stock.config.id2label[tags[at]]
        return _entities([best.get(word, "O") for word in range(len(words))])

    def score(self, outputs: Sequence[_Entities], items: Sequence[int]) -> float:
        shared = sum(len(outputs[at] & self.items[at][1]) for at in items)
        return 2 * shared / max(sum(len(outputs[at]) + len(self.items[at][1]) for at in items), 1)


def _entities(tags: Sequence[str]) -> _Entities:
    """The set doesn't mark where a name begins, so a run of one kind is one name."""
    inside = [tag if tag == "O" else f"I{tag[1:]}" for tag in tags]
    return {(x.span.start, x.span.end, x.type) for x in get_encoding("IO").decode_labels(inside)}
