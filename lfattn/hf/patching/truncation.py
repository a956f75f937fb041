"""A tokenizer that we lengthened says when it cuts a text, also after it was saved and loaded."""

import copy
import functools
import warnings
import weakref
from typing import Any

from torch import nn
from transformers import PreTrainedTokenizerBase

from lfattn.core.checks import MAX_LENGTH
from lfattn.hf.runtime.state import STATE, patched_encoders
from lfattn.hf.runtime.subclass import Inputs
from lfattn.hf.runtime.wrapping import Original, wrapped

_MARK = "lfattn_max_length"  # among the tokenizer's arguments, which are saved with it
_UNCUT = {"truncation": False, "max_length": None, "padding": False, "pad_to_multiple_of": None}
_UNCUT |= {"return_tensors": None, "verbose": False}
_warned: weakref.WeakSet[object] = weakref.WeakSet()
# To measure a text with. A fast tokenizer keeps its last call's options, and threads share it.
_twins: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()


def mark(tokenizer: object, length: int | None) -> None:
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        watch()
        _warned.discard(tokenizer)
        # Its "max_length" is tokenizer.json's, as that was when it was loaded.
        kept = {k: x for k, x in tokenizer.init_kwargs.items() if k not in (_MARK, "max_length")}
        tokenizer.init_kwargs = kept | ({} if length is None else {_MARK: length})


def watch(kind: Any = PreTrainedTokenizerBase) -> None:
    """Not before a process has a patched model, since it stands around every tokenizer."""
    _watch_wrappers()
    # Those for layouts and tables have their own.
    if "__call__" in vars(kind) and kind.__module__.startswith("transformers."):
        _wrap(kind)
    for subclass in kind.__subclasses__():
        watch(subclass)


@functools.cache
def _wrap(kind: Any) -> None:
    kind.__call__ = wrapped(kind.__call__, _is_watched, _encode, "text", "text_pair")


@functools.cache
def _watch_wrappers() -> None:
    nn.modules.module.register_module_module_registration_hook(_lift_cap)


def _is_watched(tokenizer: object, _: object) -> bool:
    return _MARK in getattr(tokenizer, "init_kwargs", ()) and tokenizer not in _warned


def _encode(tokenizer: PreTrainedTokenizerBase, given: Inputs, stock: Original) -> object:
    """A shorter length of the caller's own is their choice, and overflow loses nothing."""
    found, limit = stock(given), tokenizer.init_kwargs[_MARK]
    is_ours = (given.get("max_length") or tokenizer.model_max_length) == limit
    if is_ours and not given.get("return_overflowing_tokens") and _longest(found) == limit:
        if (twin := _twins.get(tokenizer)) is None:
            twin = _twins[tokenizer] = copy.deepcopy(tokenizer)
            _warned.add(twin)
        length = _longest(twin(**given | _UNCUT))
        if length > limit and tokenizer not in _warned:
            _warned.add(tokenizer)
            _twins.pop(tokenizer, None)
            warnings.warn(
                f"A text of {length} tokens was cut to {limit}, and the rest is not read. Patch "
                f"the model again with max_length={length} or max_length='any', and its other "
                "options. Later cuts are not reported.",
                stacklevel=3,
            )
    return found


def _longest(encoding: Any) -> int:
    """In real tokens, if it has a mask."""
    has_mask = "attention_mask" in encoding
    rows = encoding["attention_mask"] if has_mask else encoding.get("input_ids", [])
    if len(rows) == 0 or not hasattr(rows[0], "__len__"):  # one text
        rows = [rows]
    if not has_mask:
        return max(map(len, rows))
    return max(sum(row) if isinstance(row, list) else int(row.sum()) for row in rows)


def _lift_cap(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """Sentence Transformers lowers a loaded tokenizer's limit to the position table's size."""
    if module is None or not hasattr(type(module), "max_seq_length"):
        return
    for encoder in patched_encoders(module):
        tokenizer = getattr(module, "tokenizer", None)
        size = getattr(getattr(encoder, "config", None), "max_position_embeddings", None)
        reach = getattr(encoder, STATE).settings.max_length or 0
        if isinstance(tokenizer, PreTrainedTokenizerBase) and size == tokenizer.model_max_length:
            saved = tokenizer.init_kwargs.get("model_max_length") or 0
            if size < min(saved, reach) and (saved <= reach or reach == MAX_LENGTH):
                tokenizer.model_max_length = saved
