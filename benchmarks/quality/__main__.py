"""Score real models on long documents, stock and patched. Run it on an otherwise idle machine.

python -m benchmarks.quality wiki.valid.raw
"""

import argparse
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import record
from benchmarks.quality.masked_lm import MaskedLM
from benchmarks.quality.reading import Reading
from benchmarks.quality.reranking import Reranking
from benchmarks.quality.retrieval import Retrieval
from benchmarks.quality.tagging import Tagging
from benchmarks.quality.task import LONGEST, Method, Task
from benchmarks.race import progress
from examples.common import command, text
from lfattn.core.table import format_table

TASKS: dict[str, type[Task[Any]]] = {
    "reranking": Reranking,
    "qa": Reading,
    "ner": Tagging,
    "retrieval": Retrieval,
    "masked-lm": MaskedLM,
}
ITEMS = ("400x40", "800x30", "1600x20", "4096x10")
_SHORTEST = 200  # tokens, which leaves room for the planted sentences


def timed(methods: Mapping[str, Method[Any]], item: int) -> dict[str, tuple[Any, float]]:
    """Each method's output and seconds."""
    found = {}
    for name, method in methods.items():
        start = time.perf_counter()
        found[name] = method(item), time.perf_counter() - start
    return found


def measure(task: Task[Any], methods: Mapping[str, Method[Any]]) -> dict[str, Any]:
    count = len(task.lengths)
    timed(methods, next((at for at in range(count) if task.lengths[at] > 512), 0))  # builds kernels
    rounds = []
    for item in range(count):
        progress(f"  item {item + 1} of {count}")
        rounds.append(timed(methods, item))
    groups = {"all": list(range(count))}
    for item, length in enumerate(task.lengths):
        groups.setdefault(str(length), []).append(item)
    if task.hidden:
        groups["cut off"] = task.hidden
    results = {}
    for name in methods:
        outputs, seconds = zip(*(found[name] for found in rounds), strict=True)
        scores = {group: task.score(outputs, items) for group, items in groups.items()}
        results[name] = scores | {"seconds": sum(seconds)}
    sizes = {group: len(items) for group, items in groups.items()}
    return {"model": task.MODEL, "metric": task.METRIC, "items": sizes, "methods": results}


def report(results: dict[str, Any]) -> str:
    groups = results["items"]
    rows = [[results["metric"], *(f"{group} ({count})" for group, count in groups.items()), "time"]]
    for name, x in results["methods"].items():
        seconds = f"{x['seconds']:.0f} s" if "seconds" in x else ""
        rows.append([name, *(f"{100 * x[group]:.1f}" for group in groups), seconds])
    return format_table(rows)


def lengths_of(given: str) -> list[int]:
    length, _, count = given.partition("x")
    if not (
        length.isdecimal()
        and count.isdecimal()
        and _SHORTEST <= int(length) <= LONGEST
        and int(count)
    ):
        raise argparse.ArgumentTypeError(
            f"{given!r} is not like 800x30, with {_SHORTEST} to {LONGEST} tokens"
        )
    return [int(length)] * int(count)


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("text", type=Path, help="the file that the documents are taken from")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument(
        "--items",
        nargs="+",
        type=lengths_of,
        default=list(map(lengths_of, ITEMS)),
        help=f"TOKENSxCOUNT; default: {' '.join(ITEMS)}",
    )
    parser.add_argument("--trials", action="store_true", help="compare candidate settings instead")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=record.DATA / "quality", help="for the data")
    text.declare(parser)
    options = parser.parse_args(arguments)
    words = text.read_text(options.text, options.encoding).split()
    lengths = sorted(length for run in options.items for length in run)
    transformers.logging.set_verbosity_error()
    for name in options.tasks:
        progress(name)
        task = TASKS[name](words, lengths, options.seed)
        results = measure(task, task.trials() if options.trials else task.methods())
        for found in results["methods"].values() if options.trials else ():
            del found["seconds"]  # so that trials need no idle machine
        results |= {"text": options.text.name, "seed": options.seed}
        record.write(options.out / f"{name}{'-trials' * options.trials}.json", "cpu", results)
        print(f"\n{name}, {task.MODEL}\n\n{report(results)}\n", flush=True)


if __name__ == "__main__":
    with command.reporting_errors():
        main()
