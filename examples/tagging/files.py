"""Reads files with a word and its tag on each line, as CoNLL-2003 has them."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from seqscore.encoding import get_encoding

from examples.common.text import read_text

_BORDER = "-DOCSTART-"
_ENTITY_TAG = re.compile(r"O|[BIESLU]-.+")
_COMMENT = re.compile(r"#+( |$)|#.*=|#(begin|end) document")
_NO_WORD = re.compile(r"\d+[-.]\d+")  # how CoNLL-U numbers a contraction, or a word left unsaid
_AS_BIO = str.maketrans("ESLU", "IBIB")


@dataclasses.dataclass
class Document:
    words: list[str] = dataclasses.field(default_factory=list)
    tags: list[str] = dataclasses.field(default_factory=list)
    lines: list[int] = dataclasses.field(default_factory=list)  # of each word

    def entities(self, tags: Sequence[str]) -> Iterator[tuple[int, int, str]]:
        """Each one's first word, the word after its last, and its type, as conlleval reads them."""
        bio = get_encoding("BIO")
        # A line's number less its word's is constant within a sentence.
        for _, run in itertools.groupby(range(len(tags)), lambda at: self.lines[at] - at):
            places = list(run)
            plain = [tags[at][0].translate(_AS_BIO) + tags[at][1:] for at in places]
            for one in bio.decode_labels(bio.repair_labels(plain, "conlleval")):
                yield places[0] + one.span.start, places[0] + one.span.end, one.type


def mark_entities(tags: Sequence[str]) -> bool:
    return all(map(_ENTITY_TAG.fullmatch, tags))


def read(path: Path, encoding: str | None, word: int, tag: int | None) -> list[Document]:
    """Columns count from 1, and 0 is the last. With no `tag`, the file needs none.

    Blank lines end sentences, or whole documents in a file with no -DOCSTART-.
    """
    lines = [line.strip(" \t") for line in read_text(path, encoding).split("\n")]
    between = r" *\t *" if any("\t" in line for line in lines) else r" +"
    rows = [re.split(between, line) if line.strip() else [] for line in lines]
    widths = collections.Counter(len(row) for row in rows if row and not row[0].startswith("#"))
    width = max(widths, key=widths.__getitem__, default=1)
    if max(word, tag or 0) > width or word == (width if tag == 0 else tag):
        raise ValueError(
            f"{path} has {width} columns. Put a word and its tag on each line, with a space or a "
            "tab between them, or see --word-column and --tag-column."
        )
    has_borders = any(line.startswith(_BORDER) for line in lines)
    documents = [Document()]
    for number, row in enumerate(rows, 1):
        if not row or row[0].startswith(_BORDER):
            if documents[-1].words and (row or not has_borders):
                documents.append(Document())
        elif _is_comment(row, width) or (width == 10 and word > 1 and _NO_WORD.fullmatch(row[0])):
            continue
        elif len(row) != width:
            raise ValueError(
                f"{path}, line {number} has {len(row)} columns, and most lines have {width}. Put "
                "one word on each line. If a word holds spaces, use tabs between the columns."
            )
        else:
            documents[-1].words.append(row[word - 1])
            documents[-1].lines.append(number)
            documents[-1].tags += [] if tag is None else [row[tag - 1]]
    documents = [x for x in documents if x.words]
    _check(path, documents)
    return documents


def _is_comment(row: list[str], width: int) -> bool:
    """A word may start with # too."""
    line = " ".join(row)
    return bool(_COMMENT.match(line)) and (len(row) != width or " = " in line)


def _check(path: Path, documents: list[Document]) -> None:
    """Catches the columns that can't be what they were taken for."""
    words = [word for x in documents for word in x.words]
    if len(words) < 2:
        raise ValueError(f"{path} has {len(words)} lines with a word. Put one word on each line.")
    if all(re.fullmatch(r"[\d.-]+", word) for word in words):
        raise ValueError(f"{path}: every word is a number. Name their column with --word-column.")
    tags = {tag: at for x in documents for tag, at in zip(x.tags, x.lines, strict=False)}
    if any(tag != "O" and _ENTITY_TAG.fullmatch(tag) for tag in tags):
        for tag, line in tags.items():
            if not _ENTITY_TAG.fullmatch(tag):
                raise ValueError(
                    f"{path}, line {line}: {tag!r} is among tags of entities. Write the letter O, "
                    "or a prefix and a type, as in B-PER."
                )
