"""Reads questions from SQuAD's nested JSON, from its flat form in JSON Lines, or from a table."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from examples.common import tables
from examples.common.delimited import Cell, Row
from examples.common.text import read_as_written, with_plain_newlines

COLUMNS = ("question", "context", "answer")
_NEAR = 10  # characters by which an offset may miss one of several occurrences

Span = tuple[int, int]  # the first character, and the one after the last


class Answer(NamedTuple):
    text: str
    start: str  # as the file gives it, or empty


class Question(NamedTuple):
    place: str
    id: str
    text: str
    context: str
    written: str  # the context with the file's own line ends and leading spaces
    answers: list[Answer]  # any of them is right

    def as_written(self, span: Span) -> Span:
        """Where a part of `context` lies in `written`."""
        starts = [x.start() for x in re.finditer(r"(?s)\r\n|.|$", self.written)]
        return starts[span[0] - len(self.context) - 1], starts[span[1] - len(self.context) - 1]


def read(path: Path, encoding: str | None, labelled: bool = True) -> list[Question]:
    text = read_as_written(path, encoding)
    is_nested = text.lstrip().startswith("{") and all(
        re.search(rf'"{key}"\s*:\s*\[', text) for key in ("data", "paragraphs", "qas")
    )
    needed = COLUMNS[: 2 + labelled]
    rows = _nested(path, text) if is_nested else tables.rows(path, text, needed, not labelled)
    found = []
    for row in rows:
        values = tables.texts(row, COLUMNS[:2], ["id"], lists=["id"])
        context = values["context"]
        written = values["context" + tables.AS_WRITTEN] or context
        answers = _answers(row) if labelled else []
        found.append(
            Question(row.place, values["id"], values["question"], context, written, answers)
        )
    if not found:
        raise ValueError(f"{path} has no questions.")
    if labelled and not any(x.answers for x in found):
        raise ValueError(f"{path} has no answers. To get the model's own, use --predict.")
    return found


def _nested(path: Path, text: str) -> Iterator[Row]:
    place = str(path)
    try:
        for number, article in enumerate(dict(json.loads(text, object_pairs_hook=tuple))["data"]):
            for at, paragraph in enumerate(map(dict, dict(article)["paragraphs"])):
                place = f"{path}, data[{number}].paragraphs[{at}]"
                context = Cell("context", paragraph["context"])
                for index, asked in enumerate(paragraph["qas"]):
                    yield Row(f"{place}.qas[{index}]", [context, *(Cell(*x) for x in asked)])
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {error.lineno}, column {error.colno}: {error.msg}."
        ) from error
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{place} is not in SQuAD's layout ({error!r}). That has `data`, a list of articles "
            "with `paragraphs`, each with a `context` and `qas`."
        ) from error


def _answers(row: Row) -> list[Answer]:
    cells: dict[str, Any] = {x.column: x.value for x in row.cells}
    if "answer" in cells or not isinstance(cells.get("answers"), list | tuple):
        values = tables.texts(row, ["answer"], ["answer_start"])
        return [Answer(values["answer"].strip(), values["answer_start"].strip())]
    given = [] if cells.get("is_impossible") is True else cells["answers"]
    if isinstance(given, tuple):  # an object of lists, as `datasets` writes it
        lists = {name: x if isinstance(x, list) else [x] for name, x in given}
        given = [
            [(name, x[at]) for name, x in lists.items() if at < len(x)]
            for at in range(max(map(len, lists.values()), default=0))
        ]
    found = []
    for one in given:
        pairs = one if isinstance(one, list | tuple) else [("text", one)]
        values = tables.texts(Row(row.place, [Cell(*x) for x in pairs]), ["text"], ["answer_start"])
        found.append(Answer(values["text"].strip(), values["answer_start"].strip()))
    return found


def locate(asked: Question, answer: Answer) -> tuple[Span, bool] | None:
    """Where the answer lies, and whether its offset had to be mended. None if that is in doubt."""
    text, size = re.escape(answer.text), len(answer.text)
    meant = _meant_by(answer.start, asked)
    for start in meant:
        if found := re.compile(rf"\s*({text})").match(asked.context, start):
            return found.span(1), False
    starts = [x.start() for x in re.finditer(rf"(?<!\w)(?={text}(?!\w))", asked.context)]
    starts = starts or [x.start() for x in re.finditer(f"(?={text})", asked.context)]
    if answer.start and len(starts) > 1:
        starts = [x for x in starts if any(abs(x - start) <= _NEAR for start in meant)]
    if not starts or (answer.start and len(starts) > 1):
        return None
    return (starts[0], starts[0] + size), bool(answer.start)


def _meant_by(given: str, asked: Question) -> list[int]:
    """It counts in the cell as written, or from before that gained \\r's or leading spaces."""
    try:
        number = float(given)  # pandas writes 7.0 in a column that has gaps
    except ValueError:
        return []
    if not (0 <= number < 2**31 and number.is_integer()):
        return []
    context, offset = asked.context, int(number)
    as_written = len(context) - len(with_plain_newlines(asked.written[offset:]))
    return [max(as_written, 0), offset, offset + len(context) - len(context.lstrip(" "))]


def lessons(questions: list[Question]) -> tuple[list[tuple[Question, Span | None]], list[str]]:
    """The questions to train on, each with its first answer that can be found, and notices."""
    kept: list[tuple[Question, Span | None]] = []
    mended, skipped = [], []
    for asked in questions:
        if found := next(filter(None, (locate(asked, x) for x in asked.answers)), None):
            kept.append((asked, found[0]))
            mended += [asked] * found[1]
        elif asked.answers:
            skipped.append(asked)
        else:
            kept.append((asked, None))
    count, notices = sum(bool(x.answers) for x in questions), []
    if mended:
        notices.append(
            f"Mended {len(mended)} of {count} answers, whose answer_start missed their text. "
            f"The first is at {mended[0].place}."
        )
    if skipped:
        cause = (
            f"{len(skipped)} of {count} answers are not in their context, or are in it several "
            f"times and not at answer_start. The first is {skipped[0].answers[0].text!r}, at "
            f"{skipped[0].place}. Copy answers from the context, and count characters from 0."
        )
        if 2 * len(skipped) > count:
            raise ValueError(cause)
        notices.append(f"{cause} Training skips their questions.")
    return kept, notices
