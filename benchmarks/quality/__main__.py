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
from benchmarks.quality.covid_qa import Papers, Passages
from benchmarks.quality.labelled import Labelled
from benchmarks.quality.masked_lm import MaskedLM
from benchmarks.quality.reading import Reading
from benchmarks.quality.reranking import Reranking
from benchmarks.quality.retrieval import Retrieval
from benchmarks.quality.tagging import Tagging
from benchmarks.quality.task import LONGEST, Method, Task
from benchmarks.quality.wikigold import Wikigold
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
# For these the file is that set.
LABELLED: dict[str, type[Labelled[Any]]] = {
    "wikigold": Wikigold,
    "covid-qa": Papers,
    "covid-reranking": Passages,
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
    results, outputs = {}, {name: [found[name][0] for found in rounds] for name in methods}
    for name in methods:
        scores = {group: task.score(outputs[name], items) for group, items in groups.items()}
        seconds = sum(found[name][1] for found in rounds)
        results[name] = scores | {"seconds": seconds} | task.details(name, dict(outputs))
    sizes = {group: len(items) for group, items in groups.items()}
    return {"model": task.MODEL, "metric": task.METRIC, "items": sizes, "methods": results}


def report(results: dict[str, Any]) -> str:
    groups = results["items"]
    columns = dict.fromkeys(key for found in results["methods"].values() for key in found)
    details = [key for key in columns if key not in (*groups, "seconds")]
    counted = (f"{group} ({count})" for group, count in groups.items())
    rows = [[results["metric"], *counted, "time", *details]]
    for name, x in results["methods"].items():
        seconds = f"{x['seconds']:.0f} s" if "seconds" in x else ""
        others = (f"{x[key]:.1f}" if key in x else "" for key in details)
        rows.append([name, *(f"{100 * x[group]:.1f}" for group in groups), seconds, *others])
    return format_table(rows)


def lengths_of(given: str) -> list[int]:
    length, _, count = given.partition("x")
    if not (length.isdecimal() and count.isdecimal() and int(length) >= _SHORTEST and int(count)):
        raise argparse.ArgumentTypeError(
            f"{given!r} is not like 800x30, with {_SHORTEST} tokens or more"
        )
    return [int(length)] * int(count)


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("text", type=Path, help="the file that the documents are taken from")
    parser.add_argument("--tasks", nargs="+", choices=[*TASKS, *LABELLED], default=list(TASKS))
    parser.add_argument(
        "--items",
        nargs="+",
        type=lengths_of,
        default=list(map(lengths_of, ITEMS)),
        help=f"TOKENSxCOUNT; default: {' '.join(ITEMS)}",
    )
    parser.add_argument(
        "--trials", action="store_true", help="compare windows, or use a set's other half"
    )
    parser.add_argument("--overlaps", action="store_true", help="compare overlaps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=record.DATA / "quality", help="for the data")
    text.declare(parser)
    options = parser.parse_args(arguments)
    content = text.read_text(options.text, options.encoding)
    lengths = sorted(length for run in options.items for length in run)
    if lengths[-1] > LONGEST and not set(options.tasks) <= set(LABELLED):
        parser.error(f"--items goes up to {LONGEST} tokens, except on a labelled set")
    suffix = "-overlaps" if options.overlaps else "-trials" * options.trials
    transformers.logging.set_verbosity_error()
    for name in options.tasks:
        progress(name)
        if name in LABELLED:
            task: Task[Any] = LABELLED[name](content, lengths, options.seed, options.trials)
            methods = task.methods
        else:
            task = TASKS[name](content.split(), lengths, options.seed)
            methods = task.trials if options.trials else task.methods
            methods = task.overlaps if options.overlaps else methods
        results = measure(task, methods())
        for found in results["methods"].values() if suffix else ():
            del found["seconds"]  # so that trials need no idle machine
        results |= {"text": options.text.name, "seed": options.seed}
        record.write(options.out / f"{name}{suffix}.json", "cpu", results)
        print(f"\n{name}, {task.MODEL}\n\n{report(results)}\n", flush=True)


if __name__ == "__main__":
    with command.reporting_errors():
        main()
