"""A model has one patch, and each of its adapters was trained on one. Those may differ.

An adapter counts as trained on its model's patch, unless the model lists it with another.
"""

import contextlib
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence

from torch import nn

from lfattn.hf.patching import entries
from lfattn.hf.patching.search import holders_of, patched_targets
from lfattn.hf.patching.tables import unwrapped
from lfattn.hf.state.patched import OTHER_PATCHES, active_adapters, other_patch

# These change no output, at any length that both can read.
_ASIDE = {"max_length", "stock_length", "tokenizer_length", "separator", "unpad", "config"}
_ASIDE |= {"table_length", "is_sinusoid", "splits", "class_tokens", "separator_count", "asked"}


def listed(model: nn.Module) -> dict[str, entries.Entry | None]:
    """By adapter. None stands for no patch. `model` is the module that PEFT was given."""
    return dict(vars(model).get(OTHER_PATCHES, {}))


def set_patch(model: nn.Module, name: str, trained_on: entries.Entry | None) -> None:
    """Warns if that is not the model's."""
    before, now = listed(model), _pattern(current(model))
    others = {k: x for k, x in (before | {name: trained_on}).items() if _pattern(x) != now}
    vars(model)[OTHER_PATCHES] = others
    if name in others and name not in before:
        warnings.warn(other_patch(name), stacklevel=2)


def current(model: nn.Module) -> entries.Entry | None:
    with contextlib.suppress(ValueError):  # of a model that needs patching again
        targets = patched_targets(model)
        return entries.of_encoders({unwrapped(path): entries.of_encoder(x) for path, x in targets})
    return None


def adapted(given: nn.Module, models: Sequence[nn.Module]) -> list[nn.Module]:
    """The modules among these that may have adapters. A tuner shares its model's table of them."""
    within = [x for top in (given, *models) for x in top.modules() if "peft_config" in vars(x)]
    return [*dict.fromkeys([*{id(x.peft_config): x for x in within}.values(), *models])]


@contextlib.contextmanager
def kept(model: nn.Module, but: Collection[str] | None = None) -> Iterator[None]:
    """Around a change of patch. The adapters named go with it, and by default the active ones."""
    holder = model
    if "peft_config" not in vars(model) and "peft" in sys.modules:  # prompts lie beside the model
        holder = next((x for x in holders_of(model) if hasattr(x, "prompt_encoder")), model)
    configs = getattr(holder, "peft_config", {})
    going = active_adapters(holder) if but is None else but
    before = dict.fromkeys(configs, current(model) if configs else None) | listed(model)
    yield
    for name, config in configs.items():
        set_patch(model, name, current(model) if name in going else before[name])
        if but is None and name in going and config.auto_mapping:
            config.auto_mapping = {k: x for k, x in config.auto_mapping.items() if k != entries.KEY}


def _pattern(entry: object) -> object:
    if not isinstance(entry, dict):
        return entry
    return {name: _pattern(x) for name, x in entry.items() if name not in _ASIDE}
