"""What `patch` was asked for, checked, as plain Python values."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from lfattn.core.checks import MAX_LENGTH
from lfattn.core.pattern import Dilation, Window, as_integer
from lfattn.hf import pickling

GLOBAL_RULES = ("ends", "first", "question", "first_text", "class", "none")
LAYER_OPTIONS = ("window", "dilation", "block")
PATTERN_OPTIONS: tuple[str, ...] = (*LAYER_OPTIONS, "layers", "global_tokens", "global_projections")
OPTIONS = (*PATTERN_OPTIONS, "max_length", "full_length", "trained_length", "overlap")
OPTIONS += ("balance", "unpad", "pooling")
ANY = "any"  # as a `max_length`. It is held as the op's own limit
USUAL_LENGTH = 512  # of training, for a model that doesn't say, as T5 may not

GlobalTokens = str | tuple[int, ...]
Exceptions = Mapping[int, Mapping[str, int | Sequence[int]]]


@dataclasses.dataclass(frozen=True)
class Settings:
    window: Window | None  # None for the model's own
    dilation: Dilation = 1
    block: int = 1
    layers: Exceptions = dataclasses.field(default_factory=dict)
    global_tokens: GlobalTokens = "ends"
    global_projections: bool = False
    max_length: int | None = None
    trained_length: int | None = None  # a long document's positions repeat below this
    full_length: int | None = None  # documents up to this long get the stock outputs
    separator: int | None = None  # the id of the token that ends each text of a pair
    separator_count: int = 1  # how many of those stand between the two
    every_layer: bool = False  # `window` also replaces the windows that layers were trained with
    unpad: bool = False
    overlap: int = 0  # tokens that are read twice at each restart of the positions
    balance: float = False  # how far, from 0 to 1, global tokens keep their trained share
    pooling: str = "first"  # what the first token's output is: its own, or its document's "mean"
    table_length: int | None = None  # of a position table that stays shorter than `max_length`
    is_sinusoid: bool = False  # that table. A model is patched before its weights are loaded
    splits: bool = False  # as in `Family`, for a model whose trial run showed it
    class_tokens: tuple[int, int] = (1, 0)  # how many come before the input's own, and after them
    asked: tuple[str, ...] = ()  # the options that the caller chose. The rest are defaults
    # What `patch` found, for `unpatch`.
    stock_length: int | None = None
    tokenizer_length: int | None = None

    def __post_init__(self) -> None:
        for name in (x.name for x in dataclasses.fields(self) if x.type == "bool"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, got {getattr(self, name)!r}.")
        if self.pooling not in ("first", "mean"):
            raise ValueError(f"pooling is {self.pooling!r}. Use 'first' or 'mean'.")
        given = (name for name in LAYER_OPTIONS if name != "window" or self.window is not None)
        plain: dict[str, object] = {name: _plain(name, getattr(self, name)) for name in given}
        plain["layers"] = _layers(self.layers)
        plain["global_tokens"] = _global_tokens(self.global_tokens)
        for name in ("max_length", "trained_length", "full_length", "stock_length", "table_length"):
            plain[name] = _length(name, getattr(self, name))
        plain["overlap"] = _overlap(self.overlap, self.trained_length)
        plain["balance"] = _balance(self.balance)
        plain["class_tokens"] = tuple(as_integer("class_tokens", x) for x in self.class_tokens)
        plain["asked"] = tuple(name for name in OPTIONS if name in self.asked)
        for name in ("separator", "separator_count", "tokenizer_length"):
            if getattr(self, name) is not None:
                as_integer(name, getattr(self, name))
        for name, value in plain.items():
            object.__setattr__(self, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.restore, ("settings", vars(self))

    @property
    def rule(self) -> GlobalTokens:
        """A model that keeps its own windows also keeps its own way to choose global tokens."""
        return "none" if self.window is None else self.global_tokens

    @property
    def asked_length(self) -> int | str | None:
        return ANY if self.max_length == MAX_LENGTH else self.max_length

    @property
    def has_blocks(self) -> bool:
        """Their edges lie at fixed places in a row, so its tokens must not be moved."""
        return max([self.block, *(x.get("block", 1) for x in self.layers.values())]) != 1  # type: ignore[type-var]

    @property
    def longest_question(self) -> int:
        return self.full_length or self.trained_length or self.stock_length or USUAL_LENGTH

    def options(self, names: Sequence[str]) -> dict[str, Any]:
        """As `patch` takes them."""
        return {x: self.asked_length if x == "max_length" else getattr(self, x) for x in names}


def restored(**fields: Any) -> Settings:
    """From stored fields. Those of formats 1 to 3 don't say which options were asked for."""
    if "asked" in fields:
        return Settings(**fields)
    if fields.get("global_tokens") == "question":
        fields["global_tokens"] = "first_text"
    # RoBERTa's kin, whose separator has this id, put two between a pair's texts.
    found = Settings(**fields, separator_count=1 + (fields.get("separator") == 2))
    asked = [x for x in ("max_length", "trained_length", "balance", "unpad") if getattr(found, x)]
    if found.full_length is None:
        asked += [x for x in PATTERN_OPTIONS if getattr(found, x) is not None]
    if found.overlap != (found.trained_length or 0) // 8:
        asked.append("overlap")
    return dataclasses.replace(found, asked=tuple(asked))


