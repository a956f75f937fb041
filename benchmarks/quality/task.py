"""What the tasks share: one model, items of given lengths, and several ways to read them."""

import abc
import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import torch
from transformers import AutoTokenizer, PreTrainedModel

import lfattn
from benchmarks.quality.texts import Source

TRUNCATED, CHUNKS = "stock, truncated", "stock, in chunks"
BARE = "bare patch"
LONGEST = 4096  # of the items that are made from running text
WHOLE = 2**29  # as a limit, none
_WINDOW_SHARES = ((1, 3), (1, 2), (2, 3), (1, 1))  # of the trained length
_OVERLAP_SHARES = (32, 16, 8, 4)

Output = TypeVar("Output")
Method = Callable[[int], Output]  # takes an item's number


class Task(abc.ABC, Generic[Output]):
    MODEL: ClassVar[str]
    HEAD: ClassVar[Any]  # an auto class
    METRIC: ClassVar[str]
    TRAINED_LENGTH: ClassVar[int]
    PERIODS: ClassVar[tuple[int, ...]] = (128, 256, 512)  # the candidates for the default
    BALANCES: ClassVar[tuple[float, ...]] = (0,)
    HAS_OVERLAP: ClassVar[bool] = False

    def __init__(self, words: list[str], lengths: Sequence[int], seed: int) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(self.MODEL)
        self.stock = self.HEAD.from_pretrained(self.MODEL).eval()
        self.source, self.lengths = Source(words, self.tokenizer, seed), lengths
        self.hidden: list[int] = []  # the items whose evidence truncation cuts off
        self.make_items()

    @abc.abstractmethod
    def make_items(self) -> None: ...

    @abc.abstractmethod
    def read(self, model: PreTrainedModel, limit: int, item: int) -> Output:
        """In one pass of at most `limit` tokens."""

    @abc.abstractmethod
    def read_in_chunks(self, item: int) -> Output: ...

    @abc.abstractmethod
    def score(self, outputs: Sequence[Output], items: Sequence[int]) -> float:
        """From 0 to 1, over these items. `outputs` has every item's."""

    def details(self, name: str, outputs: dict[str, Sequence[Output]]) -> dict[str, Any]:
        """More figures for the method of this name. `outputs` has every method's."""
        return {}

    @property
    def stock_limit(self) -> int:
        return 512

    def methods(self) -> dict[str, Method[Output]]:
        return {
            TRUNCATED: functools.partial(self.read, self.stock, self.stock_limit),
            CHUNKS: self.read_in_chunks,
            BARE: self.patched(),
        }

    def periods(self) -> dict[str, Method[Output]]:
        """The candidates for this head's period of the positions, and its balance."""
        return {CHUNKS: self.read_in_chunks} | {
            f"period {period}" + (f", balance {balance}" if balance else ""): self.patched(
                full_length=max(self.stock_limit, period),
                trained_length=period,
                overlap=period // 8 * self.HAS_OVERLAP,
                balance=balance,
            )
            for period, balance in itertools.product(self.PERIODS, self.BALANCES)
        }

    def windows(self) -> dict[str, Method[Output]]:
        """The candidates for the default window that goes with `trained_length`."""
        length = self.TRAINED_LENGTH
        return {CHUNKS: self.read_in_chunks} | {
            f"window {part}/{whole} of the trained length": self.patched(
                trained_length=length,
                window=length * part // whole // 2 * 2,
                global_tokens="question",
                overlap=0,
            )
            for part, whole in _WINDOW_SHARES
        }

    def overlaps(self) -> dict[str, Method[Output]]:
        """The candidates for the default overlap."""
        length = self.TRAINED_LENGTH
        candidates = [0, *(length // share for share in _OVERLAP_SHARES)]
        return {f"overlap {x}": self.patched(trained_length=length, overlap=x) for x in candidates}

    def patched(self, **options: Any) -> Method[Output]:
        return functools.partial(self.read, self.patched_model(**options), WHOLE)

    def patched_model(self, **options: Any) -> Any:
        """The copy shares the stock model's weights."""
        shared = {id(x): x for x in self.stock.parameters()}
        return lfattn.patch(copy.deepcopy(self.stock, shared), **options)

    def passes(self, encoded: Any) -> Iterator[dict[str, torch.Tensor]]:
        """A tokenizer's rows one by one, so that no method pays for padding."""
        for at in range(len(encoded.input_ids)):
            yield {x: torch.tensor(encoded[x][at])[None] for x in self.tokenizer.model_input_names}

    def depths(self) -> Iterator[tuple[int, float]]:
        """Each item's length, and a place in it from 0 to 1. Each length gets an even spread."""
        for length, run in itertools.groupby(self.lengths):
            count = len(list(run))
            yield from ((length, (at + 0.5) / count) for at in range(count))
