"""Finds the two texts of a pair in a model's input, and which of them is the question."""

from typing import NamedTuple

import torch
from torch import Tensor

from lfattn.hf.state.settings import Settings
from lfattn.hf.surgery.subclass import Inputs
from lfattn.hf.tokens.documents import NOWHERE, Documents


class Borders(NamedTuple):
    """By document. They belong to two different borders if a text holds a separator of its own."""

    second: Tensor  # the token after the earliest border, or `NOWHERE` in a single text
    last: Tensor  # the token before the latest border


def question(
    documents: Documents, borders: Borders, longest: int, side: int | None = None
) -> Tensor:
    """The first token and the shorter text, with its separators. A single text gets its ends.

    So does a pair whose question is over `longest` tokens. `side` names the text, as 0 or 1.
    """
    index, start, end = documents.index, documents.start, documents.end
    leading, trailing = borders.second - start, end - borders.last
    is_first = leading <= trailing if side is None else torch.full_like(leading, side) == 0
    # One last token is a suffix, as mBART's language is.
    is_pair = (borders.second < end) & (leading.where(is_first, trailing) < longest)
    in_question = (is_first & (index < borders.second)) | (~is_first & (index > borders.last))
    # ONNX Runtime has no `where` for bools.
    return (is_pair & documents.real & (in_question | (index == start))) | (
        ~is_pair & documents.ends
    )


def borders(inputs: Inputs, documents: Documents, settings: Settings) -> Borders:
    """Token types say for sure where the second text starts. Without them, separators do."""
    index, count = documents.index, settings.separator_count
    is_separator = _separators(inputs, documents, settings) & (index > documents.start)
    is_after = ~is_separator & documents.real
    for step in range(1, count + 1):
        is_after = is_after & is_separator.roll(step, 1) & (index > documents.start + step)
    if (ids := inputs.get("input_ids")) is not None:
        ids = ids.to(index.device)
        # Masked LM joins whole inputs. Each opens with [CLS], whose id is just below [SEP]'s.
        is_after = is_after & (ids != ids.roll(1, 1) - 1)
    found = Borders(documents.first(is_after), documents.last(is_after) - count - 1)
    typed = _second_type(inputs, documents)
    if typed is None:
        return found
    by_type = Borders(typed, typed - count - 1)
    if count == 1:
        return by_type
    # RoBERTa's types are all 0, also in a pair.
    return Borders(*[x.where(typed < NOWHERE, y) for x, y in zip(by_type, found, strict=True)])


def first_text(inputs: Inputs, documents: Documents, settings: Settings) -> Tensor:
    """All before the second text. This was the question until format 3."""
    real, index, is_bare = documents.real, documents.index, settings.full_length is not None
    read = inputs | {"inputs_embeds": None} if is_bare else inputs
    is_separator = _separators(read, documents, settings, trusts_last=not is_bare)
    first = documents.first(is_separator & (index > documents.start))
    second = documents.first(real & ~is_separator & (index > first))
    if is_bare:  # which takes only two whole texts for a pair
        closing = documents.first(is_separator & (index > second))
        second = second.where(closing == documents.end, NOWHERE)
    if (typed := _second_type(inputs, documents)) is not None:
        second = typed.where(typed < NOWHERE, second)
    is_pair = (second < documents.end) & (
        second - documents.start < (settings.full_length or NOWHERE)
    )
    return (is_pair & real & (index < second)) | (~is_pair & documents.ends)


def _second_type(inputs: Inputs, documents: Documents) -> Tensor | None:
    """Where the token type first changes, or `NOWHERE`. Of TAPAS's kinds, the first marks texts."""
    types, real = inputs.get("token_type_ids"), documents.real
    if types is None or types.dim() < 2 or types.shape[1] != real.shape[1]:
        return None
    types = (types[..., 0] if types.dim() == 3 else types).to(real.device).expand_as(real)
    return documents.first(real & (types != documents.at(types, documents.start)))


def _separators(
    inputs: Inputs, documents: Documents, settings: Settings, trusts_last: bool = False
) -> Tensor:
    """Where the separator's id is of no use, it is known by also ending the input."""
    ids: Tensor | None = inputs.get("input_ids")
    vectors: Tensor | None = inputs.get("inputs_embeds")
    real = documents.real
    if ids is None and vectors is not None:
        ends = documents.end.clamp(min=0)[..., None].expand(-1, -1, vectors.shape[2])
        return real & (vectors == vectors.gather(1, ends.to(vectors.device))).all(2).to(real.device)
    if ids is None:
        return torch.zeros_like(real)
    ids = ids.to(real.device)
    if settings.separator is not None:
        return real & (ids == settings.separator)
    last = documents.at(ids, documents.end)
    if trusts_last:
        return real & (ids == last)
    # An input may end in any token, but [SEP]'s id follows [CLS]'s.
    return real & (ids == last) & (last == documents.at(ids, documents.start) + 1)
