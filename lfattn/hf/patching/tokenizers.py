"""The lengths at which a model's tokenizers and wrappers truncate follow the patch."""

import weakref
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, Protocol, runtime_checkable

from torch import nn
from transformers.tokenization_utils_base import VERY_LARGE_INTEGER

from lfattn.core.checks import MAX_LENGTH
from lfattn.hf.patching import truncation
from lfattn.hf.patching.plan import PatchPlan
from lfattn.hf.patching.target import Target

LENGTH = 4096  # the default `max_length`


@runtime_checkable
class Tokenizer(Protocol):
    model_max_length: int


# By encoder, the tokenizers that were passed to `patch`, and the lengths that they had.
_passed: weakref.WeakKeyDictionary[nn.Module, list[tuple[Tokenizer, int]]]
_passed = weakref.WeakKeyDictionary()
# By wrapper, its own limits as they were.
_own: weakref.WeakKeyDictionary[nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()


def checked(given: object) -> Tokenizer:
    tokenizer = getattr(given, "tokenizer", given)  # a processor holds one
    if not isinstance(tokenizer, Tokenizer):
        raise TypeError(
            f"tokenizer must have a model_max_length, got a {type(tokenizer).__name__}. "
            "Pass what AutoTokenizer.from_pretrained returns."
        )
    if isinstance(tokenizer, Sized) and len(tokenizer) <= len(
        getattr(tokenizer, "all_special_ids", ())
    ):
        raise ValueError(
            "tokenizer has only special tokens, as when its folder holds no tokenizer files. "
            "Save the model's tokenizer into that folder, and load it again."
        )
    return tokenizer


def held_by(model: nn.Module) -> list[Tokenizer]:
    """A SentenceTransformer holds its tokenizer, and truncates to that one's length."""
    found = (getattr(m, "tokenizer", None) for m in model.modules() if hasattr(m, "max_seq_length"))
    return [x for x in found if isinstance(x, Tokenizer)]


def _remember(encoder: nn.Module, tokenizer: Tokenizer, length: int) -> int:
    """Returns the length that it had before the first patch."""
    known = _passed.setdefault(encoder, [])
    if not any(other is tokenizer for other, _ in known):
        known.append((tokenizer, length))
    return next(found for other, found in known if other is tokenizer)


def restore(model: nn.Module, target: Target) -> None:
    """`target` is as it was while patched."""
    assert target.state is not None
    for tokenizer in held_by(model):
        shorter = min(tokenizer.model_max_length, target.stock_length or LENGTH)
        _set(tokenizer, target.state.settings.tokenizer_length or shorter, is_ours=False)
    for tokenizer, length in _passed.pop(target.encoder, []):
        _set(tokenizer, length, is_ours=False)
    if limit := min((x.model_max_length for x in held_by(model)), default=None):
        for module in _wrappers(model):
            lowered = changed_limits(vars(module), lambda x: min(x, limit))
            vars(module).update(lowered | _own.pop(module, {}))


def lengthen(
    model: nn.Module, passed: list[Tokenizer], plans: Sequence[PatchPlan], was_asked: bool
) -> None:
    """Those that `model` holds, and those `passed`."""
    for tokenizer in (*held_by(model), *passed):
        lengths = []
        for plan in plans:
            target, settings, now = plan.target, plan.settings, tokenizer.model_max_length
            before = now if target.state is None else settings.tokenizer_length or now
            found = _remember(target.encoder, tokenizer, before)
            if settings.max_length is not None:
                reach = None if target.tables.limit is None else settings.stock_length
                lengths.append(_new_length(found, settings.max_length, reach, was_asked))
        if lengths:
            _set(tokenizer, min(lengths), is_ours=True)
    limit = min((x.model_max_length for x in held_by(model)), default=None)
    if limit and any(plan.settings.max_length for plan in plans):
        for module in _wrappers(model):
            own = _own.setdefault(module, changed_limits(vars(module), lambda x: x))
            raised = changed_limits(vars(module) | own, lambda x: max(x, min(limit, MAX_LENGTH)))
            vars(module).update(raised)


def _wrappers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(module, "max_seq_length")]


def changed_limits(settings: Mapping[str, Any], change: Callable[[int], int]) -> dict[str, Any]:
    """The limits among a wrapper's attributes or saved settings, besides its tokenizer's."""
    # PyLate, which has this setting, pads every query to `query_length`.
    pads_queries = "attend_to_expansion_tokens" in settings
    names = ["document_length"] if pads_queries else ["document_length", "query_length"]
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


def _set(tokenizer: Tokenizer, length: int, is_ours: bool) -> None:
    """Also in tokenizer.json, which servers read without transformers."""
    has_limit = length < MAX_LENGTH
    tokenizer.model_max_length = length if has_limit else max(length, VERY_LARGE_INTEGER)
    truncation.mark(tokenizer, length if is_ours and has_limit else None)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None and backend.truncation and has_limit:
        backend.enable_truncation(**backend.truncation | {"max_length": length})
    elif backend is not None and not has_limit:
        backend.no_truncation()
    if backend is not None and backend.padding:
        backend.enable_padding(**backend.padding | {"length": None})


def _new_length(found: int, wanted: int, reach: int | None, was_asked: bool) -> int:
    """Never less than the stock model could `reach` with the length that was `found`."""
    if found > MAX_LENGTH and reach is None:  # transformers' mark for no limit
        return wanted if was_asked else found
    return max(wanted, min(found, reach or found))
