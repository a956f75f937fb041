"""What `make gpu-check` has found so far. Each result is printed and written as it comes."""

import collections
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import gpu, gpu_models, record, windowed
from lfattn.core.table import format_table

OK, FAILED, NOT_RUN, UNFINISHED = "ok", "FAILED", "not run", "UNFINISHED"
REPORTS: dict[str, Callable[[Any], str]] = {
    "op": gpu.report,
    "models": gpu_models.report,
    "backend": windowed.report,
}


class Outcome(NamedTuple):
    name: str  # in the summary, those that differ only after a "[" share a row
    status: str
    detail: str = ""
    timing: tuple[str, Any] | None = None  # a key of REPORTS, and a result for it


class Awaited(NamedTuple):
    """What these become if time runs out first."""

    names: list[str]
    status: str


News = Outcome | Awaited


class Ledger:
    def __init__(self, path: Path, device: str) -> None:
        self._path, self._device = path, device
        self._outcomes: dict[str, Outcome] = {}
        self._timings: dict[str, list[Any]] = {part: [] for part in REPORTS}

    def add(self, news: News) -> None:
        if isinstance(news, Awaited):
            for name in news.names:
                self._outcomes.setdefault(name, Outcome(name, news.status, "No time was left."))
        else:
            self._outcomes[news.name] = news
            print(f"{news.status}: {news.name}  {news.detail}".rstrip(), flush=True)
            if news.timing:
                part, result = news.timing
                self._timings[part].append(result)
                print(REPORTS[part]([result]), flush=True)
        others = {x: self._details(x) for x in (FAILED, UNFINISHED, NOT_RUN)}
        results = {OK: sorted(self._details(OK)), **others, **self._timings}
        record.write(self._path, self._device, results)

    @property
    def passed(self) -> bool:
        """An unfinished test may have hung, so it counts against."""
        statuses = {x.status for x in self._outcomes.values()}
        return OK in statuses and not statuses & {FAILED, UNFINISHED}

    def summary(self) -> str:
        tally: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for name, outcome in sorted(self._outcomes.items()):
            label = name.partition("[")[0].removeprefix("test_").replace("_", " ")
            tally[label][outcome.status] += 1
        rows = [
            [label, ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))]
            for label, counts in tally.items()
        ]
        tables = [REPORTS[part](found) for part, found in self._timings.items() if found]
        reasons = {
            f"{x.status}: {x.detail}": None
            for x in self._outcomes.values()
            if x.status in (NOT_RUN, UNFINISHED)
        }
        verdicts = format_table([["check", "result"], *rows])
        return "\n\n".join([*tables, verdicts, *reasons, f"Wrote {self._path}"])

    def _details(self, status: str) -> dict[str, str]:
        return {name: x.detail for name, x in self._outcomes.items() if x.status == status}
