"""Each adapter was trained on a patch, or on none. A model has that of its active adapter.

It lists the patches that differ from the one that it has now: by adapter, and its user's own.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Collection, Iterator, Sequence

from torch import nn
from transformers import PreTrainedModel

from lfattn.hf.forward.heads import around_adapted
from lfattn.hf.limits import holders
from lfattn.hf.patching import entries
from lfattn.hf.patching.entries import Entry
from lfattn.hf.patching.plan import PatchPlan, undo
from lfattn.hf.patching.search import holders_of, patched_targets, wrappers_of
from lfattn.hf.patching.tables import unwrapped
from lfattn.hf.patching.target import Target
from lfattn.hf.state.patched import OTHER_PATCHES, active_adapters, other_patch
from lfattn.hf.state.settings import Settings
from lfattn.hf.storage import formats
from lfattn.hf.surgery import subclass

OWN = ""  # in the list, the patch that the model had before an adapter brought one
# These change no output, at any length that both can read.
_ASIDE = {"max_length", "stock_length", "tokenizer_length", "unpad", "config"}
_ASIDE |= {"table_length", "is_sinusoid", "splits", "class_tokens", "asked"}


def listed(model: nn.Module) -> dict[str, Entry]:
    """An empty entry stands for no patch. `model` is the module that PEFT was given."""
    return dict(vars(model).get(OTHER_PATCHES, {}))


def set_listed(model: nn.Module, patches: dict[str, Entry]) -> None:
    """The models within it check its adapters too, since they may be called alone."""
    for part in {model, *(x for x in model.modules() if isinstance(x, PreTrainedModel))}:
        vars(part)[OTHER_PATCHES] = patches
        if patches.keys() - {OWN} and not subclass.is_extended(part):
            subclass.extend(part, {"forward": around_adapted})


def current(model: nn.Module) -> Entry:
    found = {}
    with contextlib.suppress(ValueError):  # of a model that needs patching again
        found = {unwrapped(path): entries.of_encoder(x) for path, x in patched_targets(model)}
    return entries.of_encoders(found) or {}


def own(model: nn.Module) -> Entry:
    """The patch that the user gave the model."""
    return listed(model).get(OWN, current(model))


def differ(first: Entry, second: Entry) -> bool:
    return _pattern(first) != _pattern(second)


def adapted(given: nn.Module, models: Sequence[nn.Module]) -> list[nn.Module]:
    """The modules among these that may have adapters. A tuner shares its model's table of them."""
    within = [x for top in (given, *models) for x in top.modules() if "peft_config" in vars(x)]
    return [*dict.fromkeys([*{id(x.peft_config): x for x in within}.values(), *models])]


@contextlib.contextmanager
def chosen_by_user(model: nn.Module, given: nn.Module) -> Iterator[None]:
    """Around `patch` or `unpatch` of `given`. The active adapters go with the model."""
    holder = model
    if "peft_config" not in vars(model) and "peft" in sys.modules:  # prompts lie beside the model
        prompted = (x for x in holders_of(model, within=given) if hasattr(x, "prompt_encoder"))
        holder = next(prompted, model)
    configs = getattr(holder, "peft_config", {})
    active = [name for name in active_adapters(holder) if name in configs]
    with _listing(model, configs, [OWN, *active]) if configs else contextlib.nullcontext():
        yield
    for config in (configs[name] for name in active if configs[name].auto_mapping):
        config.auto_mapping = {k: x for k, x in config.auto_mapping.items() if k != entries.KEY}


def follow(holder: nn.Module, model: nn.Module) -> None:
    """Gives `model` the patch of `holder`'s active adapters."""
    active, others = active_adapters(holder), listed(model)
    if others.keys().isdisjoint(active):
        return
    first, *rest = (others.get(name, current(model)) or {} for name in active)
    if any(differ(first, x) for x in rest):
        raise ValueError(
            f"The adapters {active} were trained on different patches, and a model has one at a "
            "time. Activate only one of them."
        )
    switch(holder, model, first, active)


