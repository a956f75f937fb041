"""Reads the manual's pages, and runs their code as a reader would."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from compile_tests.support.recipes import WORDS
from compile_tests.support.tools import ROOT, long_text

TEXTS = {
    path.name: path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
# These install or test the project, so they can't run within its tests.
SETTING_UP = ("make ", "pip install ")


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", TEXTS[name], re.DOTALL | re.MULTILINE)


def shell_lines(name):
    return [line for block in blocks(name, "sh") for line in block.replace("\\\n", "").splitlines()]


def write_samples(folder):
    """The files that the pages ask their reader to bring."""
    texts = [f"{word} " * (60 * at + 1) for at, word in enumerate(WORDS)]
    rows = [f"{text},{at % 2}\n" for at, text in enumerate(texts)]
    for name, part in (("train", rows[:12]), ("test", rows[12:]), ("new", rows[:2])):
        (folder / f"{name}.csv").write_text("".join(["text,label\n", *part]))
    for name in ("any.txt", "train.txt"):
        (folder / name).write_text(long_text()[:100_000], encoding="utf-8")
    corpus = (json.dumps({"id": at, "text": text}) + "\n" for at, text in enumerate(texts))
    (folder / "corpus.jsonl").write_text("".join(corpus))


def follow(name, folder, **environment):
    """Runs the page's Python as one program, and then its commands. Returns what they printed."""
    write_samples(folder)
    (folder / "page.py").write_text("".join(blocks(name, "python")), encoding="utf-8")
    commands = [x for x in shell_lines(name) if not x.startswith(SETTING_UP)]
    own = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": f"{ROOT}{os.pathsep}{folder / 'site'}",
        "MPLBACKEND": "agg",
    }
    done = subprocess.run(
        ["bash", "-ec", "\n".join(["python page.py", *commands])],
        cwd=folder,
        env=os.environ | own | {key: str(value) for key, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
