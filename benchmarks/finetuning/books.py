"""Resolve coreference in LitBank's passages, one from each book."""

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
)
from examples.coreference import __main__ as coreference
from examples.coreference import conll, scores
from examples.coreference.conll import Document, Span
from examples.coreference.scores import Counts

FAR = f"links of over {LIMIT} tokens"
_PRONOUNS: dict[str, object] = {"global-words": "i you he she him her his they"}
_STOCK = {"stock": True, "length": LIMIT, RATE: 1e-4}


class Books(Study[Document, dict[str, Counts]]):
    MODEL, SET = "google/bert_uncased_L-2_H-128_A-2", sets.LITBANK
    RECIPE = coreference.main
    START: ClassVar = {CUT: _STOCK, CHUNKS: _STOCK, PATCHED: {"positions": "shared", RATE: 1e-4}}
    CHANGES: ClassVar = {
        CUT: [],
        CHUNKS: [{"length": x} for x in (384, 256, 192, 128, 96, 64)],
        PATCHED: [
            {"window": 128},
            {"window": 32},
            {"positions": "copied"},
            {"global-words": "."},
            _PRONOUNS,
            _PRONOUNS | {"global-projections": True},
        ],
    }

    def read(self, path: Path) -> list[tuple[int, Document]]:
        return list(enumerate(conll.read(path)))

    def fixed(self, setting: Setting) -> Options:
        return {"num-train-epochs": 8, "head-rate": 3e-3, "longest-mention": 12}

    def _edges(self, document: Document) -> list[list[int]]:
        """Each word's first and last token."""
        return coreference.encode(document, self.tokenizer, False)["word_edges"].tolist()

    def written(self, setting: Setting, documents: list[Document], labelled: bool) -> str:
        parts = []
        for document in documents:
            fit = sum(last < LIMIT - 1 for _, last in self._edges(document))
            words = document.words[: fit if setting.method == CUT else None]
            entities = {x: y for x, y in document.entities.items() if x[1] < len(words)}
            plain = Document("", words, lines=[(f"{word}\t", True) for word in words])
            parts.append(f"#begin document\n{conll.written(plain, entities if labelled else {})}")
        return "".join(parts)

    def outcomes(self, documents: list[Document], lines: list[Line]) -> list[dict[str, Counts]]:
        guessed: list[dict[Span, int]] = [{} for _ in documents]
        for line in lines:
            guessed[line["row"]][line["start"], line["end"] - 1] = line["entity"]
        return [
            scores.counts(document.entities, found) | {FAR: self._far_links(document, found)}
            for document, found in zip(documents, guessed, strict=True)
        ]

    def _far_links(self, document: Document, guessed: dict[Span, int]) -> Counts:
        """A link is any two mentions of one entity."""
        edges = self._edges(document)
        true, found = (
            scores.pairs([{(edges[a][0], edges[b][1]): x for (a, b), x in side.items()}], LIMIT + 1)
            for side in (document.entities, guessed)
        )
        return len(true & found), len(true), len(true & found), len(found)

    def scores(self, outcomes: Sequence[dict[str, Counts]]) -> dict[str, float]:
        found = {name: scores.f1(x[name] for x in outcomes) for name in outcomes[0]}
        return {"CoNLL F1": statistics.fmean(x for name, x in found.items() if name != FAR)} | found
