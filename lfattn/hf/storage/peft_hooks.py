"""PEFT's adapters: each records the patch that it was trained on, and brings it to its model."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
from peft.tuners.tuners_utils import BaseTuner
from peft.utils import hotswap
from torch import nn
from transformers import PreTrainedModel

from lfattn.core.dependencies import relying_on
from lfattn.hf.attention import projections
from lfattn.hf.forward.heads import around_prompted
from lfattn.hf.patching import entries
from lfattn.hf.patching.entries import Entry
from lfattn.hf.patching.search import patched_targets
from lfattn.hf.state.patched import patched_encoders
from lfattn.hf.storage import adapter_patches, saving, staging
from lfattn.hf.storage.loading import hub_options
from lfattn.hf.surgery import subclass
from lfattn.hf.surgery.subclass import Inputs
from lfattn.hf.surgery.undo import all_or_nothing
from lfattn.hf.surgery.wrapping import Original, wrapped


@relying_on("peft", "keeping an adapter's patch")
def install() -> None:
    """An adapter gets its layers in the first of these, and other weights in the next three."""
    for owner, name, is_ours, wrapper, *usual in (
        (BaseTuner, "inject_adapter", _is_ours, _inject, "model", "adapter_name"),
        (peft.PeftModel, "load_adapter", _has_adapters, _load, "model_id", "adapter_name"),
        (PreTrainedModel, "load_adapter", _has_adapters, _load, "peft_model_id", "adapter_name"),
        (hotswap, "hotswap_adapter_from_state_dict", _is_ours, _load),
        (peft.PeftModel, "add_adapter", _is_ours, _add),
        (peft.PeftModel, "set_adapter", _has_other_patches, _activate),
        (PreTrainedModel, "set_adapter", _has_other_patches, _activate),
        (BaseTuner, "merge_and_unload", _has_other_patches, _merge),
        (BaseTuner, "unload", _has_other_patches, _unload),
        (PreTrainedModel, "delete_adapter", _has_other_patches, _unload),
        (BaseTuner, "merge_adapter", _has_other_patches, _combine, "adapter_names"),
        (peft.LoraModel, "add_weighted_adapter", _has_other_patches, _combine, "adapters"),
        (peft.PeftModel, "save_pretrained", _is_ours, _save, "save_directory"),
    ):
        setattr(owner, name, wrapped(getattr(owner, name), is_ours, wrapper, *usual))
    kinds: dict[Any, Any] = peft.PEFT_TYPE_TO_CONFIG_MAPPING  # each class sets its own `peft_type`
    kinds.update({kind.value + saving.ADAPTER_GUARD: x for kind, x in kinds.items()})


def _is_ours(self: nn.Module, values: list[object]) -> bool:
    configs = [*values, *getattr(self, "peft_config", {}).values()]
    is_patched = _has_other_patches(self, values) or bool(patched_encoders(self))
    return is_patched or any(map(_entry_in, configs))


def _has_other_patches(self: nn.Module, _: object) -> bool:
    return any(map(adapter_patches.listed, self.modules()))


def _has_adapters(self: nn.Module, _: object) -> bool:
    """Whether weights that go into one need a patch, only their folder can tell."""
    return bool(getattr(self, "peft_config", None) or patched_encoders(self))


def _add(self: peft.PeftModel, given: Inputs, stock: Original) -> object:
    result = stock(given)
    _note_prompts(self)
    return result


def _note_prompts(self: nn.Module) -> None:
    """With prompts and no layers of its own, a `PeftModel` holds the model itself."""
    is_prompted = isinstance(self, peft.PeftModel) and isinstance(self.base_model, PreTrainedModel)
    if is_prompted and patched_encoders(self):
        subclass.extend(self, {"forward": around_prompted})


def _activate(self: nn.Module, given: Inputs, stock: Original) -> object:
    with all_or_nothing([self]):
        result = stock(given)
        adapter_patches.follow(self, _adapted(self))
    return result


def _merge(self: BaseTuner, given: Inputs, stock: Original) -> object:
    """The merged weights need their patch, which is then the model's own."""
    model = _adapted(self)
    result = _combine(self, given, stock)
    adapter_patches.set_listed(model, {})
    return result


