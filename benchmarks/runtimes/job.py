"""What a runtime is asked to do, and what it gives back."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel


@dataclasses.dataclass
class Job:
    model: PreTrainedModel
    chunks: Tensor  # of token ids. They are read one at a time, which on a CPU beats a batch.
    calibration: Tensor
    stem: Path  # of its files

    @functools.cached_property
    def onnx_file(self) -> Path:
        path, example = self.stem.with_suffix(".onnx"), inputs_of(self.chunks[0, :9].repeat(2, 1))
        shapes = {name: {0: "batch", 1: "length"} for name in example}
        # From opset 23, stock's attention is one operator, which ONNX Runtime runs faster.
        options: dict[str, Any] = {"opset_version": 23, "dynamic_shapes": shapes, "verbose": False}
        torch.onnx.export(self.model, (), path, kwargs=example, **options)
        return path


class Ready(NamedTuple):
    hidden_states: Tensor  # (chunks, length, width)
    step: Callable[[], Any]  # reads all chunks again


Engine = Callable[[Job, str], AbstractContextManager[Ready]]  # given a precision


class Unavailable(Exception):
    """Says why a route can't be run here."""


def inputs_of(ids: Tensor) -> dict[str, Tensor]:
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def needs(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise Unavailable(f"needs {error.name}") from None
