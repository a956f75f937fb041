"""Some tokens, as nested tuples of (B, H, tokens, ...) tensors that are cut and sent as one."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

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


class Rows(NamedTuple):
    tags: Tags
    queries: Queries


class Columns(NamedTuple):
    tags: Tags
    keys: Keys


def each(function: Callable[[Tensor], Tensor], bundle: Bundle) -> Bundle:
    mapped: Bundle = tree_map_only(Tensor, function, bundle)
    return mapped


def part_of(bundle: Bundle, tokens: range) -> Bundle:
    return each(lambda x: x[:, :, tokens.start : tokens.stop], bundle)


def tensors_in(bundle: object) -> list[Tensor]:
    return [x for x in tree_leaves(bundle) if isinstance(x, Tensor)]


def with_tensors(like: Bundle, tensors: Iterable[Tensor]) -> Bundle:
    rest = iter(tensors)
    return each(lambda _: next(rest), like)
