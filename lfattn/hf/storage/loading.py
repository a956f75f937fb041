"""Builds a model patched if its config says so, before its weights are loaded into it."""

import copy
import dataclasses
import importlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils.peft_utils import find_adapter_config_file

from lfattn.core.dependencies import changed
from lfattn.hf.patching import entry, plan
from lfattn.hf.patching.target import DecoderError, Target
from lfattn.hf.runtime import projections, subclass
from lfattn.hf.runtime.config_view import viewed
from lfattn.hf.runtime.state import patched_encoders
from lfattn.hf.runtime.transformers_private import WEIGHTS_REPORT, stock_implementation
from lfattn.hf.storage import formats, saving, stub

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


def from_pretrained(
    path: str | os.PathLike[str], *, model_class: type | None = None, **options: Any
) -> Any:
    """Load a saved, patched model, or a PEFT adapter that was trained on one.

    Args:
        path: a folder or a name on the Hub.
        model_class: a model class or an `AutoModelFor...` class, to load the encoder under another
            head, or `SentenceTransformer`. By default, the class that the model was saved from.
        options: passed to that class's `from_pretrained`.
    """
    check_folder(path)
    hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
    if model_class is not None and _is_sentence_model(model_class):
        return _if_patched(path, model_class(os.fspath(path), **options))
    if find_adapter_config_file(os.fspath(path), **hub) is not None:
        importlib.import_module("peft")  # first, since that calls into the module below
        from lfattn.hf.storage import adapters

        loader = model_class or adapters.auto_class(os.fspath(path), **hub)
        return _if_patched(path, loader.from_pretrained(os.fspath(path), **options))  # type: ignore[attr-defined]
    trust = {name: x for name, x in options.items() if name == "trust_remote_code"}
    config = AutoConfig.from_pretrained(path, **hub, **trust)
    if not is_ours(config):
        raise _not_patched(path)
    return class_for(config, model_class).from_pretrained(path, **options)


def check_folder(path: str | os.PathLike[str]) -> None:
    """transformers takes a mistyped folder for a name on the Hub, and complains of its form."""
    is_path = not isinstance(path, str) or path.startswith((".", "~", os.sep))
    if is_path and not Path(path).is_dir():
        raise FileNotFoundError(f"There is no folder {path}. Give one that save_pretrained wrote.")


def is_ours(config: object) -> bool:
    if not isinstance(config, PreTrainedConfig):
        return False
    guarded = entry.is_guard(stock_implementation(config))
    return entry.KEY in vars(config) or guarded or subclass.is_extended(config)


