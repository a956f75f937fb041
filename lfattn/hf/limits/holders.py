"""A module that cuts texts for a patched model, such as a sentence model, follows its limit."""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from lfattn.core.checks import MAX_LENGTH
from lfattn.hf.limits import tokenizers
from lfattn.hf.limits.encoding import LIMIT, STOCK, marked
from lfattn.hf.limits.tokenizers import Tokenizer
from lfattn.hf.state.patched import STATE, patched_encoders
from lfattn.hf.state.settings import Settings

_OWN = "lfattn_own_limits"  # on a wrapper: those besides its tokenizer's, as they were
# By encoder, the tokenizers that were passed to `patch` with it.
_passed: weakref.WeakKeyDictionary[nn.Module, list[Tokenizer]] = weakref.WeakKeyDictionary()


def wrappers_around(encoder: nn.Module, outermost: Sequence[nn.Module]) -> list[nn.Module]:
    """Those that tokenize for it: a sentence model's first module, or a GLiNER."""
    modules = dict.fromkeys(x for top in outermost for x in top.modules())
    found = [x for x in modules if tokenizer_of(x) is not None and encoder in x.modules()]
    return [x for x in found if not any(inner is not x and inner in x.modules() for inner in found)]


def tokenizer_of(wrapper: nn.Module) -> Tokenizer | None:
    if hasattr(type(wrapper), "max_seq_length") or "max_seq_length" in vars(wrapper):
        found = getattr(wrapper, "tokenizer", None)
    else:
        found = getattr(vars(wrapper).get("data_processor"), "transformer_tokenizer", None)
    return found if isinstance(found, Tokenizer) else None


def tokenizers_of(wrappers: Sequence[nn.Module]) -> list[Tokenizer]:
    return [x for x in map(tokenizer_of, wrappers) if x is not None]


def separator(wrappers: Sequence[nn.Module], others: Sequence[Tokenizer]) -> tuple[int, int] | None:
    """GLiNER ends its labels with a token of its own."""
    for wrapper in wrappers:
        if (processor := vars(wrapper).get("data_processor")) is not None:
            return processor.transformer_tokenizer.convert_tokens_to_ids(processor.sep_token), 1
    return next(
        filter(None, map(tokenizers.separator, [*map(tokenizer_of, wrappers), *others])), None
    )


def lengthen(
    encoder: nn.Module,
    wrappers: Sequence[nn.Module],
    passed: Sequence[Tokenizer] = (),
    is_asked: bool = False,
) -> None:
    """Unless a length `is_asked` for, a limit that the user has set since the last patch stays."""
    watch_wrappers()
    known = _passed.setdefault(encoder, [])
    known += [x for x in passed if not any(x is other for other in known)]
    settings = getattr(encoder, STATE).settings
    if not reads_text(encoder):
        return
    for tokenizer in (*tokenizers_of(wrappers), *known):
        if is_asked or not marked(tokenizer, LIMIT) or is_behind(tokenizer, [encoder]):
            lengthen_for(tokenizer, [encoder])
    for holder in _limit_holders(wrappers):
        own = holder.setdefault(_OWN, changed_limits(holder, lambda x: x))
        holder.update(changed_limits(holder | own, lambda x: max(x, settings.max_length)))


def lengthen_for(tokenizer: Tokenizer, encoders: Sequence[nn.Module]) -> None:
    before = _stock_limit(tokenizer, getattr(encoders[0], STATE).settings)
    tokenizers.lengthen(tokenizer, _reach(tokenizer, encoders), before)


def restore(
    encoder: nn.Module,
    settings: Settings,
    wrappers: Sequence[nn.Module],
    passed: Sequence[Tokenizer],
) -> None:
    """`settings` are those that it had while patched."""
    held = tokenizers_of(wrappers)
    for tokenizer in {id(x): x for x in (*held, *passed, *_passed.pop(encoder, []))}.values():
        is_shared = any(x is tokenizer for others in _passed.values() for x in others)
        if settings.max_length is not None and not is_shared:
            tokenizers.restore(tokenizer, _stock_limit(tokenizer, settings))
    limit = min((x.model_max_length for x in held), default=MAX_LENGTH)
    for holder in _limit_holders(wrappers):
        holder.update(changed_limits(holder, lambda x: min(x, limit)) | holder.pop(_OWN, {}))


