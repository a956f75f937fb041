"""Answer COVID-QA's questions from whole papers."""

import random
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
from examples import question_answering
from examples.question_answering import files
from examples.question_answering.files import Question

# Each question is a pass over its paper. With these limits, a run takes minutes on two cores.
LONGEST = 5000  # tokens in a paper
ASKED, TAUGHT = 10, 2  # the most questions on a paper, and the most that are trained on
_USUAL = 3100  # tokens in one of these papers
_Scores = list[dict[str, float]]  # for each question on a paper


class Papers(Study[list[Question], _Scores]):
    MODEL, SET = "distilbert/distilbert-base-cased-distilled-squad", sets.COVID_QA
    RECIPE = question_answering.main
    START: ClassVar = {
        CUT: {"stock": True, "length": LIMIT, RATE: 3e-5},
        CHUNKS: {"stock": True, "length": 384, "overlap": 64, "best-chunk": "logits", RATE: 3e-5},
        PATCHED: {"positions": "shared", RATE: 3e-5},
    }
    CHANGES: ClassVar = {
        CUT: [],
        CHUNKS: [{"best-chunk": "lead"}, {"length": 256}, {"overlap": 128}],
        PATCHED: [
            {"window": 128, "trained-length": 384},
            {"positions": "copied", "trained-length": 384, "length": LONGEST + LIMIT},
            {"global-projections": True, "trained-length": 384},
        ],
    }

    def read(self, path: Path) -> list[tuple[int, list[Question]]]:
        papers = [x for text, x in sets.papers(path).items() if len(self._ends(text)) <= LONGEST]
        # At random, since a paper's first questions are on its first pages.
        drawn = (random.Random(at).sample(x, min(len(x), ASKED)) for at, x in enumerate(papers))
        return list(enumerate(drawn))

    def _ends(self, text: str) -> list[int]:
        """Of each token, in characters."""
        tokens = self.tokenizer(text, add_special_tokens=False, verbose=False).encodings[0]
        return [end for _, end in tokens.offsets]

    def fixed(self, setting: Setting) -> Options:
        """A step has one question, or as many chunks as its paper would have."""
        batch, options = 1, setting.options
        if setting.method == CHUNKS:
            batch = round(_USUAL / (options["length"] - options["overlap"]))
        return {"longest-answer": 60, "num-train-epochs": 1, "per-device-train-batch-size": batch}

    def written(self, setting: Setting, documents: list[list[Question]], labelled: bool) -> str:
        """A model that reads a paper's start learns from all the questions that it answers."""
        is_cut = setting.method == CUT
        rows = []
        for questions in documents:
            ends = self._ends(questions[0].context)
            lessons = files.lessons(questions)[0] if labelled else [(x, None) for x in questions]
            for asked, span in lessons[: TAUGHT if labelled and not is_cut else None]:
                room = LIMIT - self.tokenizer.num_special_tokens_to_add(pair=True)
                room -= len(self.tokenizer.tokenize(asked.text.strip()))
                context = asked.context[: ends[:room][-1] if is_cut else None]
                row: Line = {"question": asked.text, "context": context}
                if not labelled:
                    rows.append(row)
                elif span and span[1] <= len(context):
                    rows.append(row | {"answer": context[slice(*span)], "answer_start": span[0]})
        return json_lines(rows)

    def outcomes(self, documents: list[list[Question]], lines: list[Line]) -> list[_Scores]:
        guesses = iter(lines)
        return [[_scored(next(guesses), asked) for asked in paper] for paper in documents]

    def scores(self, outcomes: Sequence[_Scores]) -> dict[str, float]:
        each = [x for paper in outcomes for x in paper]
        return {name: statistics.fmean(x[name] for x in each) for name in each[0]}


def _scored(guess: Line, asked: Question) -> dict[str, float]:
    """Common words give a wrong span some F1, so this also asks whether it lies on the answer."""
    exact, f1 = question_answering.scores(guess["answer"], *(x.text for x in asked.answers))
    spans = (x[0] for x in (files.locate(asked, x) for x in asked.answers) if x)
    touches = any(start < guess["end"] and guess["start"] < end for start, end in spans)
    return {"F1": f1, "exact match": exact, "touches the answer": touches}
