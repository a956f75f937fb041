"""Reads and copies weights that Accelerate may hold elsewhere, with a hook to fetch them."""

import contextlib
import copy
from collections.abc import Iterator
from typing import TypeVar

from torch import nn

from lfattn.hf.surgery.subclass import device_hooks, unhook

_Module = TypeVar("_Module", bound=nn.Module)


@contextlib.contextmanager
def loaded(module: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for part in module.modules():
            if device_hooks(part):
                from accelerate.utils import align_module_device

                stack.enter_context(align_module_device(part))
        yield


def keep_resident(module: nn.Module) -> None:
    """Its weights were replaced, so the hook must not fetch the old ones."""
    for hook in device_hooks(module).values():
        for each in getattr(hook, "hooks", [hook]):
            if getattr(each, "offload", False):
                each.offload = False


def resident_copy(module: _Module) -> _Module:
    with loaded(module):
        twin = copy.deepcopy(module, hooks_in(module))
    for part in twin.modules():
        unhook(part)
    return twin


def hooks_in(module: nn.Module) -> dict[int, object]:
    """A memo for `deepcopy`: a hook refers to all the offloaded weights."""
    return {id(x): x for part in module.modules() for x in device_hooks(part).values()}
