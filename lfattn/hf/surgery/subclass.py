"""Changes one instance's methods, by moving it to a subclass made for the purpose.

A hook would be skipped by wrappers that call `forward` directly, as PEFT does. A function stored on
the instance would make DataParallel's replicas call the original.
"""

import copyreg
import functools
import inspect
import pkgutil
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from torch import nn

from lfattn.hf import pickling
from lfattn.hf.transformers_private import HOOKED_FORWARD

Inputs = dict[str, Any]  # a method's arguments, by name
_Class = TypeVar("_Class", bound=type)
_Function = TypeVar("_Function", bound=Callable[..., object])
# Those now alive that have been extended. A config doesn't know its model, which is found here.
EXTENDED: weakref.WeakSet[nn.Module] = weakref.WeakSet()
OPTIONAL: dict[Callable[..., object], Callable[..., bool]] = {}


class Signature(NamedTuple):
    names: tuple[str, ...]
    takes_any: bool  # it has **kwargs
    is_foreign: bool  # it is not transformers' code, so no family's row vouches for it


class Stock:
    """The method that was replaced, ready to be called with the arguments by name."""

    def __init__(self, signature: Signature, run: Callable[[Inputs], Any]) -> None:
        self.signature, self.run = signature, run


# Called in place of a method, with the module and the method's arguments.
Around = Callable[[Any, Inputs, Stock], object]


class _Recipe(NamedTuple):
    methods: tuple[tuple[str, Around], ...] = ()
    keywords: tuple[str, ...] = ()
    beneath: Around | None = None


def once_each(function: _Function) -> _Function:
    """`functools.cache`, whose own annotations take no classes as arguments."""
    return cast(_Function, functools.cache(function))


def optional(applies: Callable[..., bool]) -> Callable[[_Function], _Function]:
    """For an `Around` that changes no result, and so may give way to other code.

    It is skipped, at little cost, unless `applies` accepts the values of the arguments.
    """

    def register(around: _Function) -> _Function:
        OPTIONAL[around] = applies
        return around

    return register


def extend(
    module: nn.Module,
    methods: Mapping[str, Around],
    keywords: tuple[str, ...] = (),
    beneath: Around | None = None,
) -> None:
    """`keywords` join `forward`'s signature, where Trainer, `generate` and export look for them.

    `beneath` stands around the `super().forward` that the module's own `forward` calls.
    """
    old = vars(type(module)).get("_lfattn_recipe", _Recipe())
    combined = tuple({**dict(old.methods), **methods}.items())
    recipe = _Recipe(combined, keywords or old.keywords, beneath or old.beneath)
    _move(module, _subclass(stock_class(type(module)), recipe))


def restore(module: nn.Module) -> None:
    if is_extended(module):
        _move(module, stock_class(type(module)))


def is_extended(x: object) -> bool:
    return "_lfattn_stock" in vars(type(x))


def stock_class(cls: _Class) -> _Class:
    stock: _Class = vars(cls).get("_lfattn_stock", cls)
    return stock


def arounds(module: nn.Module) -> set[Around]:
    """All that stands around its methods, even if another library has since changed its class."""
    return {x for _, x in getattr(type(module), "_lfattn_recipe", _Recipe()).methods}


def can_extend(module: nn.Module) -> bool:
    """Not if another library has since changed the class, or hidden `forward` for good."""
    if hasattr(type(module), "_lfattn_stock") and not is_extended(module):
        return False
    return "forward" not in vars(module) or _is_rebound(module) or HOOKED_FORWARD in vars(module)


def forwards_of(module: nn.Module) -> list[type[nn.Module]]:
    """The classes whose `forward` a call runs through, as each calls `super().forward`."""
    found = []
    for cls in stock_class(type(module)).__mro__:
        if "forward" in vars(cls) and "_lfattn_stock" not in vars(cls):
            found.append(cls)
            if not {"super", "forward"} <= set(names_used(cls)):
                break
    return found


def names_used(cls: type[nn.Module]) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(cls.forward), "__code__", None)
    return () if code is None else tuple(code.co_names)


def signature_of(function: Callable[..., object]) -> Signature:
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return Signature(
        tuple(x.name for x in parameters),
        any(x.kind is x.VAR_KEYWORD for x in parameters),
        not (function.__module__ or "").startswith("transformers."),
    )


def lookalike(stock: _Class, members: Mapping[str, object], *mixins: type) -> _Class:
    """A subclass under the same name: transformers saves it, and keys its registries by it."""
    names = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    metaclass: Callable[..., _Class] = _metaclass(type(stock_class(stock)))
    return metaclass(stock.__name__, (stock, *mixins), {**names, **members, "_lfattn_stock": stock})


