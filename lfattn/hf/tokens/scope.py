"""The one way by which a call's masks reach attention: a scope, open on this thread while it runs.

The stock code in between sees the caller's own arguments. Activation checkpointing replays part of
that code during the backward, so a scope opens again around each autograd node that was made in it.
"""

import functools
import threading
from collections.abc import Callable, Iterator

import torch
from torch.autograd.graph import Node, disable_saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from lfattn.core import torch_private
from lfattn.core.dependencies import changed, relying_on
from lfattn.core.first_use import shielded
from lfattn.core.nested import tensors_in


class Scope:
    def __init__(self, readers: int) -> None:
        # If every expected reader turns out to run in the open, nothing will be replayed.
        self.unseen_readers = readers
        self.is_open = True


class _Closer:
    """Given to a backward pass, which drops it at its end, even if it raises."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def __call__(self) -> None:
        self.scope.is_open = False

    __del__ = __call__


class Slot(threading.local):
    """Holds the innermost scope of one kind."""

    def __init__(self) -> None:
        # Not a default on the class, which torch 2.11's compiler would read in place of this.
        self.scope: Scope | None = None

    def peek(self) -> Scope | None:
        """A backward that raised may have left a closed one here."""
        return self.scope if self.scope is not None and self.scope.is_open else None

    def read(self) -> Scope | None:
        scope = self.peek()
        if scope is not None and not torch.compiler.is_compiling():
            scope.unseen_readers -= torch.is_grad_enabled() and not _has_saving_hooks()
        return scope

    def run(self, scope: Scope, function: Callable[[], object]) -> object:
        records = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        first = torch_private.next_node_number() if records else 0
        outer, self.scope = self.scope, scope
        try:
            result = function()
        finally:
            self.scope = outer
        if records and scope.unseen_readers != 0:
            _check_replays()
            self.reopen_around(scope, _nodes_behind(result, first))
        return result

    def reopen_around(self, scope: Scope, nodes: Iterator[Node]) -> None:
        scope.is_open = False
        outer: dict[int, Scope | None] = {}  # by thread: each device has its own in the backward

        def enter(*_: object) -> None:
            outer[threading.get_ident()], self.scope = self.peek(), scope
            if not scope.is_open:
                scope.is_open = True
                torch_private.engine.queue_callback(_Closer(scope))

        def leave(*_: object) -> None:
            self.scope = outer.pop(threading.get_ident(), None)

        for node in nodes:
            if _may_replay(type(node)):
                node.register_prehook(enter)
                node.register_hook(leave)


def _has_saving_hooks() -> bool:
    """Such as checkpointing's. Hooks can't be forbidden while there are some."""
    try:
        with disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


@functools.cache
def _check_replays() -> None:
    """A replay outside its scope could lose a mask with no error, so try both kinds once."""

    def is_in_scope(use_reentrant: bool) -> bool:
        slot, scope, seen = Slot(), Scope(1), []

        def layer(x: torch.Tensor) -> torch.Tensor:
            seen.append(slot.peek())
            return x.sin().sin()

        x, first = torch.ones((), requires_grad=True), torch_private.next_node_number()
        out = checkpoint(layer, x, use_reentrant=use_reentrant, preserve_rng_state=False)
        slot.reopen_around(scope, _nodes_behind(out, first))
        out.backward()
        return seen == [None, scope]

    with relying_on("torch", "activation checkpointing"):
        if not shielded(lambda: is_in_scope(True) and is_in_scope(False)):
            raise changed("torch", "Activation checkpointing would replay layers without masks")


def _nodes_behind(result: object, first: int) -> Iterator[Node]:
    """Those made since the node numbered `first`."""
    last = torch_private.next_node_number()
    waiting, seen = [x.grad_fn for x in tensors_in(result)], set()
    while waiting:
        node = waiting.pop()
        if (
            node is not None
            and node not in seen
            and first <= torch_private.node_number(node) < last
        ):
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]


@functools.cache
def _may_replay(kind: type) -> bool:
    """A replay starts when a node asks for a tensor. Torch's own nodes name those they hold."""
    is_builtin = kind.__module__ == "builtins" and kind.__name__[-1].isdigit()
    return not is_builtin or _names_tensors(kind) or not _any_names_tensors()


@functools.cache
def _any_names_tensors() -> bool:
    return shielded(lambda: _names_tensors(type(torch.ones((), requires_grad=True).sin().grad_fn)))


def _names_tensors(kind: type) -> bool:
    return any(name.startswith(torch_private.SAVED_PREFIX) for name in dir(kind))
