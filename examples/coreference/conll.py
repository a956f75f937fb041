"""Reads and writes CoNLL-2012-style files: a word on each line, with its mentions last."""

import collections
import dataclasses
import re
from pathlib import Path

from examples.common.text import read_text

Span = tuple[int, int]  # the first and last word
_ENTITY = r"(?:[a-z]+-)?(\d+)"  # GUM puts the entity's type first
_MARK = re.compile(rf"(?:(\()|(?=[^(|]+\))){_ENTITY}(\))?")
_MARKS = re.compile(rf"{_MARK.pattern}(?:\|?{_MARK.pattern})*")

_BORDER = re.compile(r"\s*#\s*(?:(?P<begin>begin)|end)\s+document\b", re.IGNORECASE)
_PART, _INDEX, _WORD = 1, 2, 3  # CoNLL-2012's columns after the document's name
_LAYOUTS = (
    "Give the word and its mentions, with or without the word's number before them, or "
    "CoNLL-2012's columns: document, part number, word number, word, any others, and mentions. "
    "Write - for no mention, and use tabs if a cell holds spaces."
)


@dataclasses.dataclass
class Document:
    place: str
    words: list[str] = dataclasses.field(default_factory=list)
    entities: dict[Span, int] = dataclasses.field(default_factory=dict)
    # Its lines without their last column. Those that are no word's are whole, and marked False.
    lines: list[tuple[str, bool]] = dataclasses.field(default_factory=list)


def read(path: Path, encoding: str | None = None, labelled: bool = True) -> list[Document]:
    """A folder stands for its CoNLL files. Unless `labelled`, the last column is optional."""
    if path.is_dir():
        if not (paths := sorted(path.glob("[!.]*conll"))):
            raise ValueError(f"{path} has no file whose name ends in conll.")
        return [document for one in paths for document in read(one, encoding, labelled)]
    documents = [Document(f"{path}, line 1")]
    opened: dict[int, list[tuple[int, str]]] = collections.defaultdict(list)
    above: list[str] = []  # the cells of the line before, if that is a word's
    has_ended = False
    for number, line in enumerate(_lines(read_text(path, encoding), labelled), 1):
        place, border = f"{path}, line {number}", _BORDER.match(line)
        if border:
            _check_closed(opened)
        if line.strip():
            if documents[-1].words and (border["begin"] if border else has_ended):
                documents.append(Document(place))
            has_ended = bool(border and not border["begin"])
        document = documents[-1]
        if border or not line.strip():
            document.lines.append((line, False))
            above = []
            continue
        cells = _cells(line, place)
        _check_follows(cells, above, place)
        _read_marks(cells[-1], document, opened, place)
        document.words.append(cells[min(len(cells) - 2, _WORD)])
        document.lines.append((line.rstrip().removesuffix(cells[-1]), True))
        above = cells
    _check_closed(opened)
    if not documents[-1].words:
        raise ValueError(f"{documents[-1].place}: the document has no words.")
    return documents


def _lines(text: str, labelled: bool) -> list[str]:
    """With a - where a word's last cell is empty, as in LitBank, or where the file has none."""
    lines = text.split("\n")
    while not lines[-1].strip():
        lines.pop()
    rows = {at: x for at, x in enumerate(lines) if x.strip() and not _BORDER.match(x)}
    last = {at: line.split()[-1] if len(line.split()) > 1 else "" for at, line in rows.items()}
    bare = [at for at, cell in last.items() if not _MARKS.fullmatch(cell)]
    # In other files a tab at a line's end is a stray one.
    tabbed = [at for at, line in rows.items() if line.rstrip(" ").endswith("\t")]
    if len(bare) < len(rows) and bare == tabbed:
        for at in bare:
            lines[at] += "-"
    elif not labelled and 2 * sum(last[at] not in ("-", "_") for at in bare) > len(rows):
        for at in rows:
            lines[at] = lines[at].rstrip() + ("\t-" if "\t" in lines[at].strip() else " -")
    return lines


def _cells(line: str, place: str) -> list[str]:
    """Between tabs, a cell may hold spaces."""
    for between in (r"\s*\t\s*", r"[ \t]+"):
        cells = re.split(between, line.strip())
        if len(cells) == 3 and cells[0].isdecimal():
            return cells
        if len(cells) > _WORD + 1 and all(
            re.fullmatch(r"\d+|[-_]", cells[at]) for at in (_PART, _INDEX)
        ):
            return cells
    if len(cells) == 2:
        return cells
    if len(cells) > _WORD + 1:
        found = f"{cells[_PART]!r} and {cells[_INDEX]!r}"
        raise ValueError(f"{place}: columns 2 and 3 are {found}, not two numbers. {_LAYOUTS}")
    raise ValueError(f"{place} has {len(cells)} columns. {_LAYOUTS}")


def _check_follows(cells: list[str], above: list[str], place: str) -> None:
    """A cell too many or too few would put another column's text in the word's place."""
    if min(len(cells), len(above)) > _WORD and (cells[_INDEX] + above[_INDEX]).isdecimal():
        if cells[_INDEX] == above[_INDEX]:
            raise ValueError(f"{place}: the word number is {cells[_INDEX]} again. {_LAYOUTS}")
        if int(cells[_INDEX]) < int(above[_INDEX]):
            return  # a new sentence, and each has its own number of columns
    if above and len(cells) != len(above):
        raise ValueError(
            f"{place} has {len(cells)} columns, and the line above has {len(above)}. {_LAYOUTS}"
        )


def _read_marks(
    cell: str, document: Document, opened: dict[int, list[tuple[int, str]]], place: str
) -> None:
    here = len(document.words)
    if cell not in ("-", "_") and not _MARKS.fullmatch(cell):
        raise ValueError(f"{place}: the last column is {cell!r}. Use -, (1), (1, 1) or (1|(2.")
    for mark in _MARK.finditer(cell):
        entity = int(mark[2])
        if mark[1]:
            opened[entity].append((here, place))
        if mark[3]:
            if not opened[entity]:
                raise ValueError(f"{place}: {mark[0]} closes a mention that was never opened.")
            document.entities[opened[entity].pop()[0], here] = entity


def _check_closed(opened: dict[int, list[tuple[int, str]]]) -> None:
    for entity, starts in opened.items():
        if starts:
            raise ValueError(f"{starts[0][1]}: mention ({entity} is never closed.")


def written(document: Document, entities: dict[Span, int]) -> str:
    """The document's lines, with these mentions in place of its own."""
    marks = collections.defaultdict(list)
    # On one word, mentions close before others open, so that each pairs with its own bracket.
    for (first, last), entity in sorted(entities.items()):
        if first == last:
            marks[first].append(f"({entity})")
        else:
            marks[first].append(f"({entity}")
            marks[last].append(f"{entity})")
    cells = ("|".join(marks[at]) or "-" for at in range(len(document.words)))
    return "".join(f"{line}{next(cells) if is_word else ''}\n" for line, is_word in document.lines)
