"""Reads and copies weights that Accelerate may hold elsewhere, with a hook to fetch them."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn

from lfattn.hf.transformers_private import DEVICE_HOOK, HOOKED_FORWARD

_Module = TypeVar("_Module", bound=nn.Module)


def device_hooks(module: nn.Module) -> list[Any]:
    """Its hook, and those that this one runs in turn."""
    hook = vars(module).get(DEVICE_HOOK)
    return [] if hook is None else [hook, *getattr(hook, "hooks", ())]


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
    for hook in device_hooks(module):
        if getattr(hook, "offload", False):
            hook.offload = False


def resident_copy(module: _Module) -> _Module:
    with loaded(module):
        twin = copy.deepcopy(module, hooks_in(module))
    # Accelerate's own function for this would also change the hook, which the two share.
    for part in filter(device_hooks, twin.modules()):
        for name in (DEVICE_HOOK, HOOKED_FORWARD, "forward"):
            delattr(part, name)
    return twin


def hooks_in(module: nn.Module) -> dict[int, object]:
    """A memo for `deepcopy`: a hook refers to all the offloaded weights."""
    return {id(x): x for part in module.modules() for x in device_hooks(part)}