def _unload(self: Any, given: Inputs, stock: Original) -> object:
    """With its last adapter gone a model gets its own patch back, unless one was merged in."""
    model, names = _adapted(self), list(self.peft_config)
    is_merged = any(vars(x).get("merged_adapters") for x in model.modules())
    result = stock(given)
    if isinstance(self, PreTrainedModel) and hasattr(self, "peft_config"):
        return result
    if not is_merged:
        adapter_patches.switch(model, model, adapter_patches.own(model), names)
    adapter_patches.set_listed(model, {})
    return result


def _combine(self: BaseTuner, given: Inputs, stock: Original) -> object:
    """Weights that go into others lose their record, so they must be on the model's patch."""
    names = given.get("adapters") or given.get("adapter_names") or self.active_adapters
    adapter_patches.refuse_others(_adapted(self), names)
    return stock(given)


def _adapted(self: Any) -> nn.Module:
    """The module that PEFT was given, also within a tuner or a compiled module."""
    model = self.get_base_model() if hasattr(self, "get_base_model") else self
    return adapter_patches.adapted(model, [model])[0]


def _inject(self: BaseTuner, given: Inputs, stock: Original) -> object:
    model, config = self.model, self.peft_config[given["adapter_name"]]
    entry = _entry_in(config) or adapter_patches.current(model)
    with _receiving(self, model, given["adapter_name"], entry):
        added = [x for _, x in patched_targets(model) if x.state and x.state.added_projections]
        if added and hasattr(config, "target_modules") and not config.inference_mode:
            if config.target_modules is None:
                by_type = getattr(self, "target_module_mapping", {})
                config.target_modules = by_type.get(self.get_model_config(model)["model_type"])
            projections.adapt_too(config, added[0].attention[0])
        return stock(given)


def _load(self: Any, given: Inputs, stock: Original) -> object:
    name, config = given.get("adapter_name") or "default", given.get("peft_config")
    config = given.get("config", config)
    if config is None and (source := given.get("model_id") or given.get("peft_model_id")):
        hub = hub_options(given | (given.get("adapter_kwargs") or {}))
        staging.finish_if_killed(source, hub.get("subfolder"))
        with contextlib.suppress(OSError, ValueError):  # PEFT needs none for a name that it has
            config = peft.PeftConfig.from_pretrained(str(source), **hub)
    if config is None or not _is_ours(self, [config]):
        return stock(given)
    model = _adapted(self)
    # An adapter that records no patch runs on the one that the user gave the model.
    with _receiving(self, model, name, _entry_in(config) or adapter_patches.own(model)):
        result = stock(given)
    _note_prompts(self)
    return result


def _save(self: peft.PeftModel, given: Inputs, stock: Original) -> object:
    model, folder = self.get_base_model(), Path(given["save_directory"])
    entry = saving.entry_of(model)
    if not given.get("is_main_process", True) or folder.is_file():
        return stock(given)
    with staging.staged(folder) as stage:
        if (card := folder / "README.md").is_file():  # which PEFT adds to
            (stage / card.name).write_bytes(card.read_bytes())
        stock(given | {"save_directory": str(stage)})
        for name in self.peft_config:
            own = adapter_patches.listed(model).get(name, entry)
            saving.stamp_adapter(stage if name == "default" else stage / name, own)
    return None


def _entry_in(config: object) -> Entry | None:
    return (getattr(config, "auto_mapping", None) or {}).get(entries.KEY)


@contextlib.contextmanager
def _receiving(self: nn.Module, model: nn.Module, name: str, entry: Entry) -> Iterator[None]:
    """Around a step that gives `model` an adapter, whose weights may need its patch to fit."""
    before = adapter_patches.current(model)
    is_users = before and adapter_patches.OWN not in adapter_patches.listed(model)
    with all_or_nothing([self, model]):
        adapter_patches.switch(self, model, entry, [name])
        yield
        adapter_patches.follow(self, model)
    if is_users and adapter_patches.differ(before, adapter_patches.current(model)):
        warnings.warn(
            "This adapter was trained under other lfattn settings than its model has, so the "
            "model now gets the adapter's. Call lfattn.patch afterwards to change them.",
            stacklevel=2,
        )
