"""Score real models on long documents, stock and patched. Run it on an otherwise idle machine.

python -m benchmarks.quality data   # the labelled sets, in a folder: see docs/results.md
python -m benchmarks.quality any.txt --tasks qa reranking   # can it reach a planted fact?
"""

import argparse
import functools
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import record, sets
from benchmarks.quality.covid_qa import Papers, Passages, Search
from benchmarks.quality.labelled import Labelled
from benchmarks.quality.masked_lm import MaskedLM
from benchmarks.quality.reading import Reading
from benchmarks.quality.reranking import Reranking
from benchmarks.quality.retrieval import Retrieval
from benchmarks.quality.sentiment import Sentiment, ZeroShot
from benchmarks.quality.summaries import Summaries
from benchmarks.quality.tagging import Tagging
from benchmarks.quality.task import LONGEST, Method, Task
from benchmarks.quality.wikigold import Wikigold
from benchmarks.race import progress
from examples.common import command, text
from lfattn.core.table import format_table

# These make their own items from any running text.
TASKS: dict[str, type[Task[Any]]] = {
    "reranking": Reranking,
    "qa": Reading,
    "ner": Tagging,
    "retrieval": Retrieval,
    "masked-lm": MaskedLM,
}
LABELLED: dict[str, type[Labelled[Any]]] = {
    "wikigold": Wikigold,
    "covid-qa": Papers,
    "covid-reranking": Passages,
    "covid-retrieval": Search,
    "reviews": Sentiment,
    "zero-shot": ZeroShot,
    "summaries": Summaries,
}
ITEMS = "400x40 800x30 1600x20 4096x10"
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
        others = (x.get(key, "") for key in details)
        cells = (f"{one:.1f}" if isinstance(one, float) else str(one) for one in others)
        rows.append([name, *(f"{100 * x[group]:.1f}" for group in groups), seconds, *cells])
    return format_table(rows)


def lengths_of(given: str) -> list[int]:
    length, _, count = given.partition("x")
    if not (length.isdecimal() and count.isdecimal() and int(length) >= _SHORTEST and int(count)):
        raise argparse.ArgumentTypeError(
            f"{given!r} is not like 800x30, with {_SHORTEST} tokens or more"
        )
    return [int(length)] * int(count)


def _file_for(name: str, options: argparse.Namespace) -> Path:
    if not options.data.is_dir():
        return Path(options.data)
    if name in LABELLED:
        return sets.find(options.data, *LABELLED[name].SET)
    return sets.find(options.data, sets.WIKITEXT[options.trials is not None])


def _task(
    name: str, path: Path, options: argparse.Namespace, read: Callable[[Path, str | None], str]
) -> Task[Any]:
    items = LABELLED[name].ITEMS if name in LABELLED else ITEMS
    lengths = sorted(x for run in options.items or map(lengths_of, items.split()) for x in run)
    if name in LABELLED:
        return LABELLED[name](path, options.encoding, lengths, options.seed, bool(options.trials))
    return TASKS[name](read(path, options.encoding).split(), lengths, options.seed)


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.quality",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("data", type=Path, help="the sets' folder, or one task's file")
    parser.add_argument(
        "--tasks",
        nargs="+",
        choices=[*LABELLED, *TASKS],
        help=f"default: the first {len(LABELLED)} for a folder, and the others for a file",
    )
    parser.add_argument(
        "--items", nargs="+", type=lengths_of, help="TOKENSxCOUNT (default: each task's own)"
    )
    parser.add_argument(
        "--trials",
        choices=("periods", "windows", "overlaps"),
        help="compare the candidates for a default, on the development split",
    )
    parser.add_argument("--bfloat16", action="store_true", help="faster on a CPU that has it")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=record.DATA / "quality", help="for the data")
    text.declare(parser)
    options = parser.parse_args(arguments)
    if not options.data.exists():
        raise ValueError(f"There is no {options.data}. docs/results.md says where to get the sets.")
    names = options.tasks or list(LABELLED if options.data.is_dir() else TASKS)
    if any(run[0] > LONGEST for run in options.items or ()) and set(names) & set(TASKS):
        parser.error(f"--items goes up to {LONGEST} tokens, except on a labelled set")
    paths = {name: _file_for(name, options) for name in names}
    suffix = f"-{options.trials}" if options.trials else ""
    transformers.logging.set_verbosity_error()
    read = functools.cache(text.read_text)  # a pipe can be read only once
    for name, path in paths.items():
        progress(name)
        task = _task(name, path, options, read)
        with torch.autocast("cpu", enabled=options.bfloat16):
            results = measure(task, getattr(task, options.trials or "methods")())
        for found in results["methods"].values() if suffix else ():
            del found["seconds"]  # so that trials need no idle machine
        results |= {"text": path.name, "seed": options.seed, "bfloat16": options.bfloat16}
        record.write(options.out / f"{name}{suffix}.json", "cpu", results)
        print(f"\n{name}, {task.MODEL}\n\n{report(results)}\n", flush=True)


if __name__ == "__main__":
    with command.reporting_errors():
        main()
