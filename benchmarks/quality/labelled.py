"""What the tasks on labelled sets share. Their file is the set, as it is published."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from benchmarks import gaps
from benchmarks.quality.task import CHUNKS, Output, Task

Item = TypeVar("Item")


class Labelled(Task[Output]):
    """A length is an upper limit, and the next shorter one the lower. A count is the most taken."""

    SET: ClassVar[tuple[str, ...]]  # the names that its file may have
    ITEMS: ClassVar[str]  # those of the published figures

    def __init__(
        self, path: Path, encoding: str | None, lengths: Sequence[int], seed: int, is_trial: bool
    ) -> None:
        self.path, self.encoding, self.is_trial = path, encoding, is_trial
        super().__init__([], lengths, seed)

    def choose(self, candidates: Iterable[Item], fit: Callable[[Item, int, int], Any]) -> list[Any]:
        """`fit` makes an item of a candidate, between two lengths, or gives None."""
        pool, shortest = list(candidates), self.stock_limit
        items: list[Any] = []
        lengths: list[int] = []
        for longest in dict.fromkeys(self.lengths):
            self.source.chance.shuffle(pool)
            made = filter(None, (fit(x, shortest, longest) for x in pool))
            taken = list(itertools.islice(made, self.lengths.count(longest)))
            items, lengths, shortest = items + taken, lengths + [longest] * len(taken), longest
        if not items:
            raise ValueError("The file has no document of the lengths that --items asks for.")
        self.lengths = lengths
        return items

    def rival(self, name: str) -> str:
        """The stock method that this one is measured against."""
        return CHUNKS

    def details(self, name: str, outputs: dict[str, Sequence[Output]]) -> dict[str, Any]:
        own, other = outputs[name], outputs[self.rival(name)]
        gap = gaps.interval(lambda x: self.score(own, x) - self.score(other, x), len(own))
        return gap | ({} if self.rival(name) == CHUNKS else {"gap against": self.rival(name)})
