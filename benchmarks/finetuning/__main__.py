"""Fine-tune a small encoder, patched and stock. The second command needs an idle machine.

python -m benchmarks.finetuning data --trials   # each method's learning rate, on the dev split
python -m benchmarks.finetuning data            # the best one's scores, on the test split
"""

import argparse
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
import transformers

from benchmarks import gaps, record, sets
from benchmarks.finetuning.books import Books
from benchmarks.finetuning.papers import Papers
from benchmarks.finetuning.reviews import Reviews
from benchmarks.finetuning.study import METHODS, PATCHED, Study
from benchmarks.race import progress
from examples.common import command
from lfattn.core.table import format_table

STUDIES: dict[str, type[Study[Any, Any]]] = {
    "reviews": Reviews,
    "covid-qa": Papers,
    "litbank": Books,
}
Results = dict[str, dict[str, Any]]  # for each method


def trials(study: Study[Any, Any], seed: int, more: Sequence[str]) -> Results:
    """The first score on the dev split, at each learning rate."""
    found: Results = {method: {} for method in METHODS}
    for rate in study.RATES:
        for method in METHODS:
            score, *_ = study.scores(study.run(method, "dev", rate, seed, more)[0]).values()
            found[method][str(rate)] = score
            progress(f"{method}, at {rate}: {score:.1%}")
    return found


def finals(
    study: Study[Any, Any], tried: Results, seeds: Sequence[int], more: Sequence[str]
) -> Results:
    """The methods take turns, so that a slow spell of the machine falls on all of them."""
    rates = {method: float(max(x, key=x.__getitem__)) for method, x in tried.items()}
    study.run(PATCHED, "dev", 0.0, 0, [*more, "--max-steps", "1"])  # builds the kernels
    runs: dict[str, list[tuple[list[Any], float]]] = {method: [] for method in METHODS}
    for seed in seeds:
        for method in METHODS:
            progress(f"{method}, seed {seed}")
            runs[method].append(study.run(method, "test", rates[method], seed, more))
    outcomes = {method: [x for x, _ in own] for method, own in runs.items()}
    return {
        method: {"rate": rates[method], "seconds": statistics.fmean(x for _, x in runs[method])}
        | {"scores": compared(study, outcomes[method], outcomes[PATCHED])}
        for method in METHODS
    }


def compared(study: Study[Any, Any], own: list[list[Any]], patched: list[list[Any]]) -> Results:
    """Each score's mean over the seeds, and the patched model's lead, by resampling documents."""

    def mean(seeds: list[list[Any]], name: str, sample: Sequence[int]) -> float:
        return statistics.fmean(study.scores([x[at] for at in sample])[name] for x in seeds)

    def one(name: str) -> dict[str, Any]:
        each = [study.scores(x)[name] for x in own]
        lead = gaps.interval(lambda x: mean(patched, name, x) - mean(own, name, x), len(own[0]))
        return {"mean": statistics.fmean(each), "seeds": each} | ({} if own is patched else lead)

    return {name: one(name) for name in study.scores(own[0])}


def report(found: Results) -> str:
    def cell(x: dict[str, Any]) -> str:
        lead = f" ({x['gap from']:+.1f} to {x['gap to']:+.1f})" if "gap to" in x else ""
        return f"{100 * x['mean']:.1f}{lead}"

    rows = [["% (the patched model's lead)", *found]]
    for name in found[PATCHED]["scores"]:
        rows.append([name, *(cell(x["scores"][name]) for x in found.values())])
    rows.append(["learning rate", *(f"{x['rate']:g}" for x in found.values())])
    rows.append(["training", *(f"{x['seconds']:.0f} s" for x in found.values())])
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
    parser.add_argument("--trials", action="store_true", help="choose the learning rates")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="trials use the first")
    parser.add_argument("--model", help="a name or a folder (default: each task's own)")
    parser.add_argument("--out", type=Path, default=record.DATA / "finetuning", help="for the data")
    options, more = parser.parse_known_args(arguments)
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    paths = {name: sets.find(options.folder, *STUDIES[name].SET) for name in options.tasks}
    for name, path in paths.items():
        study, chosen = STUDIES[name](path, options.model), options.out / f"{name}-trials.json"
        setting: dict[str, Any] = {
            "model": study.model,
            "options": {x: " ".join([*study.arguments(x), *more]) for x in METHODS},
            "documents": {split: len(x) for split, x in study.splits.items()},
        }
        if options.trials:
            found = trials(study, options.seeds[0], more)
            record.write(chosen, "cpu", setting | {"seed": options.seeds[0], "methods": found})
            rows = [[x, *(f"{100 * y:.1f}" for y in own.values())] for x, own in found.items()]
            table = format_table([["learning rate", *map(str, study.RATES)], *rows])
        else:
            tried = json.loads(chosen.read_text())["results"] if chosen.exists() else {}
            if any(tried.get(key) != value for key, value in setting.items()):
                raise ValueError(f"{chosen} has no trials of {setting}. Run with --trials first.")
            found = finals(study, tried["methods"], options.seeds, more)
            results = setting | {"seeds": options.seeds, "methods": found}
            record.write(options.out / f"{name}.json", "cpu", results)
            table = report(found)
        print(f"\n{name}, {study.model}\n\n{table}\n", flush=True)


if __name__ == "__main__":
    with command.reporting_errors():
        main()