@subclass.once_each
def builder(cls: type[PreTrainedModel]) -> type[PreTrainedModel]:
    """Stands in for `cls` while an instance is built, so that patching can follow `__init__`."""

    def build(self: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        self.__class__ = stock = subclass.stock_class(cls)
        given = viewed(args[0] if args else kwargs.pop("config"))
        if entry.KEY not in vars(given) and entry.is_guard(stock_implementation(given)):
            raise formats.damaged("it is missing")
        saving.refresh(given)
        # The models within it are built stock, and patched as parts of this one.
        config = entry.detach(copy.deepcopy(given))
        stub.remove(vars(config))
        stock.__init__(
            self,
            *([config, *args[1:]] if args else []),
            **kwargs | ({} if args else {"config": config}),
        )
        try:
            if entry.KEY in vars(given):
                _patch_as_saved(self, vars(given)[entry.KEY])
        except DecoderError:
            if not given.is_encoder_decoder:  # if it is, this is its decoder, which is stock
                raise

    return subclass.lookalike(cls, {"__init__": build})


def _patch_as_saved(model: PreTrainedModel, record: entry.Entry) -> None:
    for target, part in formats.parts(model, record):
        if any(
            getattr(target.config, name, None) != x for name, x in part.get("config", {}).items()
        ):
            _rebuild(target, part["config"])
            target = Target(target.model)
        settings = formats.settings_for(target, part)
        if settings.global_projections and not hasattr(model, WEIGHTS_REPORT):
            raise changed("transformers", "lfattn can't check that global projections get loaded")
        length, stock = target.tables.length, settings.stock_length
        wanted = max(settings.max_length or 0, stock) if stock and settings.max_length else length
        if wanted != length and target.tables.can_grow and target.config is target.model.config:
            if part["format_version"] == 1:
                raise formats.damaged(f"it asks for {wanted} positions, but the model has {length}")
            if length and stock and length != stock:  # so the caller has asked for this length
                lengths = {"max_length": length, "stock_length": min(length, stock)}
                settings = dataclasses.replace(settings, **lengths)
        try:
            change = plan.Plan(target, settings)
        except (TypeError, ValueError) as error:
            raise formats.damaged(error) from error
        change.apply()
    if "encoders" in record:
        entry.attach(model.config, record)


def _rebuild(target: Target, changes: entry.Entry) -> None:
    """Its model built the encoder from the model's config, and the saved one had another."""
    config = copy.deepcopy(target.config)
    config.update(changes)
    encoder, rebuilt = target.encoder, type(target.encoder)(config)
    for name in [name for name, _ in rebuilt.named_children() if getattr(encoder, name, 0) is None]:
        setattr(rebuilt, name, None)  # as a head may have no use for the pooler
    vars(encoder).clear()
    vars(encoder).update(vars(rebuilt))
    target.model.tie_weights()


def check_weights(
    model: PreTrainedModel, missing: Iterable[str], unexpected: Iterable[str]
) -> None:
    """transformers would only log these, and go on with random weights or without trained ones."""
    flag = any(map(projections.has_global, model.modules()))
    for name in sorted(missing if flag else unexpected):
        if projections.is_global_weight(name):
            problem = "lack" if flag else "have"
            raise formats.damaged(f"global_projections is {flag}, but the weights {problem} {name}")


def class_for(config: PreTrainedConfig, wanted: object = None) -> type[PreTrainedModel]:
    """Anything with the `from_pretrained` of the class that is `wanted`, or that was saved."""
    name = (config.architectures or ["?"])[0]
    remote = {
        x.rpartition(".")[2]: auto
        for auto, x in getattr(config, "auto_map", {}).items()
        if isinstance(x, str)
    }
    if wanted is None:
        wanted = getattr(transformers, remote.get(name, name), None)
        if wanted is None:
            raise ValueError(
                f"The checkpoint was saved from {name}, which is not a class of transformers. "
                "Pass that class as model_class=."
            )
    if isinstance(wanted, type) and hasattr(wanted, "from_config"):
        return wanted  # an auto class, which says so itself if it has no head for this type
    if not (isinstance(wanted, type) and issubclass(wanted, PreTrainedModel)):
        raise TypeError(f"model_class must be a class, such as AutoModel, got {wanted!r}.")
    kind = getattr(wanted.config_class, "model_type", config.model_type)
    if kind != config.model_type and not getattr(config, "sub_configs", None):
        raise ValueError(
            f"model_class={wanted.__name__} is for {kind!r} models, and the checkpoint is of a "
            f"{config.model_type!r} one. Pass an AutoModelFor... class."
        )
    return wanted


def _is_sentence_model(cls: object) -> bool:
    bases = getattr(cls, "__mro__", ())
    return any(base.__module__.startswith("sentence_transformers") for base in bases)


def _if_patched(path: object, loaded: Any) -> Any:
    if not patched_encoders(loaded[0] if isinstance(loaded, tuple) else loaded):
        raise _not_patched(path)
    return loaded


def _not_patched(path: object) -> ValueError:
    return ValueError(
        f'{path} has no "lfattn" entry in its config.json, so it was not saved patched. '
        "Load it with transformers, then call lfattn.patch(model)."
    )
