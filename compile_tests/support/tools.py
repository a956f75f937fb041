import contextlib
import os
import pydoc_data.topics
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]


def copy_of_tree(into):
    """The working tree, without what was built in it."""
    ignore = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, into, symlinks=True, ignore=ignore)


def long_text():
    """The language reference, which comes with every Python."""
    topics = pydoc_data.topics.topics
    return " ".join(" ".join(topics[name] for name in ("types", *sorted(topics))).split())


def qkv(batch=2, heads=2, length=20, size=8, **options):
    return [torch.randn(batch, heads, length, size, **options) for _ in range(3)]


@contextlib.contextmanager
def backends_used():
    """Yields a list that, after the block, names the backend of each forward and backward."""
    names, prefix = [], "lfattn::backend::"
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    names += [e.name.removeprefix(prefix) for e in profile.events() if e.name.startswith(prefix)]


class OnEachCall(torch.overrides.TorchFunctionMode):
    """`change` gets the op's arguments by name, and may return some to replace them."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.ops.lfattn.sliding_window.default:
            return function(*args, **kwargs or {})
        given = {x.name: x.default_value for x in function._schema.arguments}
        given |= dict(zip(given, args, strict=False)) | (kwargs or {})
        return function(*(given | (self.change(given) or {})).values())


def traced(model, example):
    """By `torch.jit.trace`, or on releases of torch without it, by its successor."""
    if hasattr(torch.jit, "trace"):
        return torch.jit.trace(model, tuple(example.values()))
    shapes = {name: {1: torch.export.Dim.AUTO} for name in example}
    program = torch.export.export(model, (), example, dynamic_shapes=shapes).module()
    return lambda *inputs: program(**dict(zip(example, inputs, strict=True)))


def start_python(code, *args, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out.strip()


def run_python(code, *args, **environment):
    return output_of(start_python(code, *args, **environment))
