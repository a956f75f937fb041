"""Puts modules back as they were if a change to them fails, as when memory runs out."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from lfattn.hf.surgery.offload import device_hooks


@contextlib.contextmanager
def all_or_nothing(models: Iterable[nn.Module], *others: object) -> Iterator[None]:
    """Copies no tensor, since a patch replaces tensors and writes into none."""
    modules = [module for model in models for module in model.modules()]
    hooks = [hook for module in modules for hook in device_hooks(module)]
    adapters = [x for module in modules for x in vars(module).get("peft_config", {}).values()]
    tables: list[dict[Any, Any]] = [vars(x) for x in (*modules, *hooks, *adapters, *others)]
    for value in [x for module in modules for x in vars(module).values()]:
        if isinstance(value, dict | PreTrainedConfig):
            tables.append(value if isinstance(value, dict) else vars(value))
    classes, contents = [type(x) for x in modules], [dict(x) for x in tables]
    try:
        yield
    except BaseException:
        for module, cls in zip(modules, classes, strict=True):
            module.__class__ = cls
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)
        raise
