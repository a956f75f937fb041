"""`make models`: examines every type in transformers, and writes the docs' tables of them."""

import collections
import concurrent.futures
import multiprocessing
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers

from compile_tests.models import verdicts, window_verdicts
from compile_tests.models.verdicts import MEDIA, OTHERS, TABLE, TEXT, UNSEEN, header, page_of

Row = list[str]  # a type, and then its answers
_WAYS = [window_verdicts.ON_THE_OP, "Left to", window_verdicts.NO_WINDOW, "Raises"]


def write_table(fields: Row, rows: Iterable[Row], rank: Callable[[tuple[str, ...]], int]) -> None:
    """One line for all the types that have the same answers: by rank, then the commonest first."""
    groups = collections.defaultdict(list)
    for model_type, *answers in rows:
        groups[tuple(answers)].append(model_type)
    order = sorted(groups, key=lambda x: (rank(x), -len(groups[x]), x))
    lines = [["---"] * len(fields), *([*x, ", ".join(groups[x])] for x in order)]
    table = header(fields) + "".join(f"| {' | '.join(line)} |\n" for line in lines)
    page = page_of(fields)
    parts = re.split(TABLE, page.read_text())
    page.write_text("".join(table if x.startswith(header(fields)) else x for x in parts))


def _quietly(examine: Callable[[str], Any], model_type: str) -> Any:
    print(model_type, file=sys.stderr)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    return examine(model_type)


def _of_all(examine: Callable[[str], Any], types: list[str]) -> dict[str, Any]:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(mp_context=context) as pool:
        return dict(zip(types, pool.map(_quietly, [examine] * len(types), types), strict=True))


def main() -> None:
    found = _of_all(verdicts.verdict, verdicts.TYPES)
    rows = [x if isinstance(x, list) else [name, x] for name, x in found.items() if x]
    for fields in (TEXT, MEDIA, OTHERS):
        write_table(fields, [x for x in rows if len(x) == len(fields)], lambda x: UNSEEN in x)
    write_table(
        window_verdicts.FIELDS,
        _of_all(window_verdicts.examine, window_verdicts.types()).values(),
        lambda answers: [answers[0].startswith(way) for way in _WAYS].index(True),
    )


if __name__ == "__main__":
    main()
