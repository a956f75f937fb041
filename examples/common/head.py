"""Fits a checkpoint's output layer to a file's classes, keeping what it has learnt."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn


def classes_of(config: Any, found: Sequence[str] = ()) -> list[str]:
    """The head's classes in the order of its rows, as a file that has `found` calls them.

    It may give the rows' numbers, or write the model's POSITIVE as positive.
    """
    names = [re.sub(r"^LABEL_(?=\d+$)", "", config.id2label[at]) for at in range(config.num_labels)]
    numbers = [str(at) for at in range(len(names))]
    if set(found) == set(numbers) and set(found).isdisjoint(names):
        return numbers
    respelt = {name.casefold(): name for name in found if name not in names}
    return [name if name in found else respelt.pop(name.casefold(), name) for name in names]


def keeping(known: list[str], found: list[str]) -> tuple[list[str], int]:
    """The classes to train, and how many at their start are the head's own."""
    new = [name for name in found if name not in known]
    return (found, 0) if new == found else (known + new, len(known))


def fit(model: Any, classes: list[str], kept: int) -> None:
    """Gives the output layer a row for each class. Those after the first `kept` start anew."""
    if kept < len(classes):
        layers = [x for x in model.modules() if isinstance(x, nn.Linear)]
        layer = [x for x in layers if x.out_features == model.config.num_labels][-1]
        spread = getattr(model.config, "initializer_range", 0.02)
        for name, old in list(layer.named_parameters()):
            new = old.new_zeros(len(classes) - kept, *old.shape[1:])
            if name == "weight":
                new.normal_(std=spread)
            setattr(layer, name, nn.Parameter(torch.cat([old.detach()[:kept], new])))
        layer.out_features = model.num_labels = len(classes)
    model.config.id2label = dict(enumerate(classes))
    model.config.label2id = {name: at for at, name in enumerate(classes)}
