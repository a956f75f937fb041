"""Does the demo run, on real weights?"""

import re
import sys

import pytest

from examples import long_document


def demo(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["long_document.py", *map(str, arguments)])
    long_document.main()


@pytest.mark.sweep
@pytest.mark.filterwarnings("error::UserWarning")
def test_roberta_reads_twice_its_trained_length(monkeypatch, capsys):
    demo(monkeypatch, "--length", 1024)
    printed = capsys.readouterr().out
    ours, full = (
        float(re.search(rf"\| {label} +\| ([\d.]+)", printed)[1])
        for label in ("lfattn, backend tvm", "full")
    )
    assert ours < 2 < full
    assert "(right)" in printed


def test_unreadable_text_names_the_file_and_the_fix(monkeypatch, tmp_path):
    (tmp_path / "old.txt").write_bytes("café au lait".encode("cp1252"))
    with pytest.raises(SystemExit, match=r"old\.txt can't be read.*--encoding"):
        demo(monkeypatch, "--text", tmp_path / "old.txt")
