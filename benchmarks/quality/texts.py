"""Passages of a given number of tokens, and made-up facts to plant in them."""

import random
from typing import Any, NamedTuple

from examples.make_task import planted

# The names, the things and the sentences are model-written.
_PLACES = """Aldmoor Brackwell Carrow Dunmere Eastholt Fenwick Glenarm Harrowby Islay Kestrel
    Lindale Morvane Norcott Oakhurst Pellham Ravensby Selwick Thornby Ulverton Wexcombe"""
_THINGS = """aqueduct observatory foundry theatre viaduct monastery brewery hospital granary
    windmill prison orchard shipyard academy cathedral quarry"""
_NAMES = (
    "Clara Voss",
    "Henry Abbott",
    "Miriam Okafor",
    "Paul Renner",
    "Ingrid Sole",
    "Tomas Brandt",
)
_MATERIALS = ("slate", "copper", "thatch", "glass", "zinc", "timber")
_FACTS = (
    ("The {} opened in {} .", "When did the {} open?", range(1650, 1990)),
    ("The {} was designed by {} .", "Who designed the {}?", _NAMES),
    ("The {} has {} windows .", "How many windows does the {} have?", range(14, 480)),
    ("The roof of the {} is made of {} .", "What is the roof of the {} made of?", _MATERIALS),
    ("The {} was sold for {} pounds .", "How many pounds was the {} sold for?", range(120, 990)),
)
_DISTRACTORS = 3
_SENTENCE = 18  # tokens, at most


class Fact(NamedTuple):
    question: str
    answer: str
    statement: str
    distractors: list[str]  # of the same kind, about other things


class Source:
    def __init__(self, words: list[str], tokenizer: Any, seed: int) -> None:
        self.words, self.tokenizer, self.chance = words, tokenizer, random.Random(seed)

    def passage(self, tokens: int, start: int | None = None) -> list[str]:
        """Whole words that come to at most `tokens`."""
        if tokens + (start or 0) > len(self.words):
            raise ValueError(f"The text's {len(self.words)} words are too few. Give a longer one.")
        start = self.chance.randint(0, len(self.words) - tokens) if start is None else start
        text = " ".join(self.words[start : start + tokens]) + " ."
        found = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        return text[: found.offset_mapping[tokens][0] + 1].split()[:-1]

    def fact(self, kind: int) -> Fact:
        statement, question, values = _FACTS[kind % len(_FACTS)]
        count = 1 + _DISTRACTORS
        parts = (self.chance.sample(x.split(), count) for x in (_PLACES, _THINGS))
        names = [" ".join(name) for name in zip(*parts, strict=True)]
        answers = [str(x) for x in self.chance.sample(list(values), count)]
        right, *others = map(statement.format, names, answers)
        return Fact(question.format(names[0]), answers[0], right, others)

    def document(self, tokens: int, fact: Fact, depth: float | None) -> str:
        """With the question, at most `tokens`. It has the distractors, and the fact at `depth`."""
        words = self.passage(tokens - (2 + _DISTRACTORS) * _SENTENCE)
        place = int((depth or 0) * len(words))
        free = [at for at in range(len(words)) if at != place]
        sentences = dict(zip(self.chance.sample(free, _DISTRACTORS), fact.distractors, strict=True))
        return planted(words, sentences if depth is None else sentences | {place: fact.statement})

    def is_cut_off(self, fact: Fact, document: str, limit: int) -> bool:
        before = document[: document.index(fact.statement)]
        return len(self.tokenizer(fact.question, before, verbose=False).input_ids) > limit
