"""Splits CSV and its kin into rows, and refuses any that might not be the rows that were meant."""

import contextlib
import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_DELIMITERS = ",;\t|"
_TITLE_LINES = 20  # how far down a spreadsheet's header may stand
_SHORT_ADVICE = "Give each column a cell, even an empty one, and delete lines that are not rows."


class Cell(NamedTuple):
    column: str
    value: object
    written: str | None = None  # with the spaces before it, which `value` may leave out


class Row(NamedTuple):
    place: str  # for messages
    cells: list[Cell]


class _Record(NamedTuple):
    line: int
    source: list[str]  # its lines
    cells: list[str]

    @property
    def is_filled(self) -> bool:
        return any(map(str.strip, self.cells))


def plain_name(name: str) -> str:
    """So that "Answer Start" is answer_start."""
    return re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", "", name.strip().casefold())


def csv_rows(path: Path, text: str, needed: Sequence[str], numbered: bool) -> Iterator[Row]:
    """If results are `numbered`, an empty row can't be left out, unless the rows have ids."""
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(text, newline="").readlines()
    titles, delimiter = _find_header(path, lines, needed)
    records = _records(path, lines, titles, delimiter)
    filled = [record for record in records if record.is_filled]
    names, narrowest = _names(records[0].cells), min(len(record.cells) for record in filled)
    for record in records:
        place, written = f"{path}, line {record.line}", _with_spaces(record, delimiter)
        if not record.is_filled:
            is_row = max(len(written), 1) >= len(names) and record.line < filled[-1].line
            if is_row and numbered and "id" not in names:
                raise ValueError(
                    f"{place}: the row is empty, and skipping it would change the later rows' "
                    "numbers. Delete it, or add an id column."
                )
        elif record is records[0] or _repeats_header(place, record.cells, names, needed):
            header, is_spaced = record.cells, any(x.startswith(" ") for x in written[1:])
        else:
            _check_width(place, header, written, narrowest, delimiter)
            values = record.cells if is_spaced else written
            yield Row(place, list(map(Cell, header, values, written)))


def _repeats_header(place: str, cells: list[str], names: set[str], needed: Sequence[str]) -> bool:
    """As in joined files, perhaps in another order. One name alone may well be a cell's text."""
    own = _names(cells)
    if own == names and len(names) > 1:
        return True
    if _names(needed) <= own and len(own & names) >= min(len(names), 2):
        raise ValueError(
            f"{place} may be a row, or the header of a file that was joined on. Keep one header, "
            "with the same columns in every row. If it is a row, use JSON Lines."
        )
    return False


def _check_width(
    place: str, header: list[str], row: list[str], narrowest: int, delimiter: str
) -> None:
    """A header may end in delimiters. Rows may leave those out, but not make up a cell with one."""
    named = max(at + 1 for at, name in enumerate(header) if name.strip())
    spills = narrowest < len(header) and any(map(str.strip, row[named:]))
    if len(row) > len(header) or spills:
        sizes, fix = (named if spills else len(header), len(row)), _quoting_advice(delimiter)
    elif len(row) < named or (len(row) < len(header) and not row[-1].strip()):
        sizes, fix = (len(header), len(row)), _SHORT_ADVICE
    else:
        return
    raise ValueError(
        "{}: the header has {} cells, and this row has {}. {}".format(place, *sizes, fix)
    )


def _quoting_advice(delimiter: str) -> str:
    return f'Put text that holds {delimiter!r} or " in quotes, and double the quotes inside it.'


def _names(cells: Sequence[str]) -> set[str]:
    return {plain_name(cell) for cell in cells if cell.strip()}


