"""What the tasks on labelled sets share. Their file is the set, as it is published."""

import itertools
import random
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from benchmarks.quality.task import CHUNKS, Output, Task

Item = TypeVar("Item")
WHOLE = 2**29  # as a limit, none
_RESAMPLINGS = 1000


class Labelled(Task[Output]):
    """A length is an upper limit, and the next shorter one the lower. A count is the most taken."""

    def __init__(self, text: str, lengths: Sequence[int], seed: int, is_trial: bool) -> None:
        self.text, self.is_trial = text, is_trial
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

    def details(self, name: str, outputs: dict[str, Sequence[Output]]) -> dict[str, float]:
        """The 95% interval of its gap to chunks, by resampling the items."""
        chance, items = random.Random(0), range(len(self.lengths))
        samples = (chance.choices(items, k=len(items)) for _ in range(_RESAMPLINGS))
        gaps = (self.score(outputs[name], x) - self.score(outputs[CHUNKS], x) for x in samples)
        low, *_, high = statistics.quantiles(gaps, n=40)
        return {"gap from": 100 * low, "gap to": 100 * high}
