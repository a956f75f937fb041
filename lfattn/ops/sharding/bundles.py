"""Some tokens, as nested tuples of (B, H, tokens, ...) tensors that are cut and sent as one."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_Bundle = TypeVar("_Bundle")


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


def each(function: Callable[[Tensor], Tensor], bundle: _Bundle) -> _Bundle:
    mapped: _Bundle = tree_map_only(Tensor, function, bundle)
    return mapped


def part_of(bundle: _Bundle, tokens: range) -> _Bundle:
    return each(lambda x: x[:, :, tokens.start : tokens.stop], bundle)


def tensors_in(bundle: object) -> list[Tensor]:
    return [x for x in tree_leaves(bundle) if isinstance(x, Tensor)]


def with_tensors(like: _Bundle, tensors: Iterable[Tensor]) -> _Bundle:
    rest = iter(tensors)
    return each(lambda _: next(rest), like)
