"""Fine-tune an encoder on cut documents, on chunks, and patched.

It chooses each method's options on the development split, and then scores the test split, which
needs an idle machine. Each run is kept in --out, so the same command goes on where it stopped.
"""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
import transformers

from benchmarks import gaps, record, sets
from benchmarks.finetuning import search
from benchmarks.finetuning.books import Books
from benchmarks.finetuning.papers import Papers
from benchmarks.finetuning.reviews import Reviews
from benchmarks.finetuning.runs import Run, Runs
from benchmarks.finetuning.study import METHODS, PATCHED, Setting, Study, as_arguments
from examples.common import command
from lfattn.core.table import format_table

STUDIES: dict[str, type[Study[Any, Any]]] = {
    "reviews": Reviews,
    "covid-qa": Papers,
    "litbank": Books,
}


def choose(runs: Runs, method: str, seed: int) -> Setting:
    study = runs.study
    setting, trials = search.best(
        Setting(method, study.START[method]),
        study.CHANGES[method],
        lambda x: runs.get(x, "dev", seed).outcomes,
        lambda x: next(iter(study.scores(x).values())),
    )
    rows = [
        [" ".join(as_arguments(x.change)), f"{100 * x.score:.1f}", "yes" if x.is_kept else "no"]
        for x in trials
    ]
    print(format_table([[method, "%", "kept"], *rows]), end="\n\n", flush=True)
    return setting


def finals(runs: Runs, settings: Sequence[Setting], seeds: Sequence[int]) -> dict[str, list[Run]]:
    """The methods take turns, so that a slow spell of the machine falls on all of them."""
    found: dict[str, list[Run]] = {x.method: [] for x in settings}
    for seed in seeds:
        for setting in settings:
            found[setting.method].append(runs.get(setting, "test", seed))
    return found


def lead(
    study: Study[Any, Any], name: str, patched: Sequence[Run], other: Sequence[Run]
) -> dict[str, float]:
    """The interval comes from resampling the documents, and each method's seeds."""

    def mean(runs: Sequence[Run], seeds: Sequence[int], documents: Sequence[int]) -> float:
        samples = ([runs[seed].outcomes[at] for at in documents] for seed in seeds)
        return statistics.fmean(study.scores(x)[name] for x in samples)

    def gap(documents: Sequence[int], ours: Sequence[int], theirs: Sequence[int]) -> float:
        return mean(patched, ours, documents) - mean(other, theirs, documents)

    return gaps.interval(gap, len(other[0].outcomes), len(patched), len(other))


def report(study: Study[Any, Any], found: dict[str, list[Run]]) -> str:
    def cell(name: str, method: str) -> str:
        mean = statistics.fmean(study.scores(x.outcomes)[name] for x in found[method])
        if method == PATCHED:
            return f"{100 * mean:.1f}"
        low, high = lead(study, name, found[PATCHED], found[method]).values()
        return f"{100 * mean:.1f} ({low:+.1f} to {high:+.1f})"

    rows = [["% (the patched model's lead)", *found]]
    for name in study.scores(found[PATCHED][0].outcomes):
        rows.append([name, *(cell(name, method) for method in found)])
    seconds = (statistics.fmean(x.seconds for x in own) for own in found.values())
    return format_table([*rows, ["training", *(f"{x:.0f} s" for x in seconds)]])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.finetuning",
        description=__doc__,
        epilog="Other options go to the recipes, such as --num-train-epochs.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("folder", type=Path, help="with the sets that docs/results.md lists")
    parser.add_argument("--tasks", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument(
        "--trials", nargs="*", choices=METHODS, help="only choose the options, of these methods"
    )
    parser.add_argument(
        "--seeds", nargs="+", type=int, default=[0, 1, 2], help="trials use the first"
    )
    parser.add_argument("--model", help="a name or a folder (default: each task's own)")
    parser.add_argument("--out", type=Path, default=record.DATA / "finetuning", help="for the runs")
    options, more = parser.parse_known_args(arguments)
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    paths = {name: sets.find(options.folder, *STUDIES[name].SET) for name in options.tasks}
    for name, path in paths.items():
        study = STUDIES[name](path, options.model, more)
        runs = Runs(study, options.out / f"{name}.jsonl")
        sizes = ", ".join(f"{len(x)} {split}" for split, x in study.splits.items())
        print(f"\n{name}, {study.model}. Documents: {sizes}\n", flush=True)
        settings = [choose(runs, x, options.seeds[0]) for x in options.trials or METHODS]
        if options.trials is None:
            print(report(study, finals(runs, settings, options.seeds)), flush=True)


if __name__ == "__main__":
    with command.reporting_errors():
        main()
