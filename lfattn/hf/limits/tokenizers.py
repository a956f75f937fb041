"""Raises a tokenizer's limit to its model's, and restores it."""

from collections.abc import Sized
from typing import Any, Protocol, runtime_checkable

from transformers.tokenization_utils_base import VERY_LARGE_INTEGER

from lfattn.core.checks import MAX_LENGTH
from lfattn.hf.limits.encoding import LIMIT, STOCK, mark, marked


@runtime_checkable
class Tokenizer(Protocol):
    model_max_length: int


def checked(given: object) -> Tokenizer:
    tokenizer = getattr(given, "tokenizer", given)  # a processor holds one
    if not isinstance(tokenizer, Tokenizer):
        raise TypeError(
            f"tokenizer must have a model_max_length, got a {type(tokenizer).__name__}. "
            "Pass what AutoTokenizer.from_pretrained returns."
        )
    special = getattr(tokenizer, "all_special_ids", ())
    if isinstance(tokenizer, Sized) and len(tokenizer) <= len(special):
        raise ValueError(
            "tokenizer has only special tokens, as when its folder holds no tokenizer files. "
            "Save the model's tokenizer into that folder, and load it again."
        )
    return tokenizer


def stock_limit(tokenizer: Tokenizer) -> int:
    return int((marked(tokenizer, STOCK) or {}).get("model_max_length", tokenizer.model_max_length))


def separator(tokenizer: Any) -> tuple[int, int] | None:
    """Its id, and how many stand between the texts of a pair."""
    ids = (getattr(tokenizer, name, None) for name in ("sep_token_id", "eos_token_id"))
    if (found := next((x for x in ids if isinstance(x, int)), None)) is None:
        return None
    added = tokenizer.num_special_tokens_to_add
    return found, max(added(pair=True) - added(pair=False), 1)


def lengthen(tokenizer: Tokenizer, length: int, before: int | None = None) -> None:
    """`before` is its stock limit, if it doesn't show that. Also in tokenizer.json, for servers."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    truncation, padding = (getattr(backend, name, None) for name in ("truncation", "padding"))
    stock = {
        "model_max_length": before or tokenizer.model_max_length,
        "truncation": truncation,
        "padding": padding,
    }
    mark(tokenizer, {LIMIT: length, STOCK: marked(tokenizer, STOCK) or stock})
    to_longest = padding and padding | {"length": None}
    if length < MAX_LENGTH:
        _set(tokenizer, length, truncation and truncation | {"max_length": length}, to_longest)
    else:
        _set(tokenizer, VERY_LARGE_INTEGER, None, to_longest)


def restore(tokenizer: Tokenizer, before: int) -> None:
    """`before` is its stock limit, if it doesn't hold that."""
    stock = marked(tokenizer, STOCK) or {
        "model_max_length": before,
        "truncation": None,
        "padding": None,
    }
    mark(tokenizer, {})
    _set(tokenizer, **stock)


def _set(tokenizer: Tokenizer, model_max_length: int, truncation: Any, padding: Any) -> None:
    tokenizer.model_max_length = model_max_length
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None:
        backend.no_truncation()
        backend.no_padding()
        if truncation:
            backend.enable_truncation(**truncation)
        if padding:
            backend.enable_padding(**padding)
