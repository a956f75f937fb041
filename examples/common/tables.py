"""Reads named columns of a CSV or JSON Lines file into a `datasets.Dataset` of strings."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from datasets import Dataset

from examples.common.delimited import Cell, Row, csv_rows, plain_name
from examples.common.text import read_as_written, with_plain_newlines

AS_WRITTEN = " as written"
_JSON_START = re.compile(r"""\s*(\[\s*)?\{\s*["'}]""")  # a title may start with a bracket too
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # where text was cut within an emoji


def read_table(
    path: Path,
    encoding: str | None,
    needed: Sequence[str],
    optional: Sequence[str] = (),
    lists: Sequence[str] = (),
) -> Dataset:
    """The added column "place" is for error messages. An optional "id" goes with row numbers."""
    found = rows(path, read_as_written(path, encoding), needed, numbered="id" in optional)
    if not (kept := [texts(row, needed, optional, lists) | {"place": row.place} for row in found]):
        raise ValueError(f"{path} has a header but no rows.")
    return Dataset.from_list(kept)


def rows(path: Path, text: str, needed: Sequence[str], numbered: bool) -> Iterator[Row]:
    is_json = _JSON_START.match(text)
    return _json_rows(path, text) if is_json else csv_rows(path, text, needed, numbered)


def texts(
    row: Row, needed: Sequence[str], optional: Sequence[str] = (), lists: Sequence[str] = ()
) -> dict[str, str]:
    """Column names match in any case. Those in `lists` may hold a list, or an empty string.

    Where a cell's line ends or leading spaces were changed, its column's name with `AS_WRITTEN`
    holds the original, for offsets that count in that.
    """
    values = {}
    for name in (*needed, *optional):
        found = [x for x in row.cells if plain_name(x.column) == plain_name(name)]
        if len(found) > 1:
            raise ValueError(
                f"{row.place}: there are {len(found)} columns named {name!r}. Keep one."
            )
        (cell,) = found or [Cell(name, None)]
        if isinstance(cell.value, tuple if name in lists else list | tuple):
            kind = "a list" if isinstance(cell.value, list) else "an object"
            raise ValueError(f"{row.place}: {name!r} holds {kind}. Give one value.")
        value = _as_text(cell.value)
        written, values[name] = cell.written or value, with_plain_newlines(value)
        values[name + AS_WRITTEN] = "" if written == values[name] else written
        if name in needed and not (
            value.strip() or (name in lists and isinstance(cell.value, str))
        ):
            raise ValueError(
                f"{row.place}: column {name!r} is empty or missing. The row has: "
                f"{', '.join(x.column for x in row.cells if _as_text(x.value).strip())}."
            )
    return values


def _as_text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None or value != value else _HALF_CHARACTER.sub("\ufffd", str(value))


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    """Line by line, since Arrow's reader names no line, and turns some strings into dates."""
    for number, line in enumerate(with_plain_newlines(text).split("\n"), 1):
        if line.strip():
            place, fix = f"{path}, line {number}", "JSON Lines has one whole {...} on each line."
            try:
                pairs = json.loads(line, object_pairs_hook=tuple)  # a dict hides a repeated key
            except json.JSONDecodeError as error:
                raise ValueError(f"{place}, column {error.colno}: {error.msg}. {fix}") from error
            if not isinstance(pairs, tuple):
                raise ValueError(f"{place} is a {type(pairs).__name__}. {fix}")
            yield Row(place, [Cell(name, value) for name, value in pairs])
