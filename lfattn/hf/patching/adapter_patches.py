"""A model has one patch, and each of its adapters was trained on one. Those may differ.

An adapter counts as trained on its model's patch, unless the model lists it with another.
"""

import contextlib
import sys
import warnings
from collections.abc import Collection, Iterator

from torch import nn
from transformers import PreTrainedModel

from lfattn.hf.patching import entry
from lfattn.hf.patching.search import holders_of
from lfattn.hf.runtime.state import OTHER_PATCHES, active_adapters, other_patch

# These change no output, at any length that both can read.
_ASIDE = ("format_version", "max_length", "stock_length", "tokenizer_length", "separator", "config")


def listed(model: nn.Module) -> dict[str, entry.Entry | None]:
    """By adapter. None stands for no patch."""
    return dict(vars(model).get(OTHER_PATCHES, {}))


def list_adapter(model: nn.Module, name: str, trained_on: entry.Entry | None) -> bool:
    """Returns whether that is news, and differs from the model's patch."""
    others = listed(model)
    is_news = name not in others
    others[name] = trained_on
    now = _pattern(vars(getattr(model, "config", model)).get(entry.KEY))
    vars(model)[OTHER_PATCHES] = {k: x for k, x in others.items() if _pattern(x) != now}
    return is_news and name in listed(model)


@contextlib.contextmanager
def kept(model: PreTrainedModel, but: Collection[str] | None = None) -> Iterator[None]:
    """Around a change of patch. The adapters named go with it, and by default the active ones."""
    # Prompts lie beside the model, in the module that holds it.
    holders = [model] if "peft_config" in vars(model) else _prompted(model)
    configs = [name for holder in holders for name in getattr(holder, "peft_config", ())]
    going = active_adapters(holders[0]) if but is None and configs else but or ()
    before = model.config.to_dict().get(entry.KEY) if configs else None
    yield
    for name in configs:
        now = vars(model.config).get(entry.KEY)
        if list_adapter(model, name, now if name in going else listed(model).get(name, before)):
            warnings.warn(other_patch(name), stacklevel=4)


def _prompted(model: PreTrainedModel) -> list[nn.Module]:
    holders = holders_of(model) if "peft" in sys.modules else []
    return [x for x in holders if hasattr(x, "prompt_encoder")]


def _pattern(record: object) -> object:
    if not isinstance(record, dict):
        return record
    return {name: _pattern(x) for name, x in record.items() if name not in _ASIDE}
