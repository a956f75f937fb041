"""The settings for what the caller of `patch` left out."""

import dataclasses
import warnings
from collections.abc import Sequence

from lfattn.core.pattern import as_integer
from lfattn.hf.patching import layers
from lfattn.hf.patching.probe import Findings
from lfattn.hf.patching.target import Target
from lfattn.hf.patching.tokenizers import LENGTH, Tokenizer
from lfattn.hf.runtime.settings import ANY, PATTERN_OPTIONS, Settings, usual_overlap
from lfattn.hf.runtime.subclass import Inputs

WINDOW = 512
_NARROW_WINDOW = 128
_USUAL_TRAINED_LENGTH = 512  # for a model that doesn't say, as T5 may not


def settings(
    target: Target, given: Inputs, tokenizers: Sequence[Tokenizer], trial: Findings
) -> Settings:
    windows, earlier = target.own_windows(), target.state and target.state.settings
    trained = given.get("trained_length")
    trained = None if trained is None else as_integer("trained_length", trained)
    found: Inputs = {
        "window": None if "window" in given else _window(target, trained),
        "max_length": _length(target),
        "separator": _separator(target, tokenizers),
        "every_layer": all(windows),
        "stock_length": target.stock_length,
        "overlap": usual_overlap(trained),
        "is_sinusoid": target.tables.is_sinusoid,
        "class_tokens": trial.class_tokens,
        "splits": trial.splits,
    }
    rule = target.family.rule
    found["global_tokens"] = "none" if rule == "class" and not any(trial.class_tokens) else rule
    stock = trial.trained_length or trained_length(target)
    if earlier:
        found["tokenizer_length"] = earlier.tokenizer_length
        found["is_sinusoid"] &= earlier.is_sinusoid or earlier.table_length is None
    elif tokenizers:
        found["tokenizer_length"] = int(tokenizers[0].model_max_length)
    if not any(windows) and given.keys().isdisjoint(PATTERN_OPTIONS):
        found["full_length"] = trained or stock
        found["global_tokens"] = "question" if rule == "ends" else found["global_tokens"]
    asked = Settings(**found | given)
    is_fixed = not target.family.text and (trial.is_only_length or target.family.capped)
    if is_fixed and (asked.max_length or 0) > stock:
        raise target.refusal(
            f"it reads inputs of one size, which make {stock} tokens. Leave max_length out, and "
            "cut a longer input into pieces"
        )
    if not (asked.overlap and target.tables.is_absolute):  # other positions never start again
        return dataclasses.replace(asked, overlap=0)
    return without_overlap(asked, _against_overlap(target, asked))


def without_overlap(settings: Settings, reason: str | None) -> Settings:
    if reason is None or settings.overlap == 0:
        return settings
    warnings.warn(
        f"This model gets overlap=0, since {reason}. It may then miss a name or an answer that "
        "lies across a restart of the positions. Pass overlap=0 to lfattn.patch to accept that.",
        stacklevel=3,
    )
    return dataclasses.replace(settings, overlap=0)


def _against_overlap(target: Target, settings: Settings) -> str | None:
    if target.signature.is_foreign:
        return "its forward is not transformers' own, and may change the mask or the tokens"
    if target.family.appends:
        return target.family.appends
    planned = layers.planned(settings, target.own_windows(), target.heads)
    for band in (x.pattern for x in planned if x.pattern and target.family.banded):
        if max(band.dilation) > 1 or 2 * min(band.left, band.right) < settings.overlap:
            return "its attention weights are a band, which is dilated or narrower than the overlap"
    return None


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
    earlier = target.state and target.state.settings
    if earlier and (earlier.table_length or earlier.asked_length == ANY):
        length = earlier.max_length
    if any(target.own_windows()) or not target.tables.can_grow:
        return length
    return max(LENGTH, length or target.tables.size or 0)


def trained_length(target: Target) -> int:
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