def _find_header(path: Path, lines: list[str], needed: Sequence[str]) -> tuple[int, str]:
    """The index of the first line that names the columns, and its delimiter."""
    widest = dict.fromkeys(_DELIMITERS, 0)  # of the lines above
    for index, line in enumerate(lines[:_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True)
            with contextlib.suppress(csv.Error):  # a title's stray quote, or another delimiter
                names = _names(next(reader))
                # Below a line that is as wide, one name is likelier a cell's text than a header.
                is_row = len(needed) == 1 and len(names) <= widest[delimiter]
                is_set_apart = len(names) == 1 and not lines[index - 1].strip()
                if _names(needed) <= names and (is_set_apart or not is_row):
                    return index, delimiter
                widest[delimiter] = max(widest[delimiter], len(names))
    raise ValueError(
        f"{path} has no header with the columns {', '.join(needed)}. Line 1 is "
        f"{lines[0][:80].rstrip()!r}. Put a header there, or name your columns: see --help."
    )


def _records(path: Path, lines: list[str], titles: int, delimiter: str) -> list[_Record]:
    """From the header on."""
    reader = csv.reader(lines[titles:], delimiter=delimiter, skipinitialspace=True, strict=True)
    records, start = [], titles
    try:
        for cells in reader:
            records.append(_Record(start + 1, lines[start : titles + reader.line_num], cells))
            start = titles + reader.line_num
    except csv.Error as error:
        if delimiter == "\t" and (unquoted := _unquoted_tsv(lines, titles)):
            return unquoted
        raise ValueError(
            f"{path}, line {start + 1}: a quote opens a cell and doesn't end it ({error}). "
            f"{_quoting_advice(delimiter)}"
        ) from error
    joined = [record for record in records if len(record.source) > 1]
    doubtful = [record for record in joined if _could_be_rows(record, lines[titles], delimiter)]
    if len(doubtful) < len(joined):
        # The others suggest that a program wrote the file, so only a close likeness counts.
        doubtful = [record for record in doubtful if _is_all_rows(record, delimiter)]
    if doubtful:
        raise ValueError(
            f"{path}, line {doubtful[0].line}: a quote joins this line and the next "
            f"{len(doubtful[0].source) - 1} into one row, but they look like rows of their own. "
            f"{_quoting_advice(delimiter)} If they are one row, use JSON Lines."
        )
    return records


def _unquoted_tsv(lines: list[str], titles: int) -> list[_Record] | None:
    """Many TSV files have no quoting. None if this one has, or if a line is not a whole row."""
    records = [
        _Record(number, [line], [x.lstrip(" ") for x in line.rstrip("\r\n").split("\t")])
        for number, line in enumerate(lines[titles:], titles + 1)
    ]
    quoted = '"' in lines[titles] or any(
        re.fullmatch(r'".*"".*"', cell) for record in records for cell in record.cells
    )
    widths = {len(record.cells) for record in records if record.is_filled}
    return None if quoted or len(widths) > 1 else records


def _could_be_rows(record: _Record, header: str, delimiter: str) -> bool:
    """Whether it starts and ends with a line that would be a whole row without its stray quote."""
    # In prose a space follows a comma. Between cells it does only if it does in the header, or
    # before this row's quote.
    is_spaced = f"{delimiter} " in header or record.source[0].partition('"')[0].endswith(" ")
    is_prose = delimiter != "\t" and not is_spaced
    border = re.compile(re.escape(delimiter) + ("(?! )" if is_prose else ""))
    ends = record.source[0], record.source[-1]
    return all(len(border.findall(line)) >= len(record.cells) - 1 for line in ends)


def _is_all_rows(record: _Record, delimiter: str) -> bool:
    return all(x.count(delimiter) == len(record.cells) - 1 for x in record.source if x.strip())


def _with_spaces(record: _Record, delimiter: str) -> list[str]:
    """Spaces before a quote are never text, so the first reading drops all. Others may be."""
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
        cells = next(csv.reader(record.source, delimiter=delimiter, quoting=quoting))
        if [x.lstrip(" ") for x in cells] == [x.lstrip(" ") for x in record.cells]:
            return cells
    return record.cells
