"""Finds the models to patch, given a module that is one, holds some, or lies within one."""

import contextlib
import gc
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel

from lfattn.core.errors import UnsupportedModelError
from lfattn.hf.limits.holders import wrappers_around
from lfattn.hf.patching.target import Target, sides
from lfattn.hf.state.family import FAMILIES, TEXT
from lfattn.hf.state.patched import patched_encoders, state_of


class Encoder(NamedTuple):
    target: Target
    task_models: list[PreTrainedModel]  # the others that share it
    wrappers: list[nn.Module]  # those that tokenize for it


def encoders_in(model: nn.Module) -> list[Encoder]:
    found, outermost = targets(model), wrappers_of(model)
    return [Encoder(x, others, wrappers_around(x.encoder, outermost)) for x, others in found]


def targets(model: nn.Module) -> list[tuple[Target, list[PreTrainedModel]]]:
    """One for each encoder, with the other task models that share it."""
    found: dict[nn.Module, tuple[Target, list[PreTrainedModel]]] = {}
    task_models = (x for inner in _outermost(model) for x in _task_models_of(inner))
    for task_model in dict.fromkeys(task_models):
        target = Target(task_model)
        if target.encoder in found:
            found[target.encoder][1].append(task_model)
        else:
            found[target.encoder] = target, []
    if not found:
        raise UnsupportedModelError(
            f"lfattn can't patch this {type(model).__name__}: it holds no transformers model, "
            "and no nn.TransformerEncoderLayer. Call lfattn.sliding_window in its attention."
        )
    return list(found.values())


def patched_targets(module: nn.Module, path: str = "") -> Iterator[tuple[str, Target]]:
    """The outermost models that each hold one patched encoder, by their names in `module`."""
    if not (encoders := patched_encoders(module)):
        return
    if isinstance(module, PreTrainedModel):
        with contextlib.suppress(UnsupportedModelError if state_of(module) is None else ()):  # type: ignore[arg-type]
            target = Target(module)
            if [target.encoder] == encoders:
                yield path, target
                return
    if state_of(module) is not None:
        raise ValueError(
            f"This {type(module).__name__} was patched as part of another model, or has gained "
            "other attention since. Call lfattn.patch on the whole model again."
        )
    for name, child in module.named_modules(remove_duplicate=False):
        if name and "." not in name:  # `named_children` would name a shared one only once
            yield from patched_targets(child, f"{path}.{name}".lstrip("."))


def _outermost(module: nn.Module) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)


def holders_of(*modules: nn.Module, within: nn.Module | None = None) -> list[nn.Module]:
    """Modules don't know their parents, so only the garbage collector can find them.

    It can't after `gc.freeze()`. Those `within` the module that the caller gave us need no search.
    """
    candidates = [] if within is None else list(within.modules())
    # The search is slow, and a module that no dictionary refers to is no module's child.
    if any(isinstance(x, dict) for x in gc.get_referrers(*modules)):
        candidates += [x for x in gc.get_objects() if issubclass(type(x), nn.Module)]
    holders: dict[int, nn.Module] = {}
    wanted = set(map(id, modules))
    for x in candidates:
        with contextlib.suppress(AttributeError):  # of one that is still being built
            holders |= {id(x): x for child in nn.Module.children(x) if id(child) in wanted}
    return list(holders.values())


def wrappers_of(module: nn.Module) -> list[nn.Module]:
    """The outermost modules that hold it, or else itself."""
    return [x for holder in holders_of(module) for x in wrappers_of(holder)] or [module]


def _task_models_of(model: PreTrainedModel) -> list[PreTrainedModel]:
    """The outermost models that this one is the only encoder of, or else itself.

    They share its config, and must take its keywords.
    """
    if model.base_model is not model:
        return [model]
    found = []
    for other in holders_of(model):
        if isinstance(other, PreTrainedModel):
            held = [x for x in other.children() if isinstance(x, PreTrainedModel)]
            within = FAMILIES.get(other.config.model_type, TEXT).within
            part = getattr(other, within, None) if within else sides(other)[0]
            alone = held == [model] and other.config.model_type == model.config.model_type
            if alone or part is model:
                found += _task_models_of(other)
    return found or [model]
