"""What a tokenizer that we lengthened does in a call, also after it was saved or pickled.

With no limit, it pads as far as stock would. With one, it says when it cuts a text there.
"""

import copy
import functools
import threading
import warnings
import weakref
from typing import Any

from transformers import PreTrainedTokenizerBase

from lfattn.core.checks import MAX_LENGTH
from lfattn.hf import pickling
from lfattn.hf.surgery.subclass import Inputs
from lfattn.hf.surgery.wrapping import Original, wrapped

# Among the tokenizer's arguments, which are saved with it: our limit, and what it had before.
LIMIT, STOCK = "lfattn_max_length", "lfattn_stock"
_METHODS = {
    "__call__": ("text", "text_pair"),
    "encode": ("text", "text_pair"),
    "pad": ("encoded_inputs",),
}
_UNCUT = {"truncation": False, "max_length": None, "padding": False, "pad_to_multiple_of": None}
_UNCUT |= {"return_tensors": None, "verbose": False}
_TEXTS, _TARGETS = ("text", "text_pair"), ("text_target", "text_pair_target")
# A fast tokenizer keeps a call's options, so one thread's second try would cut another's text.
_PADDING = threading.RLock()
_warned: weakref.WeakSet[object] = weakref.WeakSet()
# To measure a text with. A fast tokenizer keeps its last call's options, and threads share it.
_twins: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()


class Mark:
    """Unpickling this imports lfattn, so that a worker's tokenizer does what its parent's did."""

    def __init__(self) -> None:
        watch()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.restore, ("tokenizer mark", {})


def marked(tokenizer: object, name: str) -> Any:
    return getattr(tokenizer, "init_kwargs", {}).get(name)


def mark(tokenizer: object, marks: Inputs) -> None:
    """In place of those that it has."""
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        _warned.discard(tokenizer)
        # Its "max_length" is tokenizer.json's, as that was when it was loaded.
        kept = {
            k: x for k, x in tokenizer.init_kwargs.items() if k not in (LIMIT, STOCK, "max_length")
        }
        tokenizer.init_kwargs = kept | marks
        vars(tokenizer).pop("lfattn_mark", None)
        vars(tokenizer).update({"lfattn_mark": Mark()} if marks else {})


def watch(kind: Any = PreTrainedTokenizerBase) -> None:
    """Those for layouts and tables have methods of their own."""
    if kind.__module__.startswith("transformers."):
        for name in _METHODS.keys() & vars(kind):
            _wrap(kind, name)
    for subclass in kind.__subclasses__():
        watch(subclass)


@functools.cache
def _wrap(kind: Any, name: str) -> None:
    original, around = getattr(kind, name), functools.partial(_encode, name)
    setattr(kind, name, wrapped(original, lambda x, _: marked(x, LIMIT), around, *_METHODS[name]))


def _encode(
    method: str, tokenizer: PreTrainedTokenizerBase, given: Inputs, stock: Original
) -> object:
    """A shorter length of the caller's own is their choice, and overflow loses nothing."""
    limit, length = marked(tokenizer, LIMIT), given.get("max_length") or tokenizer.model_max_length
    if length >= MAX_LENGTH:
        return _without_limit(tokenizer, given | {"max_length": None}, stock)
    found = stock(given)
    may_cut = method != "pad" and not given.get("return_overflowing_tokens")
    if may_cut and length == limit and tokenizer not in _warned and _longest(found) == limit:
        _report_cut(tokenizer, given, limit)
    return found


def _without_limit(tokenizer: PreTrainedTokenizerBase, given: Inputs, stock: Original) -> Any:
    """`padding="max_length"` goes to the stock limit, or to the longest text if that is more."""
    usual = (marked(tokenizer, STOCK) or {}).get("model_max_length", MAX_LENGTH)
    if tokenizer.model_max_length < MAX_LENGTH and "truncation" in given:
        given = given | {"truncation": False}  # the caller has set a limit, and lifts it here
    if given.get("padding") != "max_length":
        return stock(given)
    if given.get("text") is not None and given.get("text_target") is not None:
        texts, targets = (given | dict.fromkeys(x) for x in (_TARGETS, _TEXTS))
        found = _without_limit(tokenizer, texts, stock)
        found["labels"] = _without_limit(tokenizer, targets, stock)["input_ids"]
        return found
    with _PADDING:
        found = stock(given | {"padding": "longest"})
        is_long = usual >= MAX_LENGTH or _longest(found) > usual
        return found if is_long else stock(given | {"max_length": usual})


def _report_cut(tokenizer: PreTrainedTokenizerBase, given: Inputs, limit: int) -> None:
    if (twin := _twins.get(tokenizer)) is None:
        twin = _twins[tokenizer] = copy.deepcopy(tokenizer)
        _warned.add(twin)
    if (length := _longest(twin(**given | _UNCUT))) > limit and tokenizer not in _warned:
        _warned.add(tokenizer)
        _twins.pop(tokenizer, None)
        warnings.warn(
            f"A text of {length} tokens was cut to {limit}, and the rest is not read. Patch the "
            f"model again with max_length={length} or max_length='any'. Later cuts are not "
            "reported.",
            stacklevel=4,
        )


def _longest(encoding: Any) -> int:
    """In real tokens, if it has a mask. `encode` gives the ids alone."""
    encoding = encoding if hasattr(encoding, "keys") else {"input_ids": encoding}
    has_mask = "attention_mask" in encoding
    rows = encoding["attention_mask"] if has_mask else encoding.get("input_ids", [])
    if len(rows) == 0 or not getattr(rows[0], "ndim", isinstance(rows[0], list)):  # one text
        rows = [rows]
    if not has_mask:
        return max(map(len, rows))
    return max(sum(row) if isinstance(row, list) else int(row.sum()) for row in rows)
