"""The settings for what the caller of `patch` left out."""

from collections.abc import Sequence

from lfattn.core.pattern import as_integer
from lfattn.hf.patching.target import Target
from lfattn.hf.patching.tokenizers import Tokenizer
from lfattn.hf.runtime.settings import PATTERN_OPTIONS, Settings
from lfattn.hf.runtime.subclass import Inputs

WINDOW = 512
LENGTH = 4096
_NARROW_WINDOW = 128
_USUAL_TRAINED_LENGTH = 512  # for a model that doesn't say, as T5 may not


def settings(target: Target, given: Inputs, tokenizers: Sequence[Tokenizer]) -> Settings:
    windows, earlier = target.own_windows(), target.state and target.state.settings
    trained = given.get("trained_length")
    trained = None if trained is None else as_integer("trained_length", trained)
    found: Inputs = {
        "window": None if "window" in given else _window(target, trained),
        "max_length": _length(target),
        "separator": _separator(target, tokenizers),
        "every_layer": all(windows),
        "stock_length": target.stock_length,
    }
    if earlier:
        found["tokenizer_length"] = earlier.tokenizer_length
    elif tokenizers:
        found["tokenizer_length"] = int(tokenizers[0].model_max_length)
    if not any(windows) and given.keys().isdisjoint(PATTERN_OPTIONS):
        found |= {"global_tokens": "question", "full_length": trained or _trained_length(target)}
    return Settings(**found | given)


def _window(target: Target, trained: int | None) -> int | None:
    if reason := target.family.needs_window and target.family.needs_window(target.config):
        raise target.refusal(reason)
    if any(target.own_windows()):
        return None
    widest = target.stock_length or WINDOW
    if trained is not None:  # by the trials in docs/results.md
        widest = max(trained * 2 // 3, min(trained, _NARROW_WINDOW))
    return min(WINDOW, widest // 2 * 2)


def _length(target: Target) -> int | None:
    length = target.tables.length
    if not target.family.text:
        return None
    if any(target.own_windows()) or not target.tables.can_grow:
        return length
    return max(LENGTH, length or target.tables.size or 0)


def _trained_length(target: Target) -> int:
    if target.family.trained_length is not None:
        return target.family.trained_length(target.config)
    stated = target.stock_length or target.tables.size or vars(target.config).get("n_positions")
    return stated or _USUAL_TRAINED_LENGTH


def _separator(target: Target, tokenizers: Sequence[Tokenizer]) -> int | None:
    names = ("sep_token_id", "eos_token_id")
    found = [getattr(tokenizer, name, None) for tokenizer in tokenizers for name in names]
    found.append(target.state and target.state.settings.separator)
    found += [getattr(target.config, name, None) for name in names]
    return next((x for x in found if isinstance(x, int)), None)
