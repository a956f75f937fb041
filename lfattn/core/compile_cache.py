"""Keeps torch's disk caches from serving graphs that were traced from other source of lfattn.

Their keys hold an op's name, but not its backward formula, batching rule or output strides.
"""

import hashlib
from pathlib import Path

import torch

from lfattn.core import torch_private

# Backends run inside the op, and what Dynamo traces of a model is in the key already.
_TRACED = ("core", "ops")


def _digest(package: Path) -> str:
    files = sorted(file for folder in _TRACED for file in (package / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


# Read now: by the time of a compile, an upgrade may have replaced the files that are running.
_SOURCE = _digest(Path(__file__).parents[1])


def add_source_to_key() -> None:
    """For each trace of an op, since torch keeps its settings for each thread apart."""
    config = torch_private.inductor_config
    versions = getattr(config, "unsafe_marked_cacheable_functions", None)
    if versions is None:
        if _SOURCE not in torch.compiler.config.cache_key_tag:
            torch.compiler.config.cache_key_tag += _SOURCE
    elif versions.get("lfattn") != _SOURCE:
        config.unsafe_marked_cacheable_functions = {**versions, "lfattn": _SOURCE}
