"""Keeps each run's outcomes in a file as they come, so that none is made twice."""

import datetime
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import record
from benchmarks.finetuning.study import Job, Setting, Study
from benchmarks.race import progress


class Run(NamedTuple):
    outcomes: list[Any]
    seconds: float  # of training
    machine: dict[str, Any]


class Runs:
    """Several processes may share the file, since each adds whole lines to its end."""

    def __init__(self, study: Study[Any, Any], path: Path) -> None:
        self.study, self.path = study, path
        self._warm: set[str] = set()  # methods

    def get(self, setting: Setting, split: str, seed: int) -> Run:
        documents = self.study.splits[split]
        job = self.study.job(setting, documents, seed)
        key = {"method": setting.method, "split": split, "arguments": " ".join(job.arguments)}
        key["files"] = hashlib.sha256((job.train + job.new).encode()).hexdigest()[:12]
        for kept in map(
            json.loads, self.path.read_bytes().splitlines() if self.path.exists() else ()
        ):
            if key.items() <= kept.items():
                return Run(*(kept[name] for name in Run._fields))

        if split == "test" and setting.method not in self._warm:
            self._warm_up(setting)
        progress(f"{setting.method}, on the {split} split: {key['arguments']}")
        lines, seconds = self.study.run(job)
        run = Run(self.study.outcomes(documents, lines), seconds, record.machine("cpu"))
        when = {"date": datetime.date.today().isoformat()}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab", buffering=0) as file:
            file.write(json.dumps(key | when | run._asdict()).encode() + b"\n")
        return run

    def _warm_up(self, setting: Setting) -> None:
        """The first steps build the kernels, which is no part of the time to train."""
        job = self.study.job(setting, self.study.splits["dev"][:1], 0)
        self.study.run(Job([*job.arguments, "--max-steps", "2"], job.train, job.new))
        self._warm.add(setting.method)
