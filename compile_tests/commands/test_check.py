"""Does `lfattn check` tell a right backend from a wrong one?"""

import re

import pytest
import torch

from lfattn.backends import chunks
from lfattn.tools.cli import main
from lfattn.tools.commands import check
from lfattn.tools.selftest import TOLERANCE, Case, Sample, compare, errors


def test_reports_each_backend(capsys):
    main(["check", "--device", "cpu"])
    printed = capsys.readouterr().out
    assert re.search(r"\| tvm +\| ok.*\| ok", printed)
    assert re.search(r"\| triton +\| not available", printed)
    assert "needs a GPU" in printed


@pytest.mark.sweep
def test_catches_a_wrong_backend(monkeypatch, capsys):
    right = chunks.forward
    monkeypatch.setattr(chunks, "forward", lambda call: right(call._replace(scale=0.1)))
    with pytest.raises(SystemExit, match="A backend failed"):
        main(["check", "--device", "cpu"])
    assert re.search(r"\| chunks +\| WRONG", capsys.readouterr().out)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_bias_gradient_that_is_three_percent_off_is_wrong(dtype):
    sample = Sample(Case(300, (20, 20), batch=3, bias_reach=40, dtype=dtype))
    found = sample.run("chunks")
    compare(sample, found)
    found["bias's gradient"] *= 1.03
    with pytest.raises(AssertionError, match="bias's gradient"):
        compare(sample, found)


def test_allows_for_the_rounded_output_as_the_tests_do(monkeypatch, capsys):
    """A bias of one column has no gradient, so all that is left comes from that rounding."""
    case = Case(300, (1, 1), bias_reach=0, dtype=torch.bfloat16)
    sample = Sample(case)
    assert max(errors(sample.run("chunks"), sample.reference()).values()) > TOLERANCE[case.dtype]
    monkeypatch.setattr(check, "CASES", {"cancelling": case})
    monkeypatch.setattr(check.selection, "NAMES", ("chunks",))
    main(["check", "--device", "cpu"])
    assert re.search(r"\| chunks +\| ok", capsys.readouterr().out)


def test_an_unusable_device():
    with pytest.raises(SystemExit, match="--device gpu can't be used"):
        main(["check", "--device", "gpu"])