def _length(name: str, value: object) -> int | None:
    if name == "max_length" and isinstance(value, str):
        if value != ANY:
            raise TypeError(f"max_length must be a Python int or {ANY!r}, got {value!r}.")
        return MAX_LENGTH
    length = None if value is None else as_integer(name, value)
    if length is not None and not 1 <= length <= MAX_LENGTH:
        raise ValueError(f"{name} must be at least 1 and at most {MAX_LENGTH}, got {length}.")
    return length


def _overlap(value: object, trained_length: int | None) -> int:
    overlap, most = as_integer("overlap", value), (trained_length or 0) // 4
    if overlap and trained_length is None:
        raise ValueError(
            "overlap needs trained_length=, which sets where the positions start again. Pass the "
            "longest input that the weights were trained on."
        )
    if not 0 <= overlap <= most:
        raise ValueError(
            f"overlap must be from 0 to {most}, a quarter of trained_length, got {overlap}."
        )
    return overlap


def _balance(value: object) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"balance must be True, False or a number, got {value!r}.")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"balance must be from 0 to 1, got {value}.")
    return value if isinstance(value, bool) else float(value)


def _plain(name: str, value: object) -> int | list[int]:
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [as_integer(name, x) for x in value]
    return as_integer(name, value)


def _layers(layers: object) -> Exceptions:
    example = 'For example, layers={0: {"window": 32}}.'
    if not isinstance(layers, Mapping) or not all(isinstance(x, Mapping) for x in layers.values()):
        raise TypeError(f"layers must map layer numbers to options, got {layers!r}. {example}")
    for index, options in layers.items():
        if unknown := sorted(set(options) - set(LAYER_OPTIONS)):
            raise ValueError(
                f"layers[{index}] sets {unknown[0]!r}. A layer may set: {', '.join(LAYER_OPTIONS)}."
            )
    return {
        as_integer("layers' keys", index): {name: _plain(name, x) for name, x in options.items()}
        for index, options in layers.items()
    }


def _global_tokens(rule: object) -> GlobalTokens:
    if rule is None or isinstance(rule, str):
        if rule is None or rule not in GLOBAL_RULES:
            raise ValueError(
                f"global_tokens is {rule!r}. Use 'ends', 'first', 'question', 'first_text', "
                "'class', 'none', or a list of token ids."
            )
        return rule
    ids = rule if isinstance(rule, Sequence | set | frozenset) else [rule]
    return tuple(sorted({as_integer("global_tokens", x) for x in ids}))
