"""Reads a column of labels as one class, several classes, or a number."""

import contextlib
import math
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from datasets import Dataset

from examples.common import head

SINGLE, MULTI, REGRESSION = "single-label", "multi-label", "regression"
PROBLEM_TYPES = {  # and transformers' names for them
    SINGLE: "single_label_classification",
    MULTI: "multi_label_classification",
    REGRESSION: "regression",
}
_NO_VALUE = re.compile(r"NaN|nan|#N/A|#[A-Z/0]+[!?]")  # as pandas and spreadsheets write it
_QUOTED = re.compile(r"""(['"])(.*?)\1""")


def class_name(label: str) -> str:
    """Without the differences that can't be seen, or that programs make."""
    visible = "".join(x for x in label if unicodedata.category(x) != "Cf")
    name = " ".join(unicodedata.normalize("NFC", visible).split())
    return re.sub(r"^(-?\d+)\.0+$", r"\1", name)  # pandas writes 1.0 in a column that had gaps


def _likely_meaning(name: str) -> str:
    """Names that agree in this may be one class or two, so we don't guess."""
    plain = unicodedata.normalize("NFKC", name).casefold().strip("\"'").rstrip(".")
    with contextlib.suppress(ArithmeticError):
        return str(Decimal(plain.replace(",", ".")).normalize())
    return plain


def _number(cell: str) -> float | None:
    """A comma is a decimal one, unless it could as well separate thousands."""
    if not re.search(r"[1-9]\d*,\d{3}$", cell):
        with contextlib.suppress(ValueError):
            number = float(cell.replace(",", "."))
            return number if math.isfinite(number) else None
    return None


def _is_list(cell: str) -> bool:
    """As JSON, Python or NumPy writes one."""
    return bool(re.fullmatch(r"""\[([\d\s,.]*|\s*['"].*['"]\s*)\]""", cell))


def _split(cell: str) -> list[str]:
    if _is_list(cell):
        parts = [name for _, name in _QUOTED.findall(cell)] or re.findall(r"[\d.]+", cell)
    else:
        parts = re.split(r"[;|]" if re.search(r"[;|]", cell) else ",", cell.strip("[]"))
    return list(filter(None, map(class_name, parts)))


def problem_of(config: Any) -> str:
    """What a trained model was trained for."""
    if config.num_labels == 1 and config.problem_type != PROBLEM_TYPES[MULTI]:
        return REGRESSION
    return MULTI if config.problem_type == PROBLEM_TYPES[MULTI] else SINGLE


def problem_in(column: Iterable[str], config: Any) -> str:
    """What a training file most likely asks for, from a model with this config."""
    cells = set(map(class_name, column)) - {""}
    known = head.classes_of(config)
    if len(known) > 1 and set(head.meant(known, cells).values()) <= set(known):
        return problem_of(config)
    if any(map(_is_list, cells)):
        return MULTI
    numbers = [x for x in map(_number, cells) if x is not None]
    parts = [name for cell in cells for name in _split(cell)]
    # Whole numbers mostly name classes, and a comma in 1,2 beside 2,1 lies between two.
    if len(numbers) > max(2, len(cells) / 2) and not all(x.is_integer() for x in numbers):
        if any("," in cell for cell in cells) and len(set(parts)) < len(parts):
            raise ValueError(
                f"Labels such as {max(cells, key=len)!r} may be numbers, or lists of classes. "
                f"Pass --problem-type {REGRESSION} or --problem-type {MULTI}."
            )
        return REGRESSION
    if len(numbers) == len(cells) > 2 and config.problem_type == REGRESSION:
        return REGRESSION
    if not any(re.search("[;|]", cell) for cell in cells):
        # A name may hold commas, as "Books, travel" does, but then each part keeps its place.
        parts = [name for _, name in {x for cell in cells for x in enumerate(_split(cell))}]
    return MULTI if len(set(parts)) < len(parts) else SINGLE


def names_in(table: Dataset, column: str, problem: str) -> list[list[str]]:
    """Each row's classes."""
    cells = list(map(class_name, table[column]))
    rows = [_split(cell) if problem == MULTI else [cell] for cell in cells]
    for cell, place in zip(cells, table["place"], strict=True):
        if _NO_VALUE.fullmatch(cell):
            raise ValueError(f"{place}: label {cell!r} stands for no value. Give it a class.")
        if problem == SINGLE and (not cell or _is_list(cell)):
            raise ValueError(
                f"{place}: column {column!r} {'holds a list' if cell else 'is empty'}. Give one "
                f"class, or pass --problem-type {MULTI}."
            )
    flags = {"0", "1", "true", "false"}
    if all(len(x) == len(rows[0]) > 1 and set(map(str.lower, x)) <= flags for x in rows):
        raise ValueError(
            f"{table['place'][0]}: {cells[0]} has a yes or a no for each class. List the names, "
            "or the numbers, of the row's own classes."
        )
    return rows


def classes_in(table: Dataset, column: str, problem: str = SINGLE) -> list[str]:
    spellings: dict[str, str] = {}
    for names, place in zip(names_in(table, column, problem), table["place"], strict=True):
        for name in names:
            if (other := spellings.setdefault(_likely_meaning(name), name)) != name:
                raise ValueError(f"{place}: label {name!r} was {other!r} before. Spell it one way.")
    return sorted(spellings.values())


def targets(table: Dataset, column: str, problem: str, classes: list[str]) -> list[Any]:
    """Each row's label, as the loss takes it."""
    rows = names_in(table, column, problem)
    meant = head.meant(classes, sorted({name for names in rows for name in names}))

    def one(names: list[str], place: str) -> Any:
        if problem == REGRESSION:
            if (number := _number(names[0])) is None:
                raise ValueError(
                    f"{place}: label {names[0]!r} is not a number, such as 1200.5, and this is "
                    "regression. To learn classes, pass --train and --problem-type."
                )
            return number
        for name in names:
            if meant[name] not in classes:
                raise ValueError(f"{place}: label {name!r} is not one of {classes}.")
        own = [classes.index(meant[name]) for name in names]
        return own[0] if problem == SINGLE else [float(at in own) for at in range(len(classes))]

    return list(map(one, rows, table["place"]))