def refuse_others(model: nn.Module, names: Collection[str]) -> None:
    for name in listed(model).keys() & set(names):
        raise other_patch(name)


def switch(holder: nn.Module, model: nn.Module, entry: Entry, going: Collection[str]) -> None:
    """To the patch in `entry`, which is then that of the adapters that are `going`."""
    names = getattr(holder, "peft_config", {})
    are_others = any(name not in going for name in names)
    with _listing(model, names, going):
        if entry == current(model):
            return
        if entry:
            _apply(model, entry, are_others)
        else:
            _remove(model, are_others)


def _apply(model: nn.Module, entry: Entry, are_others: bool) -> None:
    """Global projections that the user gave the model may be trained, so they are kept too."""
    users = formats.by_encoder(model, own(model)) if own(model) else ()
    keeps_projections = are_others or any(x["global_projections"] for _, x in users)
    for target, own_entry in formats.by_encoder(model, entry):
        settings = _as_trained(target, formats.settings_for(target, own_entry))
        if target.state and target.state.added_projections and keeps_projections:
            _refuse_loss(not settings.global_projections)
        if target.state is None or not _are_alike(settings, target.settings()):
            PatchPlan(target, settings).apply()
            holders.lengthen(target.encoder, _wrappers(target, model))


def _remove(model: nn.Module, are_others: bool) -> None:
    for _, target in list(patched_targets(model)):
        assert target.state is not None
        has_grown = target.tables.length != target.stock_length
        _refuse_loss(are_others and (has_grown or target.state.added_projections))
        undo(target)
        holders.restore(target.encoder, target.state.settings, _wrappers(target, model), ())


def _as_trained(target: Target, trained: Settings) -> Settings:
    """But with no shorter a table than the model has, and with its tokenizer's stock limit."""
    trained = dataclasses.replace(trained, stock_length=target.stock_length)
    if target.state is None:
        return trained
    now = target.settings()
    longest = max(x.max_length or 0 for x in (trained, now)) or None
    held = max(x.table_length or x.max_length or 0 for x in (trained, now))
    return dataclasses.replace(
        trained,
        max_length=longest,
        table_length=held if held < (longest or 0) else None,
        is_sinusoid=trained.is_sinusoid or now.is_sinusoid,
        tokenizer_length=now.tokenizer_length or trained.tokenizer_length,
    )


def _are_alike(first: Settings, second: Settings) -> bool:
    """Apart from what `patch` found out, or was told, on the way to them."""
    found = ("tokenizer_length", "asked", "is_sinusoid")
    return dataclasses.replace(first, **{x: getattr(second, x) for x in found}) == second


def _refuse_loss(drops_weights: bool) -> None:
    if drops_weights:
        raise ValueError(
            "This model and its adapters have different patches, and only some have global "
            "projections or a longer position table. Load each adapter on a stock model of its own."
        )


def _wrappers(target: Target, model: nn.Module) -> list[nn.Module]:
    return holders.wrappers_around(target.encoder, wrappers_of(model))


@contextlib.contextmanager
def _listing(model: nn.Module, names: Collection[str], going: Collection[str]) -> Iterator[None]:
    """Around a change of patch, which only those that are `going` make too."""
    before = dict.fromkeys([OWN, *names], current(model)) | listed(model)
    yield
    now = current(model)
    staying = {name: x or {} for name, x in before.items() if name not in going}
    set_listed(model, {name: x for name, x in staying.items() if differ(x, now)})


def _pattern(entry: object) -> object:
    if not isinstance(entry, dict):
        return entry
    reads_pairs = entry.get("global_tokens") in ("question", "first_text")
    aside = _ASIDE if reads_pairs else _ASIDE | {"separator", "separator_count"}
    return {name: _pattern(x) for name, x in entry.items() if name not in aside}
