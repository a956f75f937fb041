"""Other processes that take turns with this one: an earlier release, or another runtime."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.race import progress

BASELINE = "ad31d17"  # the first release
ROOT = Path(__file__).parents[1]


@contextlib.contextmanager
def baseline_tree() -> Iterator[Path | None]:
    try:
        command = ["git", "archive", BASELINE, "lfattn", "backends", "kernels"]
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        progress(f"  left out: {BASELINE}, which needs git and this repository's history")
        yield None
        return
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        yield Path(folder)


@contextlib.contextmanager
def worker(script: str, *arguments: object, tree: Path = ROOT) -> Iterator[Callable[..., float]]:
    """Runs a script of this folder on the lfattn in `tree`. It answers each line with a number."""
    path = os.pathsep.join(filter(None, [str(tree), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name(script), *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def ask(question: object = None) -> float:
            assert process.stdin and process.stdout
            print(json.dumps(question), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise RuntimeError(f"{script} failed, as printed above.")
            return float(answer)

        yield ask
