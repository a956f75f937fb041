"""The settings for what the caller of `patch` left out."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from transformers import PreTrainedModel

from lfattn.core.checks import MAX_LENGTH
from lfattn.hf.patching import layers, readings
from lfattn.hf.patching.probe import Findings
from lfattn.hf.patching.target import FOREIGN_FORWARD, Target
from lfattn.hf.state.settings import ANY, OPTIONS, USUAL_LENGTH, Settings
from lfattn.hf.surgery.subclass import Inputs

WINDOW = 512
_NARROW_WINDOW = 128
_WIDEST_BALANCED = 255  # head size
_CHOSEN = (
    "window",
    "global_tokens",
    "max_length",
    "full_length",
    "trained_length",
    "overlap",
    "balance",
)


class Surroundings(NamedTuple):
    """What is known of an encoder beyond itself."""

    task_models: Sequence[PreTrainedModel] = ()  # the other models that hold it
    trial: Findings = Findings()
    limit: int | None = None  # of a sentence model around it
    tokenizer_length: int | None = None
    separator: tuple[int, int] | None = None  # its id, and how many part a pair's texts


def settings(target: Target, given: Inputs, around: Surroundings) -> Settings:
    """A model that is patched already keeps all that the given options don't bear on."""
    separator, count = around.separator or _separator(target)
    facts: Inputs = {
        "separator": separator,
        "separator_count": count,
        "every_layer": all(target.own_windows()),
        "stock_length": target.stock_length,
        "tokenizer_length": around.tokenizer_length,
        "is_sinusoid": target.tables.is_sinusoid,
        "class_tokens": around.trial.class_tokens,
        "splits": around.trial.splits,
    }
    if target.state is None:
        found = _completed(target, given, around)
    else:
        earlier = target.settings()
        asked = earlier.options(earlier.asked)
        found = earlier.options(OPTIONS) | _changes(target, asked, given, around) | given
        given = asked | given
        facts["tokenizer_length"] = earlier.tokenizer_length
        facts["is_sinusoid"] &= earlier.is_sinusoid or earlier.table_length is None
    result = Settings(**found | facts, asked=tuple(given))
    _check_size(target, result, around.trial)
    has_overlap = target.tables.is_absolute and not against_overlap(target, result)
    return result if has_overlap else dataclasses.replace(result, overlap=0)


def options(target: Target, task_models: Sequence[PreTrainedModel]) -> Inputs:
    """Those that give a stock model this one's attention. Defaults are left out where they do."""
    now, around = target.settings(), Surroundings(task_models)
    found = now.options([*now.asked, "max_length"] + ["layers"] * bool(now.layers))
    again = Settings(
        **_completed(target, {k: x for k, x in found.items() if x is not None}, around)
    )
    if now.window is None and again.window is not None:  # full layers stay so at every length
        found["full_length"] = MAX_LENGTH
    elif again.options(_CHOSEN) != now.options(_CHOSEN):
        found = now.options(_CHOSEN) | found
    return {"trained_length": None} | found


def _changes(target: Target, asked: Inputs, given: Inputs, around: Surroundings) -> Inputs:
    """The defaults that the options, or a new head, change. The global tokens stay as they are."""
    models = [target.model, *around.task_models]
    earlier = readings.earlier_reading(models, bool(target.settings().balance))
    before = _completed(target, asked, around, earlier)
    after = _completed(target, asked | given, around)
    changes = {name: x for name, x in after.items() if x != before.get(name)}
    if None not in (before["window"], after["window"]):
        changes.pop("global_tokens", None)
    return changes


