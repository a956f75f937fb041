"""Does the manual's code run, do its commands parse, and do its links lead somewhere?"""

import argparse
import importlib
import importlib.util
import re
import shlex
import subprocess
import sys

import pytest
import torch

import lfattn
from benchmarks.finetuning import __main__ as finetuning
from compile_tests.support.tools import ROOT, run_python
from examples.common import command
from lfattn.tools import cli

PAGES = {
    path.name: path
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}
TEXTS = {name: path.read_text() for name, path in PAGES.items()}
TUTORIAL = "fine-tuning.md"  # whose code needs files: test_tutorial.py runs it


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.mark.sweep_after_first
@pytest.mark.parametrize(
    "name", [x for x, text in TEXTS.items() if blocks(text, "python") and x != TUTORIAL]
)
def test_the_code_runs(name, tmp_path):
    code = "import os, sys; os.chdir(sys.argv[1])\n" + "".join(blocks(TEXTS[name], "python"))
    if "torchao" in code:  # For this page alone: transformers imports it wherever it is installed.
        pip = (sys.executable, "-m", "pip", "install", "--quiet", "--no-deps")
        subprocess.run([*pip, "--target", tmp_path / "site", "torchao==0.18.0"], check=True)
        code = f"import sys; sys.path.append({str(tmp_path / 'site')!r})\n{code}"
    assert run_python(code + "print('done')", tmp_path, MPLBACKEND="agg").endswith("done")


def commands():
    for text in TEXTS.values():
        yield from re.findall(r"`((?:make|lfattn) [a-z][^`]*)`", text)
        for block in blocks(text, "sh"):
            yield from block.replace("\\\n", "").splitlines()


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
        case ["python", "-m", module, *arguments] | ["torchrun", _, "-m", module, *arguments]:
            is_package = importlib.util.find_spec(module).submodule_search_locations
            with pytest.raises(Parsed):
                importlib.import_module(module + ".__main__" * bool(is_package)).main(arguments)
        case _:
            assert line.startswith("export LFATTN_")


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for target, anchor in re.findall(r"\]\(([^)#]+)(?:#([^)]+))?\)", TEXTS[name]):
        path = PAGES[name].parent / target
        assert path.exists()
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in path.read_text().lower()
    assert name == "README.md" or f"({PAGES[name].relative_to(ROOT)})" in TEXTS["README.md"]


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
