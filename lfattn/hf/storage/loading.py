"""Builds a model patched if its config says so, before its weights are loaded into it."""

import copy
import dataclasses
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from lfattn.core.dependencies import changed, relying_on
from lfattn.hf.attention import projections
from lfattn.hf.limits import encoding, holders
from lfattn.hf.patching import entries, plan
from lfattn.hf.patching.target import DecoderError, Target
from lfattn.hf.state.settings import Settings
from lfattn.hf.storage import formats, saving, stub
from lfattn.hf.surgery import subclass
from lfattn.hf.surgery.config_view import viewed
from lfattn.hf.surgery.subclass import Inputs, Stock
from lfattn.hf.transformers_private import WEIGHTS_REPORT, stock_implementation

_HUB_OPTIONS = "cache_dir force_download local_files_only proxies revision subfolder token"


def hub_options(options: Inputs) -> Inputs:
    return {name: options[name] for name in _HUB_OPTIONS.split() if name in options}


def is_ours(config: object) -> bool:
    if not isinstance(config, PreTrainedConfig):
        return False
    guarded = entries.is_guard(stock_implementation(config))
    return entries.KEY in vars(config) or guarded or subclass.is_extended(config)


@subclass.once_each
def builder(cls: type[PreTrainedModel]) -> type[PreTrainedModel]:
    """Stands in for `cls` while an instance is built, so that patching can follow `__init__`."""

    def build(self: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        self.__class__ = stock = subclass.stock_class(cls)
        given = viewed(args[0] if args else kwargs.pop("config"))
        if entries.KEY not in vars(given) and entries.is_guard(stock_implementation(given)):
            raise formats.damaged("it is missing")
        saving.refresh(given)
        # The models within it are built stock, and patched as parts of this one.
        config = entries.detach(copy.deepcopy(given))
        stub.remove(vars(config))
        if args:
            stock.__init__(self, config, *args[1:], **kwargs)
        else:
            stock.__init__(self, config=config, **kwargs)
        try:
            if entries.KEY in vars(given):
                _patch_as_saved(self, vars(given)[entries.KEY])
        except DecoderError:
            if not given.is_encoder_decoder:  # if it is, this is its decoder, which is stock
                raise

    return subclass.lookalike(cls, {"__init__": build})


def _patch_as_saved(model: PreTrainedModel, entry: entries.Entry) -> None:
    for target, own_entry in formats.by_encoder(model, entry):
        changes = own_entry.get("config", {})
        if any(getattr(target.config, name, None) != x for name, x in changes.items()):
            _rebuild(target, changes)
            target = Target(target.model)
        settings = formats.settings_for(target, own_entry)
        if settings.global_projections and not hasattr(model, WEIGHTS_REPORT):
            raise changed("transformers", "lfattn can't check that global projections get loaded")
        settings = _with_length(target, settings, own_entry["format_version"])
        try:
            change = plan.PatchPlan(target, settings)
        except (TypeError, ValueError) as error:
            raise formats.damaged(error) from error
        change.apply()
    encoding.watch()
    holders.watch_wrappers()
    if "encoders" in entry:
        entries.attach(model.config, entry)
    if hasattr(model, WEIGHTS_REPORT):
        subclass.extend(model, {WEIGHTS_REPORT: _check_weights})


def _with_length(target: Target, settings: Settings, version: int) -> Settings:
    """The entry must fit the position table, unless the caller has loaded that at another size."""
    length, stock, tables = target.tables.length, settings.stock_length, target.tables
    wanted = max(settings.max_length or 0, stock) if stock and settings.max_length else length
    wanted = settings.table_length or wanted
    if wanted == length or not tables.can_grow or target.config is not target.model.config:
        return settings
    if length == stock and version > 1:  # it is built at its stock size, and then grows
        return settings
    is_overridden = formats.saved_config(target).get(tables.setting, tables.size) != tables.size
    if version == 1 or not (is_overridden and length and stock):
        raise ValueError(
            f'The "lfattn" entry in config.json asks for max_length={settings.asked_length!r}, but '
            f"the model has {length} positions. Load it as it was saved, and then pass the new "
            "max_length to lfattn.patch."
        )
    lengths: Inputs = {"table_length" if settings.table_length else "max_length": length}
    return dataclasses.replace(settings, stock_length=min(length, stock), **lengths)


def _rebuild(target: Target, changes: entries.Entry) -> None:
    """Its model built the encoder from the model's config, and the saved one had another."""
    config = copy.deepcopy(target.config)
    config.update(changes)
    encoder, rebuilt = target.encoder, type(target.encoder)(config)
    for name in [name for name, _ in rebuilt.named_children() if getattr(encoder, name, 0) is None]:
        setattr(rebuilt, name, None)  # as a head may have no use for the pooler
    vars(encoder).clear()
    vars(encoder).update(vars(rebuilt))
    target.model.tie_weights()


def _check_weights(model: PreTrainedModel, inputs: Inputs, stock: Stock) -> object:
    """transformers would only log these, and go on with random weights or without trained ones."""
    report, flag = next(iter(inputs.values())), any(map(projections.has_global, model.modules()))
    with relying_on("transformers", "checking a checkpoint's weights"):
        names = report.missing_keys if flag else report.unexpected_keys
    for name in filter(projections.is_global_weight, sorted(names)):
        problem = "lack" if flag else "have"
        raise formats.damaged(f"global_projections is {flag}, but the weights {problem} {name}")
    return stock.run(inputs)
