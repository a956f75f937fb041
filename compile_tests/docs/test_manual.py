"""Do the manual's commands parse, and does it quote the code rightly?"""

import argparse
import ast
import importlib
import importlib.util
import re
import shlex

import pytest
import torch

import lfattn
from benchmarks.finetuning import __main__ as finetuning
from compile_tests.docs.manual import TEXTS, shell_lines
from compile_tests.support.tools import ROOT
from examples.common import command
from lfattn.tools import cli

OTHERS_ERRORS = (
    "is not supported|LOAD REPORT|KeyError|valid JSON|size of tensor|Token indices|at dim"
    "|too many dimensions|No module|Cxx"
)


def commands():
    """In the text, and those in blocks that test_code.py can't run."""
    for name, text in TEXTS.items():
        yield from re.findall(r"`((?:make|lfattn|python -m) [a-z][^`]*)`", text)
        yield from (x for x in shell_lines(name) if x.startswith("make "))


class Parsed(Exception):
    pass


@pytest.mark.parametrize("line", sorted(set(commands())))
def test_the_command_parses(line, monkeypatch, tmp_path):
    def then_stop(parse):
        def stop(*arguments, **options):
            parse(*arguments, **options)
            raise Parsed

        return stop

    def nothing_left_over(*arguments, parse=argparse.ArgumentParser.parse_known_args):
        assert not parse(*arguments)[1]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "parse", then_stop(command.parse))
    parser = argparse.ArgumentParser
    monkeypatch.setattr(parser, "parse_args", then_stop(parser.parse_args))
    match shlex.split(line, comments=True):
        case ["make", target, *_]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case ["lfattn", name]:
            assert name in cli.COMMANDS
        case ["lfattn", *arguments]:
            with pytest.raises(Parsed):
                cli.main(arguments)
        case ["python", "-m", "benchmarks.finetuning", *arguments]:
            monkeypatch.setattr(parser, "parse_known_args", then_stop(nothing_left_over))
            with pytest.raises(Parsed):
                finetuning.main(arguments)
        case ["python", "-m", module]:
            assert importlib.util.find_spec(module)
        case ["python", "-m", module, *arguments]:
            is_package = importlib.util.find_spec(module).submodule_search_locations
            with pytest.raises(Parsed):
                importlib.import_module(module + ".__main__" * bool(is_package)).main(arguments)


def test_the_readme_and_the_sidebar_list_the_same_pages():
    listed = re.findall(r"\| \[.*?\]\((\S+)\.md\) \|", TEXTS["README.md"])
    assert listed == re.findall(r"file: (\S+)", (ROOT / "docs" / "toc.yml").read_text())


def test_troubleshooting_quotes_todays_messages():
    files = [x for name in ("lfattn", "backends", "kernels") for x in (ROOT / name).rglob("*.py")]
    nodes = (x for path in files for x in ast.walk(ast.parse(path.read_bytes())))
    messages = "\n".join(str(x.value) for x in nodes if isinstance(x, ast.Constant))
    errors, _ = TEXTS["troubleshooting.md"].split("## No error")
    quoted = re.findall(r"^### (.*)", errors, re.MULTILINE)
    ours = [x for x in quoted if not re.search(OTHERS_ERRORS, x)]
    assert len(ours) > 10
    assert [x for heading in ours for x in heading.split(" … ") if x not in messages] == []


def test_the_schema_is_the_documented_one():
    assert str(torch.ops.lfattn.sliding_window.default._schema) in " ".join(TEXTS["op.md"].split())


def test_a_drawn_pattern_is_what_the_op_attends_to():
    from matplotlib.figure import Figure

    is_global, real = torch.arange(12) == 2, torch.arange(12) < 11
    options = {"dilation": [1, 3], "causal": True}
    masks = {"global_attention_mask": is_global[None], "attention_mask": real[None]}
    ax = lfattn.plot_pattern(12, 4, **options, **masks, head=1, ax=Figure().subplots())
    drawn = torch.as_tensor(ax.images[0].get_array().data)
    zeros, one_hot = torch.zeros(1, 2, 12, 1), torch.eye(12).expand(1, 2, 12, 12)
    weights = lfattn.sliding_window(zeros, zeros, one_hot, 4, **options, **masks)
    assert torch.equal(drawn > 0, weights[0, 1] > 0)
    assert drawn[9].tolist() == [0, 0, 2, 1, 0, 0, 1, 0, 0, 1, 0, 0]
    with pytest.raises(ValueError, match="length must be from 1 to 4096"):
        lfattn.plot_pattern(10**6, 4)
    with pytest.raises(ValueError, match="dilation must be at least 1"):
        lfattn.plot_pattern(12, 4, dilation=[1, 0])
    with pytest.raises(ValueError, match="global_attention_mask must have shape"):
        lfattn.plot_pattern(12, 4, global_attention_mask=[0, 5])
