"""Does `make docs` fail on what it should? `.ci/run` builds the site itself."""

import subprocess
import sys
from pathlib import Path

import pytest

from compile_tests.support.tools import copy_of_tree

FAULTS = {
    "docs/op.md": ("(patterns.png)", "(patterns.png) [a](nowhere.md) [b](tasks.md#no-heading)"),
    "docs/api.md": (".. autofunction:: lfattn.unpatch\n", ""),
    "lfattn/ops/functional.py": ("softcap: replace", "replace"),
    "lfattn/core/errors.py": ('"""A release of', 'about = """A release of'),
}


@pytest.mark.sweep
def test_broken_links_and_undocumented_names(tmp_path):
    source = copy_of_tree(tmp_path / "source")
    for name, (right, wrong) in FAULTS.items():
        (source / name).write_text((source / name).read_text().replace(right, wrong))
    make = ["make", "docs", f"BIN={Path(sys.executable).parent}", "-o", ".venv/tools-installed"]
    done = subprocess.run(make, cwd=source, capture_output=True, text=True)
    assert done.returncode != 0
    for fault in (
        "nowhere",
        "no-heading",
        "lacks lfattn.unpatch",
        "doesn't describe softcap",
        "DependencyError has no docstring",
    ):
        assert fault in done.stderr
