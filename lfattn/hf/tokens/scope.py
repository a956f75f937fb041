"""Shows a call to the code within it that no argument reaches, such as the mask function.

Activation checkpointing replays a part of that code during the backward, with its arguments alone.
If such a part has looked at the scope, that opens again around each of the call's autograd nodes.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.graph import Node, disable_saved_tensors_hooks

from lfattn.core import torch_private
from lfattn.core.nested import tensors_in


class Scope:
    def __init__(self, readers: int) -> None:
        self.is_open, self.is_replayed = True, False
        self.unseen_readers = readers  # compiled code leaves no mark, so it may be replayed

    def count_reader(self) -> None:
        if not torch.compiler.is_compiling():  # where a checkpointed layer may change nothing
            self.unseen_readers -= 1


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

    def read(self) -> Scope | None:
        scope = self.scope
        if scope is None or not scope.is_open:  # as a backward that raised leaves it
            return None
        if not torch.compiler.is_compiling() and _may_be_checkpointed():
            scope.is_replayed = True
        return scope

    def run(self, scope: Scope, function: Callable[[], object], inputs: object) -> object:
        """`inputs` holds the tensors that the function is given."""
        records = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        earlier = {x.grad_fn for x in tensors_in(inputs)} if records else set()
        outer, self.scope = self.scope, scope
        try:
            result = function()
        finally:
            self.scope = outer
        if records and (scope.is_replayed or scope.unseen_readers > 0):
            self._reopen_around(scope, _nodes_behind(result, earlier))
        return result

    def _reopen_around(self, scope: Scope, nodes: Iterator[Node]) -> None:
        scope.is_open = False
        outer: dict[int, Scope | None] = {}  # by thread: each device has its own in the backward

        def enter(*_: object) -> None:
            outer[threading.get_ident()], self.scope = self.scope, scope
            if not scope.is_open:
                scope.is_open = True
                torch_private.engine.queue_callback(_Closer(scope))

        def leave(*_: object) -> None:
            self.scope = outer.pop(threading.get_ident(), None)

        for node in nodes:
            # An earlier call keeps its nodes, also if its output got here by no argument.
            marks: Any = node.metadata
            if ("lfattn", id(self)) not in marks:
                marks["lfattn", id(self)] = True
                node.register_prehook(enter)
                node.register_hook(leave)


def _may_be_checkpointed() -> bool:
    """The reentrant kind turns gradients off. The other has hooks, and so can't forbid them."""
    if not torch.is_grad_enabled():
        return True
    try:
        with disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def _nodes_behind(result: object, earlier: set[Node | None]) -> Iterator[Node]:
    """Those after the `earlier` ones. A weight's own node outlives the call, and has no input."""
    waiting, seen = [x.grad_fn for x in tensors_in(result)], set(earlier)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            yield node
            waiting += [before for before, _ in node.next_functions]
