"""Teaches transformers to build and save patched models, whichever of its loaders is used.

Its extension points go by model type, and so can't tell a patched BERT from a stock one. Five
of its methods are wrapped instead. For any other model they only call the original.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from lfattn.hf.patching import entry
from lfattn.hf.runtime import subclass
from lfattn.hf.runtime.subclass import Inputs
from lfattn.hf.storage import loading, saving

# Called with the instance, the arguments by name, and the original, which takes them so.
_Wrapper = Callable[[Any, Inputs, Callable[[Inputs], object]], object]


@functools.cache
def install() -> None:
    PreTrainedModel.__new__ = staticmethod(_new)  # type: ignore[method-assign,assignment]
    wrap(PreTrainedModel, "save_pretrained", _save)
    wrap(PreTrainedModel, "_adjust_missing_and_unexpected_keys", _check_weights)
    wrap(PreTrainedConfig, "to_dict", _to_dict)
    from_dict = inspect.getattr_static(PreTrainedConfig, "from_dict").__func__
    PreTrainedConfig.from_dict = classmethod(_wrapped(from_dict, _from_dict))  # type: ignore[method-assign,assignment]


def wrap(cls: type, name: str, wrapper: _Wrapper) -> None:
    setattr(cls, name, _wrapped(getattr(cls, name), wrapper))


def _wrapped(original: Callable[..., object], wrapper: _Wrapper) -> Callable[..., object]:
    names = list(inspect.signature(original).parameters)[1:]

    @functools.wraps(original)
    def method(self: object, *args: object, **kwargs: object) -> object:
        given = dict(**dict(zip(names, args, strict=False)), **kwargs)
        return wrapper(self, given, lambda inputs: original(self, **inputs))

    return method


def _new(cls: type[PreTrainedModel], *args: object, **kwargs: object) -> PreTrainedModel:
    config = args[0] if args else kwargs.get("config")
    if loading.is_ours(config) or (config is not None and subclass.stock_class(cls) is not cls):
        cls = loading.builder(cls)
    following = super(PreTrainedModel, cls).__new__
    return following(cls) if following is object.__new__ else following(cls, *args, **kwargs)


def _save(model: PreTrainedModel, given: Inputs, stock: Callable[[Inputs], object]) -> object:
    if saving.concerns_us(model) and "save_directory" in given:
        saving.save(model, given, stock)
        return None
    return stock(given)


def _to_dict(config: PreTrainedConfig, given: Inputs, stock: Callable[[Inputs], object]) -> object:
    saving.refresh(config)
    return stock(given)


def _from_dict(cls: type, given: Inputs, stock: Callable[[Inputs], object]) -> object:
    """A config that asks for attention weights may name no implementation, as the guard does."""
    saved = given["config_dict"]
    is_guarded = entry.KEY in saved and entry.is_guard(saved.get("attn_implementation"))
    if is_guarded and given.get("output_attentions", saved.get("output_attentions")):
        given = given | {"config_dict": saved | {"attn_implementation": None}}
    return stock(given)


def _check_weights(
    model: PreTrainedModel, given: Inputs, stock: Callable[[Inputs], object]
) -> object:
    report = given["loading_info"]
    loading.check_weights(model, report.missing_keys, report.unexpected_keys)
    return stock(given)
