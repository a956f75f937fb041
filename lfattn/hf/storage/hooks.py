"""Teaches transformers to build and save patched models, whichever of its loaders is used.

Its extension points go by model type, and so can't tell a patched BERT from a stock one. Five
of its methods are wrapped instead. For any other model they only call the original.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from lfattn.core.dependencies import relying_on
from lfattn.hf.patching import entry
from lfattn.hf.runtime import subclass
from lfattn.hf.runtime.state import patched_encoders
from lfattn.hf.runtime.subclass import Inputs
from lfattn.hf.runtime.transformers_private import WEIGHTS_REPORT
from lfattn.hf.storage import loading, saving

# Called with the instance, the arguments by name, and the original, which takes them so.
_Wrapper = Callable[[Any, Inputs, Callable[[Inputs], object]], object]
_IsOurs = Callable[[Any, list[object]], object]  # from the instance and the arguments' values


@functools.cache
def install() -> None:
    model, config = PreTrainedModel, PreTrainedConfig
    # All are looked up before the first is replaced.
    save = wrapped(model.save_pretrained, _saves_ours, _save, "save_directory")
    to_dict = wrapped(config.to_dict, lambda x, _: entry.KEY in vars(x), _to_dict)
    from_dict = wrapped(
        inspect.getattr_static(config, "from_dict").__func__, _has_entry, _from_dict, "config_dict"
    )
    methods: list[tuple[type, str, object]] = [
        (model, "__new__", staticmethod(_new)),
        (model, "save_pretrained", save),
        (config, "to_dict", to_dict),
        (config, "from_dict", classmethod(from_dict)),
    ]
    if report := getattr(model, WEIGHTS_REPORT, None):
        check = wrapped(report, lambda x, _: patched_encoders(x), _check_weights, "report")
        methods.append((model, WEIGHTS_REPORT, check))
    for owner, name, method in methods:
        setattr(owner, name, method)


def wrapped(original: Any, is_ours: _IsOurs, wrapper: _Wrapper, *usual: str) -> Any:
    """`usual` names the first parameters, for an `original` that another library has wrapped."""
    parameters = list(inspect.signature(original).parameters.values())[1:]
    names = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD] or usual

    @functools.wraps(original)
    def method(self: object, *args: object, **kwargs: object) -> object:
        if not is_ours(self, [*args, *kwargs.values()]):
            return original(self, *args, **kwargs)
        leading = dict(zip(names, args, strict=False))

        def stock(given: Inputs) -> object:
            named = {name: x for name, x in given.items() if name not in leading}
            return original(self, *[given[x] for x in leading], *args[len(leading) :], **named)

        return wrapper(self, dict(**leading, **kwargs), stock)

    return method


def _saves_ours(model: PreTrainedModel, _: list[object]) -> bool:
    return hasattr(model.config, entry.KEY) or bool(patched_encoders(model))


def _has_entry(_: type, values: list[object]) -> bool:
    return any(isinstance(x, dict) and entry.KEY in x for x in values)


def _new(cls: type[PreTrainedModel], *args: object, **kwargs: object) -> PreTrainedModel:
    config = args[0] if args else kwargs.get("config")
    if loading.is_ours(config) or (config is not None and subclass.stock_class(cls) is not cls):
        cls = loading.builder(cls)
    following = super(PreTrainedModel, cls).__new__
    return following(cls) if following is object.__new__ else following(cls, *args, **kwargs)


def _save(model: PreTrainedModel, given: Inputs, stock: Callable[[Inputs], object]) -> object:
    if "save_directory" in given:
        saving.save(model, given, stock)
        return None
    return stock(given)


def _to_dict(config: PreTrainedConfig, given: Inputs, stock: Callable[[Inputs], object]) -> object:
    saving.refresh(config)
    return stock(given)


def _from_dict(cls: type, given: Inputs, stock: Callable[[Inputs], object]) -> object:
    """A config that asks for attention weights may name no implementation, as the guard does."""
    saved = given.get("config_dict", {})
    is_guarded = entry.is_guard(saved.get("attn_implementation"))
    if is_guarded and given.get("output_attentions", saved.get("output_attentions")):
        given = given | {"config_dict": saved | {"attn_implementation": None}}
    return stock(given)


def _check_weights(
    model: PreTrainedModel, given: Inputs, stock: Callable[[Inputs], object]
) -> object:
    report = next(iter(given.values()))
    with relying_on("transformers", "checking a checkpoint's weights"):
        missing, unexpected = report.missing_keys, report.unexpected_keys
    loading.check_weights(model, missing, unexpected)
    return stock(given)
