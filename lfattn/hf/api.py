"""`patch` and `unpatch`. All that can fail happens before the first change to the model."""

import warnings
from collections.abc import Sequence
from typing import TypeVar

from torch import nn

from lfattn.hf.patching import entry, probe, tokenizers
from lfattn.hf.patching.plan import Plan, strip
from lfattn.hf.patching.search import targets
from lfattn.hf.patching.target import Target
from lfattn.hf.runtime.settings import Exceptions, Settings
from lfattn.pattern import Dilation, Window

DEFAULT_WINDOW = 512
DEFAULT_LENGTH = 4096

Model = TypeVar("Model", bound=nn.Module)


def patch(
    model: Model,
    *,
    window: Window | None = None,
    dilation: Dilation = 1,
    block: int = 1,
    layers: Exceptions | None = None,
    global_tokens: str | Sequence[int] = "ends",
    global_projections: bool = False,
    max_length: int | None = None,
    tokenizer: object = None,
) -> Model:
    """Give a Hugging Face encoder Longformer attention, in place. Patching again replaces this.

    Args:
        model: a `PreTrainedModel`, or a module that holds one.
        window: as in `sliding_window`. By default 512, or the trained length if that is less.
            A model trained with windows keeps them, and this then goes to its full layers.
        dilation: as in `sliding_window`.
        block: as in `sliding_window`.
        layers: exceptions to those three by layer, such as `{0: {"window": 32}}`.
        global_tokens: which tokens are global when a call brings no `global_attention_mask`:
            each document's `"ends"`, its `"first"`, `"none"`, or those with the given ids.
        global_projections: add separate query, key and value weights for the global tokens' rows,
            starting as copies.
        max_length: the position table grows to this by copying; 4096 by default.
        tokenizer: its `model_max_length` is raised to the model's.

    Returns:
        `model`.

    Raises:
        UnsupportedModelError: with the reason. The model is left as it was.
    """
    passed = [] if tokenizer is None else [tokenizers.checked(tokenizer)]
    found = targets(model)
    held, plans = tokenizers.held_by(model), []
    for target, heads in found:
        settings = Settings(
            _default_window(target) if window is None else window,
            dilation,
            block,
            {} if layers is None else layers,
            global_tokens,  # type: ignore[arg-type]
            global_projections,
            _default_length(target) if max_length is None else max_length,
            every_layer=all(target.own_windows()),
            stock_length=target.stock_length,
            tokenizer_length=_stock_tokenizer_length(target, [*held, *passed]),
        )
        plans.append(Plan(target, settings, heads))
        probe.verify(target, settings)
    for plan in plans:
        for message in plan.warnings():
            warnings.warn(message, stacklevel=2)
    for plan in plans:
        plan.apply()
    for each in (*held, *passed):
        _lengthen(each, plans, max_length is not None)
    return model


def unpatch(model: Model) -> Model:
    """Restore stock attention and the length limits, dropping the weights that `patch` added."""
    for target, heads in targets(model):
        if target.state is not None or hasattr(target.model.config, entry.KEY):
            target.check_unwrapped()
            resize = target.tables.resized(target.stock_length, 1)
            resize(strip(target, heads))
        if target.state is not None:
            for tokenizer in tokenizers.held_by(model):
                shorter = min(tokenizer.model_max_length, target.stock_length or DEFAULT_LENGTH)
                tokenizer.model_max_length = target.state.settings.tokenizer_length or shorter
            tokenizers.restore(target.encoder)
    return model


def _stock_tokenizer_length(target: Target, found: list[tokenizers.Tokenizer]) -> int | None:
    if target.state is not None:
        return target.state.settings.tokenizer_length
    return int(found[0].model_max_length) if found else None


def _lengthen(tokenizer: tokenizers.Tokenizer, plans: list[Plan], was_asked: bool) -> None:
    lengths = []
    for plan in plans:
        target, settings, now = plan.target, plan.settings, tokenizer.model_max_length
        before = now if target.state is None else settings.tokenizer_length or now
        found = tokenizers.remember(target.encoder, tokenizer, before)
        if settings.max_length is not None:
            reach = None if target.tables.limit is None else settings.stock_length
            lengths.append(tokenizers.new_length(found, settings.max_length, reach, was_asked))
    if lengths:
        tokenizer.model_max_length = min(lengths)


def _default_window(target: Target) -> int | None:
    if reason := target.family.needs_window and target.family.needs_window(target.config):
        raise target.refusal(reason)
    if any(target.own_windows()):
        return None
    return min(DEFAULT_WINDOW, (target.stock_length or DEFAULT_WINDOW) // 2 * 2)


def _default_length(target: Target) -> int | None:
    length = target.tables.length
    if not target.family.text:
        return None
    if any(target.own_windows()) or not target.tables.can_grow:
        return length
    return max(DEFAULT_LENGTH, length or target.tables.size or 0)
