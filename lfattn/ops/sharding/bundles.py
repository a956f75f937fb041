"""Some tokens, as nested tuples of (B, H, tokens, ...) tensors that are cut and sent as one."""

from typing import NamedTuple, TypeVar

from torch import Tensor

from lfattn.core.nested import each

Bundle = TypeVar("Bundle")


class Tags(NamedTuple):
    """All are (B, 1, tokens)."""

    position: Tensor  # in the whole sequence
    document: Tensor  # its number in the whole sequence
    live: Tensor  # whether the token takes part


class Queries(NamedTuple):
    query: Tensor
    bias: Tensor | None  # a ContentBias's `by_query`


class Keys(NamedTuple):
    key: Tensor
    value: Tensor
    bias: Tensor | None  # a ContentBias's `by_key`


class TaggedQueries(NamedTuple):
    tags: Tags
    queries: Queries


class TaggedKeys(NamedTuple):
    tags: Tags
    keys: Keys


def part_of(bundle: Bundle, tokens: range) -> Bundle:
    return each(lambda x: x[:, :, tokens.start : tokens.stop], bundle)
