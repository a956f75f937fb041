"""Stands around a dependency's function. A call that doesn't concern us goes on untouched."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from lfattn.hf.surgery.subclass import Inputs

Original = Callable[[Inputs], Any]  # takes the arguments after the first, by name


def wrapped(
    original: Any,
    is_ours: Callable[[Any, list[object]], object],
    wrapper: Callable[[Any, Inputs, Original], object],
    *usual: str,
) -> Any:
    """`usual` names the first parameters, for an `original` that another library has wrapped."""
    first, *others = inspect.signature(original).parameters.values()
    names = [x.name for x in others if x.kind is x.POSITIONAL_OR_KEYWORD] or usual

    @functools.wraps(original)
    def function(*args: object, **kwargs: object) -> object:
        self, *rest = args or [kwargs.get(first.name)]
        if not is_ours(self, [*rest, *kwargs.values()]):
            return original(*args, **kwargs)
        leading = dict(zip(names, rest, strict=False))

        def stock(given: Inputs) -> object:
            named = {name: x for name, x in given.items() if name not in leading}
            return original(*args[:1], *map(given.get, leading), *rest[len(leading) :], **named)

        return wrapper(self, dict(**leading, **kwargs), stock)

    return function
