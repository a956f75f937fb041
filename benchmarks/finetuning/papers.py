"""Answer COVID-QA's questions from whole papers."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks import sets
from benchmarks.finetuning.study import CHUNKS, CUT, LIMIT, PATCHED, Line, Study, json_lines
from examples import question_answering
from examples.question_answering import files
from examples.question_answering.files import Question

LONGEST = 6000  # tokens in a paper. With the longer ones, training would take four times as long.
_Scores = list[dict[str, float]]  # for each question on a paper


class Papers(Study[list[Question], _Scores]):
    MODEL, SET = "cross-encoder/ms-marco-TinyBERT-L2-v2", sets.COVID_QA
    RECIPE = question_answering.main
    OPTIONS = "--overlap 64 --longest-answer 60"
    RATES = (2e-4, 6e-4)

    def read(self, path: Path) -> list[tuple[int, list[Question]]]:
        papers = sets.papers(path).items()
        return list(enumerate(x for text, x in papers if len(self._ends(text)) <= LONGEST))

    def _ends(self, text: str) -> list[int]:
        """Of each token, in characters."""
        tokens = self.tokenizer(text, add_special_tokens=False, verbose=False).encodings[0]
        return [end for _, end in tokens.offsets]

    def options(self, method: str) -> str:
        """Each takes about as many steps. A paper has 8 chunks, and its start 1 answer in 5."""
        epochs, batch = 10 if method == CUT else 2, 8 if method == CHUNKS else 1
        steps = f"--num-train-epochs {epochs} --per-device-train-batch-size {batch}"
        patch = f"--window 340 --trained-length {LIMIT} --length {LONGEST + LIMIT}"
        return f"{patch if method == PATCHED else super().options(method)} {steps}"

    def written(self, method: str, documents: list[list[Question]], labelled: bool) -> str:
        """A model that reads a paper's start learns from the questions that it answers."""
        rows = []
        for questions in documents:
            ends = self._ends(questions[0].context)
            lessons = files.lessons(questions)[0] if labelled else [(x, None) for x in questions]
            for asked, span in lessons:
                room = LIMIT - self.tokenizer.num_special_tokens_to_add(pair=True)
                room -= len(self.tokenizer.tokenize(asked.text.strip()))
                context = asked.context[: ends[:room][-1] if method == CUT else None]
                row: Line = {"question": asked.text, "context": context}
                if not labelled:
                    rows.append(row)
                elif span and span[1] <= len(context):
                    rows.append(row | {"answer": context[slice(*span)], "answer_start": span[0]})
        return json_lines(rows)

    def outcomes(
        self, method: str, documents: list[list[Question]], lines: list[Line]
    ) -> list[_Scores]:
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
