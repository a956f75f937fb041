"""Another process that takes turns with this one, such as a runtime whose memory is measured."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]


@contextlib.contextmanager
def worker(script: str, *arguments: object) -> Iterator[Callable[..., float]]:
    """Runs a script of this folder. It answers each line with a number."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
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
