"""The one way by which a call's masks reach attention: a scope, open on this thread while it runs.

The stock code in between sees the caller's own arguments. Activation checkpointing replays part of
that code during the backward, so a scope opens again around each autograd node that was made in it.
The private API that this needs is touched here only.
"""

import functools
import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils._pytree import tree_leaves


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
            hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
            scope.unseen_readers -= torch.is_grad_enabled() and hooks is None
        return scope

    def run(self, scope: Scope, function: Callable[[], object]) -> object:
        records = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        first = torch.autograd._get_sequence_nr() if records else 0
        outer, self.scope = self.scope, scope
        try:
            result = function()
        finally:
            self.scope = outer
        if records and scope.unseen_readers != 0:
            scope.is_open = False
            self._reopen_around(scope, _nodes_behind(result, first))
        return result

    def _reopen_around(self, scope: Scope, nodes: Iterator[Node]) -> None:
        outer: dict[int, Scope | None] = {}  # by thread: each device has its own in the backward

        def enter(*_: object) -> None:
            outer[threading.get_ident()], self.scope = self.peek(), scope
            if not scope.is_open:
                scope.is_open = True
                torch.autograd.Variable._execution_engine.queue_callback(_Closer(scope))

        def leave(*_: object) -> None:
            self.scope = outer.pop(threading.get_ident(), None)

        for node in nodes:
            if _may_replay(type(node)):
                node.register_prehook(enter)
                node.register_hook(leave)


def tensors_in(result: object) -> Iterator[Tensor]:
    for leaf in tree_leaves(result):
        if isinstance(leaf, Tensor):
            yield leaf
        elif hasattr(leaf, "__dataclass_fields__"):
            yield from tensors_in([getattr(leaf, name) for name in leaf.__dataclass_fields__])
        elif hasattr(leaf, "__dict__"):
            yield from (x for x in vars(leaf).values() if isinstance(x, Tensor))


def _nodes_behind(result: object, first: int) -> Iterator[Node]:
    """Those made since the node numbered `first`."""
    last = torch.autograd._get_sequence_nr()
    waiting, seen = [x.grad_fn for x in tensors_in(result)], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and first <= node._sequence_nr() < last:
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]


@functools.cache
def _may_replay(kind: type) -> bool:
    """A replay starts when a node asks for a tensor. Torch's own nodes name those they hold."""
    is_builtin = kind.__module__ == "builtins" and kind.__name__[-1].isdigit()
    return not is_builtin or any(name.startswith("_raw_saved_") for name in dir(kind))
