"""The tensors within tuples, lists, mappings and models' outputs. torch's `pytree` is private."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

from torch import Tensor

Nested = TypeVar("Nested")


def each(function: Callable[[Tensor], Tensor], nested: Nested) -> Nested:
    """The same structure, with `function` applied to its tensors."""
    kind: Any = type(nested)
    found: Any = nested
    if isinstance(nested, Tensor):
        found = function(nested)
    elif isinstance(nested, Mapping):
        found = kind(**{name: each(function, x) for name, x in nested.items()})
    elif isinstance(nested, tuple | list):
        parts = [each(function, x) for x in nested]
        found = kind(*parts) if hasattr(kind, "_fields") else kind(parts)
    return cast(Nested, found)


def tensors_in(nested: object) -> Iterator[Tensor]:
    """Also those in the attributes of a user's own kind of output."""
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, tuple | list | Mapping):
        for x in nested.values() if isinstance(nested, Mapping) else nested:
            yield from tensors_in(x)
    elif hasattr(nested, "__dataclass_fields__"):
        yield from tensors_in([getattr(nested, name) for name in nested.__dataclass_fields__])
    elif hasattr(nested, "__dict__"):
        yield from (x for x in vars(nested).values() if isinstance(x, Tensor))


def with_tensors(like: Nested, tensors: Iterable[Tensor]) -> Nested:
    rest = iter(tensors)
    return each(lambda _: next(rest), like)
