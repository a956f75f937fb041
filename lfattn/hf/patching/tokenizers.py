"""The length at which a model's tokenizers truncate follows the patch."""

import weakref
from collections.abc import Sequence, Sized
from typing import Protocol, runtime_checkable

from torch import nn

from lfattn.core.checks import MAX_LENGTH
from lfattn.hf.patching.plan import Plan


@runtime_checkable
class Tokenizer(Protocol):
    model_max_length: int


# By encoder, the tokenizers that were passed to `patch`, and the lengths that they had.
_passed: weakref.WeakKeyDictionary[nn.Module, list[tuple[Tokenizer, int]]]
_passed = weakref.WeakKeyDictionary()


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


def restore(encoder: nn.Module) -> None:
    for tokenizer, length in _passed.pop(encoder, []):
        tokenizer.model_max_length = length


def lengthen(given: list[Tokenizer], plans: Sequence[Plan], was_asked: bool) -> None:
    for tokenizer in given:
        lengths = []
        for plan in plans:
            target, settings, now = plan.target, plan.settings, tokenizer.model_max_length
            before = now if target.state is None else settings.tokenizer_length or now
            found = _remember(target.encoder, tokenizer, before)
            if settings.max_length is not None:
                reach = None if target.tables.limit is None else settings.stock_length
                lengths.append(_new_length(found, settings.max_length, reach, was_asked))
        if lengths:
            tokenizer.model_max_length = min(lengths)


def _new_length(found: int, wanted: int, reach: int | None, was_asked: bool) -> int:
    """Never less than the stock model could `reach` with the length that was `found`."""
    if found > MAX_LENGTH and reach is None:  # transformers' mark for no limit
        return wanted if was_asked else found
    return max(wanted, min(found, reach or found))