def _completed(
    target: Target, given: Inputs, around: Surroundings, reading: readings.Reading | None = None
) -> Inputs:
    """`given`, with the other options' defaults."""
    fields: Inputs = {"window": None, **given, "overlap": 0}
    checked = Settings(**fields)
    family, windows = target.family, target.own_windows()
    stock = stock_length(target, around.trial)
    if around.limit and not any(windows):
        stock = min(stock, around.limit)
    trained, is_named = checked.trained_length, _names_pattern(checked)
    # The paper's model, whose positions run through a table of their own, is for training.
    has_grown = (target.tables.length or 0) > (target.stock_length or 0)
    is_paper = is_named or checked.asked_length not in (None, ANY) or has_grown
    reading = reading or readings.reading_for([target.model, *around.task_models])
    is_bare_text = family.text and not (is_paper or any(windows))

    found: Inputs = {
        "max_length": _length(target),
        "trained_length": trained,
        "overlap": (trained or 0) // 8,
    }
    # Relative positions never start again, so there the period only sets the window.
    has_period = target.is_placed if target.tables.is_absolute else stock <= USUAL_LENGTH
    if is_bare_text and trained is None and has_period:
        period = found["trained_length"] = min(reading.period or stock, stock)
        found["overlap"] = period // 8 * reading.has_overlap
    has_balance = is_bare_text and reading.balance and _can_balance(target)
    found["balance"] = has_balance and reading.balance
    if "window" not in given:
        # A pretrained encoder has seen every distance, and does best with the widest window.
        is_tuned = trained or reading.period or around.limit
        found["window"] = _window(target, found["trained_length"] if is_tuned else None, is_named)
        if _has_full_layers_too(target) and not is_paper:
            found["window"] = (trained or stock) // 2 * 2
    keeps_short = not is_named and found["window"] is not None
    found["full_length"] = (trained or stock) if keeps_short else None

    rule = family.rule
    if rule == "class" and not any(_class_tokens(target, around)):
        rule = "none"
    if rule == "ends" and keeps_short:
        rule = "question"
    return found | {"global_tokens": rule} | given


def _names_pattern(x: Settings) -> bool:
    """Whether the caller's options change the pattern, which then holds at every length."""
    for options in ({"dilation": x.dilation, "block": x.block}, *x.layers.values()):
        for name, value in options.items():
            values = value if isinstance(value, Sequence) else [value]
            if name == "window" or max(values, default=1) != 1:
                return True
    return x.window is not None or x.global_projections


def _has_full_layers_too(target: Target) -> bool:
    return any(windows := target.own_windows()) and not all(windows)


def _window(target: Target, period: int | None, is_named: bool) -> int | None:
    if reason := target.family.needs_window and target.family.needs_window(target.config):
        raise target.refusal(reason)
    # An image's neighbours are not those of a band, and no window serves one untrained.
    is_image = not (target.family.text or target.hears)
    if any(target.own_windows()) or (is_image and not is_named and period is None):
        return None
    widest = target.stock_length or WINDOW
    if period is not None:  # by the trials in docs/defaults.md
        widest = max(period * 2 // 3, min(period, _NARROW_WINDOW))
    return min(WINDOW, widest // 2 * 2)


def _length(target: Target) -> int | str | None:
    if not target.family.text:
        return None
    return ANY if target.tables.can_grow or target.tables.limit is None else target.tables.length


def _class_tokens(target: Target, around: Surroundings) -> tuple[int, int]:
    return target.state.settings.class_tokens if target.state else around.trial.class_tokens


def _can_balance(target: Target) -> bool:
    config = target.config
    size = getattr(config, "head_dim", None) or config.hidden_size // target.heads
    is_capped = getattr(config, "attn_logit_softcapping", None)
    return target.can_balance and size <= _WIDEST_BALANCED and not is_capped


def stock_length(target: Target, trial: Findings) -> int:
    """The longest input that the stock model was made for."""
    if trial.trained_length is not None:
        return trial.trained_length
    if target.family.trained_length is not None:
        return target.family.trained_length(target.config)
    stated = target.stock_length or target.tables.size or vars(target.config).get("n_positions")
    return stated or USUAL_LENGTH


def _check_size(target: Target, settings: Settings, trial: Findings) -> None:
    is_fixed = not target.family.text and (trial.is_only_length or target.family.capped)
    if is_fixed and (settings.max_length or 0) > (stock := stock_length(target, trial)):
        raise target.refusal(
            f"it reads inputs of one size, which make {stock} tokens. Leave max_length out, and "
            "cut a longer input into pieces"
        )


def against_overlap(target: Target, settings: Settings) -> str | None:
    if target.signature.is_foreign:
        return FOREIGN_FORWARD
    if target.family.appends:
        return target.family.appends
    planned = layers.planned(settings, target.own_windows(), target.heads)
    for band in (x.pattern for x in planned if x.pattern and target.family.banded):
        if max(band.dilation) > 1 or 2 * min(band.left, band.right) < settings.overlap:
            return "its attention weights are a band, which is dilated or narrower than the overlap"
    return None


def _separator(target: Target) -> tuple[int | None, int]:
    """With no tokenizer to ask. RoBERTa's kin, known by their ids, put two between texts."""
    if target.state is not None and target.state.settings.separator is not None:
        return target.state.settings.separator, target.state.settings.separator_count
    found = (getattr(target.config, name, None) for name in ("sep_token_id", "eos_token_id"))
    separator = next((x for x in found if isinstance(x, int)), None)
    return separator, 1 + ((getattr(target.config, "bos_token_id", None), separator) == (0, 2))
