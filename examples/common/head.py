"""Fits a checkpoint's output layer to a file's classes, keeping what it has learnt."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn


def classes_of(config: Any) -> list[str]:
    """In the order of the head's rows."""
    return [config.id2label[at] for at in range(config.num_labels)]


def _are_unnamed(classes: list[str]) -> bool:
    return all(name == f"LABEL_{at}" for at, name in enumerate(classes))


def meant(classes: list[str], found: Collection[str]) -> dict[str, str]:
    """The class that each of a file's names stands for, by its number or in another case."""
    numbered, given = {str(at): name for at, name in enumerate(classes)}, set(found)
    is_whole = given == numbered.keys() or _are_unnamed(classes)
    if is_whole and given <= numbered.keys() and given.isdisjoint(classes):
        return {name: numbered[name] for name in found}
    spelt = {name.casefold(): name for name in classes if name not in given}
    return {name: name if name in classes else spelt.pop(name.casefold(), name) for name in found}


def keeping(known: list[str], found: list[str]) -> tuple[list[str], int]:
    """The classes to train, and how many at their start are the head's own."""
    if _are_unnamed(known):  # as in a model with no head, so they count only if they line up
        if set(found).isdisjoint(known):
            known = [str(at) for at in range(len(known))]
        if not (set(found) <= set(known) or set(known) <= set(found)):
            known = []
    new = [name for name in meant(known, found).values() if name not in known]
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