def _stock_limit(tokenizer: Tokenizer, settings: Settings) -> int:
    """One that was lengthened before format 4 doesn't hold it."""
    now, saved = tokenizers.stock_limit(tokenizer), marked(tokenizer, "model_max_length") or 0
    was_lengthened = marked(tokenizer, LIMIT) or max(now, saved) >= (settings.max_length or 0)
    if marked(tokenizer, STOCK) or not was_lengthened:
        return now
    return settings.tokenizer_length or min(now, settings.stock_length or now)


def reads_text(encoder: nn.Module) -> bool:
    state = getattr(encoder, STATE)
    return bool(state.text and state.settings.max_length)


def _reach(tokenizer: Tokenizer, encoders: Sequence[nn.Module]) -> int:
    """It is never less than the stock model read with this tokenizer."""
    found = []
    for settings in (getattr(x, STATE).settings for x in encoders):
        stock = min(_stock_limit(tokenizer, settings), settings.stock_length or MAX_LENGTH)
        found.append(max(settings.max_length, stock if stock < MAX_LENGTH else 0))
    return int(min(found))


def _limit_holders(wrappers: Sequence[nn.Module]) -> Iterator[dict[str, Any]]:
    for wrapper in wrappers:
        processor = vars(wrapper).get("data_processor")
        yield vars(wrapper if processor is None else processor.config)


def changed_limits(settings: Mapping[str, Any], change: Callable[[int], int]) -> dict[str, Any]:
    """The limits among a wrapper's attributes or saved settings, besides its tokenizer's."""
    # PyLate, which has this setting, pads every query to `query_length`.
    pads_queries = "attend_to_expansion_tokens" in settings
    names = ["document_length", "max_len"] + ["query_length"] * (not pads_queries)
    found = {x: change(settings[x]) for x in names if isinstance(settings.get(x), int)}
    if options := settings.get("processing_kwargs"):
        options = {kind: _changed(kind, x, change) for kind, x in options.items()}
        return found | {"processing_kwargs": options}
    return found


def _changed(kind: str, options: dict[str, Any], change: Callable[[int], int]) -> dict[str, Any]:
    if kind not in ("text", "common") or not options.get("max_length"):
        return options
    length = change(options["max_length"])
    is_fixed = options.get("padding") == "max_length" and length > options["max_length"]
    return options | {"max_length": length} | ({"padding": True} if is_fixed else {})


def is_behind(tokenizer: Tokenizer, encoders: Sequence[nn.Module]) -> bool:
    """A limit that the user set on a lengthened tokenizer is their choice."""
    if limit := marked(tokenizer, LIMIT):
        return bool(limit != _reach(tokenizer, encoders))
    # Before format 4, whose patches all count as having asked for a length, it may have no mark.
    settings, now = getattr(encoders[0], STATE).settings, tokenizer.model_max_length
    if "max_length" not in settings.asked or settings.tokenizer_length is None:
        return True
    size = getattr(getattr(encoders[0], "config", None), "max_position_embeddings", None)
    return now in (settings.tokenizer_length, settings.stock_length, size) or now >= MAX_LENGTH


@functools.cache
def watch_wrappers() -> None:
    """Not before a process has a patched model, since it sees every module that is built."""
    nn.modules.module.register_module_module_registration_hook(_follow)


def _follow(parent: nn.Module, name: str, wrapper: nn.Module | None) -> None:
    """For a sentence model that is built around a patched one, or loads it."""
    if wrapper is None or not hasattr(type(wrapper), "max_seq_length"):
        return
    tokenizer, encoders = tokenizer_of(wrapper), [*filter(reads_text, patched_encoders(wrapper))]
    if tokenizer is None or len(encoders) != 1:
        return
    size = getattr(getattr(encoders[0], "config", None), "max_position_embeddings", None)
    saved = marked(tokenizer, "model_max_length") or 0
    # It lowers a loaded tokenizer's limit to the position table's size.
    if size == tokenizer.model_max_length < saved and (
        saved < MAX_LENGTH or marked(tokenizer, LIMIT)
    ):
        tokenizer.model_max_length = saved
    if is_behind(tokenizer, encoders):
        lengthen(encoders[0], wrappers_around(encoders[0], [wrapper]))