@once_each
def _metaclass(base: type) -> type:
    """Pickle would find the stock class under a lookalike's name, and refuse it."""

    def reduce(cls: type) -> Any:
        stock = stock_class(cls)
        return cls.__qualname__ if stock is cls else (pickling.restore, ("class", {"cls": stock}))

    metaclass = base if base.__module__ == __name__ else type("Lookalike", (base,), {})
    copyreg.pickle(metaclass, reduce)
    return metaclass


def _is_rebound(module: nn.Module) -> bool:
    """Removing one of Accelerate's hooks leaves the class's own method on the instance."""
    return getattr(vars(module).get("forward"), "__func__", None) is type(module).forward


def _move(module: nn.Module, cls: type[nn.Module]) -> None:
    if _is_rebound(module):
        del module.forward
    module.__class__ = cls
    EXTENDED.add(module)
    if HOOKED_FORWARD in vars(module):
        vars(module)[HOOKED_FORWARD] = cls.forward.__get__(module)


@once_each
def _subclass(stock: type[nn.Module], recipe: _Recipe) -> type[nn.Module]:
    def reduce(self: nn.Module, protocol: int) -> tuple[object, ...]:
        if not is_extended(self):  # a copy keeps the class that another library has since put on
            return pickling.restore, ("instance", {"cls": type(self)}), self.__getstate__()
        roles = {name: role for name, x in recipe.methods if (role := _role_of(x, stock))}
        beneath = recipe.beneath and _role_of(recipe.beneath, stock)
        fields = {"stock": stock, "roles": roles, "keywords": recipe.keywords, "beneath": beneath}
        return pickling.restore, ("module", fields), self.__getstate__()

    members: dict[str, object] = {"__reduce_ex__": reduce, "_lfattn_recipe": recipe}
    for name, around in recipe.methods:
        members[name] = _method(stock, name, around, recipe.keywords if name == "forward" else ())
    if recipe.beneath is None:
        return lookalike(stock, members)
    base = forwards_of(object.__new__(stock))[-1]
    inner = lookalike(base, {"forward": _method(base, "forward", recipe.beneath, ())})
    return lookalike(stock, members, inner)


def _method(cls: type, name: str, around: Around, keywords: tuple[str, ...]) -> object:
    original = getattr(cls, name)
    declared, signature = inspect.signature(original), signature_of(original)
    parameters = list(declared.parameters.values())
    positional = tuple(p.name for p in parameters[1:] if p.kind <= p.POSITIONAL_OR_KEYWORD)

    # In a tuple, since a fingerprint of `method` would take in all that a bare function uses.
    functions = original, around, OPTIONAL.get(around)

    def method(self: nn.Module, *args: object, **kwargs: object) -> object:
        original, around, applies = functions
        if applies is not None:
            current = getattr(cls, name)  # which may have been replaced on the stock class
            if current is not original or not applies(*args, *kwargs.values()):
                return current(self, *args, **kwargs)
        by_position = dict(zip(positional, args, strict=False))
        for given in kwargs:
            if given in by_position:
                raise TypeError(f"{name} got two values for {given}.")

        def run(inputs: Inputs) -> object:
            # What came by position goes on so: reentrant checkpointing tracks nothing else.
            leading = [inputs.get(given) for given in by_position]
            named = {given: x for given, x in inputs.items() if given not in by_position}
            return original(self, *leading, *args[len(leading) :], **named)

        return around(self, by_position | kwargs, Stock(signature, run))

    new = [keyword for keyword in keywords if keyword not in signature.names]
    parameters += [inspect.Parameter(x, inspect.Parameter.KEYWORD_ONLY, default=None) for x in new]
    parameters.sort(key=lambda parameter: parameter.kind)
    vars(method)["__signature__"] = declared.replace(parameters=parameters)
    method.__name__, method.__doc__ = name, original.__doc__
    return method


def _role_of(around: Around, stock: type) -> str | None:
    """None for one that only serves loading. Families share functions, so the own row is best."""
    place = f"{around.__module__}:{around.__name__}"
    roles = [role for role, x in pickling.ROLES.items() if x == place]
    own = [x for x in roles if f".{x.partition(':')[0].replace('-', '_')}." in stock.__module__]
    return next(iter(own + roles), None)


def unpickled(
    stock: type[nn.Module], roles: dict[str, str], keywords: tuple[str, ...], beneath: str | None
) -> nn.Module:
    def function(role: str) -> Any:
        return pkgutil.resolve_name(pickling.ROLES[role])

    methods = tuple((name, function(role)) for name, role in roles.items())
    return blank(stock, methods, keywords, function(beneath) if beneath else None)


def blank(
    stock: type[nn.Module],
    methods: tuple[tuple[str, Around], ...],
    keywords: tuple[str, ...],
    beneath: Around | None,
) -> nn.Module:
    return instance_of(_subclass(stock, _Recipe(methods, keywords, beneath)))


def instance_of(cls: type[nn.Module]) -> nn.Module:
    module = object.__new__(cls)
    EXTENDED.add(module)
    return module
