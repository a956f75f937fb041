"""Find the document that a sentence was taken out of, among its neighbours in the text."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor
from transformers import AutoModel, PreTrainedModel

import lfattn
from benchmarks.quality.task import LONGEST, Method, Task

BEST_CHUNK, LATE = "stock, best chunk", "late chunking"
_QUERIES = 5  # for each document, from five depths
_SHORTEST_QUERY = 10  # words


class Retrieval(Task[Tensor]):
    """An output has one vector, or one for each chunk, of which the best then counts."""

    MODEL = "sentence-transformers/all-MiniLM-L6-v2"
    HEAD = AutoModel
    METRIC = "recall at 1"
    TRAINED_LENGTH = 256

    @property
    def stock_limit(self) -> int:
        return self.TRAINED_LENGTH

    def make_items(self) -> None:
        self.items, self.queries, start = [""] * len(self.lengths), {}, 0
        for item in self.source.chance.sample(range(len(self.lengths)), len(self.lengths)):
            words = self.source.passage(self.lengths[item] - 2, start)
            start += len(words)
            sentences = re.split(r"(?<=\.) ", " ".join(words))
            long = [x for x in sentences if len(x.split()) >= _SHORTEST_QUERY and "=" not in x]
            taken = dict.fromkeys(
                long[(2 * at + 1) * len(long) // (2 * _QUERIES)]
                for at in range(_QUERIES if long else 0)
            )
            self.items[item] = " ".join(x for x in sentences if x not in taken)
            self.queries[item] = [self._embed(self.stock, x, self.stock_limit) for x in taken]

    def methods(self) -> dict[str, Method[Tensor]]:
        late = functools.partial(self._spans, self.patched_model())
        return super().methods() | {BEST_CHUNK: self._chunks, LATE: late}

    def patched_model(self, **options: Any) -> Any:
        """As its users hold it, since the sentence model knows the length that it was tuned at."""
        return lfattn.patch(
            SentenceTransformer(self.MODEL, device="cpu"), **options
        ).transformers_model

    def windows(self) -> dict[str, Method[Tensor]]:
        """Also LongEmbed's two ways to squeeze a document into the trained positions."""
        found = super().windows() | {BEST_CHUNK: self._chunks}
        for attention, model in (
            ("full", self.stock),
            ("windowed", self.patched_model(window=512)),
        ):
            for name, grouped in (("interpolated", False), ("grouped", True)):
                squeezed = functools.partial(self._squeezed, model, grouped)
                found[f"{name} positions, {attention} attention"] = squeezed
        return found

    def read(self, model: PreTrainedModel, limit: int, item: int) -> Tensor:
        return self._embed(model, self.items[item], limit)

    def read_in_chunks(self, item: int) -> Tensor:
        return torch.nn.functional.normalize(self._chunks(item).mean(0, keepdim=True))

    def score(self, outputs: Sequence[Tensor], items: Sequence[int]) -> float:
        if not (count := sum(len(self.queries[at]) for at in items)):
            raise ValueError("The text has no sentences to use as queries. Give running prose.")
        hits = self._hits(tuple(outputs))
        return sum(hits[at] for at in items) / count

    @functools.cached_property
    def _hits(self) -> Callable[[tuple[Tensor, ...]], list[int]]:
        """How many of each item's queries find it. Cached, since a bootstrap asks very often."""

        def hits(outputs: tuple[Tensor, ...]) -> list[int]:
            items = torch.tensor([at for at, own in self.queries.items() for _ in own])
            queries = torch.cat([query for own in self.queries.values() for query in own])
            best = torch.stack([(queries @ x.T).amax(1) for x in outputs]).argmax(0)
            return items[best == items].bincount(minlength=len(outputs)).tolist()

        return functools.cache(hits)

    def _chunks(self, item: int) -> Tensor:
        return self._embed(
            self.stock, self.items[item], self.stock_limit, return_overflowing_tokens=True
        )

    def _spans(self, model: PreTrainedModel, item: int) -> Tensor:
        """From one pass, as long as the chunks."""
        (inputs,) = self.passes(self.tokenizer([self.items[item]], verbose=False))
        return _pooled(model(**inputs).last_hidden_state[:, 1:-1].split(self.stock_limit - 2, 1))

    def _embed(self, model: PreTrainedModel, text: str, limit: int, **options: object) -> Tensor:
        found = self.tokenizer([text], truncation=True, max_length=limit, **options)
        return _pooled([model(**inputs).last_hidden_state for inputs in self.passes(found)])

    def _squeezed(self, model: PreTrainedModel, grouped: bool, item: int) -> Tensor:
        (inputs,) = self.passes(
            self.tokenizer([self.items[item]], truncation=True, max_length=LONGEST)
        )
        ids, embeddings = inputs.pop("input_ids"), self.stock.embeddings
        place = torch.arange(ids.shape[1]) * min((self.TRAINED_LENGTH - 1) / ids.shape[1], 1)
        below, table = place.long(), embeddings.position_embeddings.weight
        between = (table[below + 1] - table[below]) * (0 if grouped else (place - below)[:, None])
        vectors = embeddings.word_embeddings(ids) + between
        return _pooled([model(inputs_embeds=vectors, position_ids=below[None], **inputs)[0]])


def _pooled(states: Sequence[Tensor]) -> Tensor:
    return torch.nn.functional.normalize(torch.cat([x.mean(1) for x in states]))
