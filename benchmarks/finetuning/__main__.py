"""Fine-tune an encoder on cut documents, on chunks, and patched.

It chooses each method's options on the development split, and then scores the test split, which
needs an idle machine. Each run is kept in --out, so the same command goes on where it stopped.
After a change to the code, name a new folder.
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
TRIAL_SEED = 0  # not one of the test's, or a choice that was lucky with it would be so again


def choose(runs: Runs, method: str) -> Setting:
    study = runs.study
    setting, trials = search.best(
        Setting(method, study.START[method]),
        study.CHANGES[method],
        lambda x: runs.get(x, "dev", TRIAL_SEED).outcomes,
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
) -> tuple[float, float]:
    """Its 95% interval in points, over both documents and seeds."""

    def by_seed(runs: Sequence[Run], sample: Sequence[int]) -> list[float]:
        return [study.scores([run.outcomes[at] for at in sample])[name] for run in runs]

    def gap(sample: Sequence[int]) -> float:
        return statistics.fmean(by_seed(patched, sample)) - statistics.fmean(by_seed(other, sample))

    whole = range(len(other[0].outcomes))
    error = gaps.standard_error(gap, len(whole))
    margin = gaps.margin(error, by_seed(patched, whole), by_seed(other, whole))
    return 100 * (gap(whole) - margin), 100 * (gap(whole) + margin)


def report(study: Study[Any, Any], found: dict[str, list[Run]]) -> str:
    def cell(name: str, method: str) -> str:
        mean = statistics.fmean(study.scores(x.outcomes)[name] for x in found[method])
        if method == PATCHED:
            return f"{100 * mean:.1f}"
        low, high = lead(study, name, found[PATCHED], found[method])
        return f"{100 * mean:.1f} ({low:+.1f} to {high:+.1f})"

    rows = [["% (the patched model's lead)", *found]]
    for name in study.scores(found[PATCHED][0].outcomes):
        rows.append([name, *(cell(name, method) for method in found)])
    # A seed's times compare only if all of its runs were on one kind of machine.
    rounds = [
        x for x in zip(*found.values(), strict=True) if all(y.machine == x[0].machine for y in x)
    ]
    if seconds := [statistics.fmean(x.seconds for x in own) for own in zip(*rounds, strict=True)]:
        rows.append([f"training, in {len(rounds)} rounds", *(f"{x:.0f} s" for x in seconds)])
    return format_table(rows)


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
        "--seeds", nargs="+", type=int, default=[1, 2, 3], help="for the test split"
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
        settings = [choose(runs, x) for x in options.trials or METHODS]
        if options.trials is None:
            print(report(study, finals(runs, settings, options.seeds)), flush=True)


if __name__ == "__main__":
    with command.reporting_errors():
        main()
