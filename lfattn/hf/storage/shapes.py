"""What a saved config must say to build the encoder as it now is, whatever was done to it."""

import copy
import dataclasses

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from lfattn.core.errors import UnsupportedModelError
from lfattn.hf.patching import entries
from lfattn.hf.patching.entries import Entry
from lfattn.hf.patching.tables import unwrapped
from lfattn.hf.patching.target import Target
from lfattn.hf.storage.formats import DEPTH_NAMES
from lfattn.hf.surgery import subclass

_BY_LAYER = ("layer_types", "attention_window")  # settings that may hold a list, by layer


def of(model: PreTrainedModel) -> dict[str, Entry]:
    """Under "" for the model's config, or under the name of the encoder's config within it."""
    try:
        target = Target(model)
    except UnsupportedModelError:
        return {}  # it has several encoders, and builds them its own way
    own = vars(target.config)
    inner = [name for name, x in vars(model.config).items() if getattr(x, "__dict__", 0) is own]
    if not inner and model.config.model_type != target.config.model_type:
        return {}
    sizes = {name: own[name] for name in target.family.pinned}
    if model.config.is_encoder_decoder and target.tables.was_replaced:
        raise ValueError(
            "Call lfattn.patch(model) again before saving. The encoder's position table was "
            "replaced by one of another length, and no config fits both it and the decoder's."
        )
    if not model.config.is_encoder_decoder:  # there, the decoder goes by these too
        sizes |= {name: own[name] for name in own if name == "vocab_size"}
        if target.tables.length is not None:
            sizes[target.family.length] = _length_to_build_at(target)
    return {inner[0] if inner else "": sizes | _depth(target)}


def differences(model: nn.Module, target: Target) -> Entry:
    """Where the encoder is not what the config of `model`, which holds it, describes."""
    own, outer = vars(target.config), getattr(getattr(model, "config", None), "__dict__", {})
    is_within = any(getattr(x, "__dict__", 0) is own for x in outer.values())
    if is_within or target.encoder is model or not isinstance(target.encoder, PreTrainedModel):
        return {}
    common = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    names = {field.name for field in dataclasses.fields(target.config)} - common
    plain = {k: x for k, x in own.items() if k in names and not isinstance(x, PreTrainedConfig)}
    return {k: x for k, x in (plain | _depth(target)).items() if k not in outer or outer[k] != x}


def _length_to_build_at(target: Target) -> int:
    """A head's own table of that length kept its stock size. Loading then grows the encoder's."""
    length = target.tables.length or 0
    size = length + target.tables.spare
    stock = size - length + (target.stock_length or length)
    ours = set(target.encoder.parameters())
    is_users = not type(target.model).__module__.startswith("transformers.")
    kept = is_users and any(stock in x.shape for x in target.model.parameters() if x not in ours)
    return stock if kept else size


def _depth(target: Target) -> Entry:
    """Layers may have been dropped or moved, with or without the config being told."""
    name = next((x for x in DEPTH_NAMES if x in vars(target.config)), None)
    stack = _stack(target.encoder, len(target.attention), target.attention[0])
    if name is None or stack is None or target.family.schedule is not None:
        return {}
    numbers = [at if layer is None else layer.number for at, layer in enumerate(target.layers())]
    # Where a module knows its place in the config, that holds however often it was patched.
    for at, module in enumerate(target.attention):
        known = (getattr(module, x, None) for x in ("layer_idx", "layer_id"))
        numbers[at] = next((x for x in known if isinstance(x, int)), numbers[at])
    found: Entry = {name: len(numbers)}
    for setting in _BY_LAYER:
        values = vars(target.config).get(setting)
        if isinstance(values, list) and len(values) > max(numbers):
            found[setting] = [values[number] for number in numbers]
    if numbers != list(range(len(numbers))):
        _check_buildable(target, stack, found)
    if any(found[x] != vars(target.config)[x] for x in _BY_LAYER if x in found):
        _check_readable(target, found)
    return found


def _stack(encoder: nn.Module, depth: int, attention: nn.Module) -> str | None:
    """The name of the list that holds all its layers, if one does."""
    for name, module in encoder.named_modules():
        if isinstance(module, nn.ModuleList) and attention in module.modules():
            return name if len(module) == depth else None
    return None


def _check_readable(target: Target, settings: Entry) -> None:
    """Before 5.17, transformers can't read a ModernBERT config that has one kind of layer only."""
    config = entries.detach(copy.deepcopy(target.config))
    try:
        type(config).from_dict(config.to_dict() | settings)
    except StrictDataclassError as error:
        raise ValueError(
            "Upgrade transformers, or use torch.save. This release could not load a config with "
            f"the layers that the model now has: {settings}."
        ) from error


def _check_buildable(target: Target, stack: str, settings: Entry) -> None:
    """Some layers belong in one place, as T5's first does with its position bias."""
    kind = subclass.stock_class(type(target.encoder))
    if not issubclass(kind, PreTrainedModel) or not kind.__module__.startswith("transformers."):
        return
    config = entries.detach(copy.deepcopy(target.config))
    config.update(settings)
    with torch.device("meta"):
        built = dict(kind(config).get_submodule(unwrapped(stack)).named_modules())
    live = {unwrapped(name): x for name, x in target.encoder.get_submodule(stack).named_modules()}
    for name, module in built.items():
        has_weights = [
            any(True for _ in x.parameters()) for x in (module, live.get(name, nn.Module()))
        ]
        if has_weights[0] != has_weights[1]:
            raise ValueError(
                f"Keep the encoder's first layer in its place, or use torch.save. Its layers have "
                f"moved, and no config builds one whose {stack}.{name} is as it is now."
            )
