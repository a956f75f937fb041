"""The positions of a call's tokens, where they are not the ones that the stock model would pick."""

import torch
from torch import Tensor

from lfattn.hf.runtime.documents import Documents
from lfattn.hf.runtime.masks import Layout, is_packed_by_name
from lfattn.hf.runtime.state import State
from lfattn.hf.runtime.subclass import Inputs


def place(inputs: Inputs, given: Tensor | None, layout: Layout, state: State) -> Tensor | None:
    """`given` is the caller's `position_ids`, if the model takes them."""
    documents, first = layout.documents, state.first_position
    if not is_packed_by_name(inputs) or (given is not None and given.dim() > 2):
        return given
    if given is None:
        return _offsets(inputs, documents, first) + first
    if first == 0:
        return given
    # Collators count each document from 0, whatever the model counts from.
    given = given.to(documents.index.device).expand_as(documents.real)
    return torch.where(documents.at(given, documents.start) == 0, given + first, given)


def _offsets(inputs: Inputs, documents: Documents, first: int) -> Tensor:
    """From each document's first real token. Padding gets 0."""
    offsets = documents.index - documents.start
    if first > 0 and inputs.get("input_ids") is not None:
        # Models whose positions start after the padding id don't count that token.
        count = (inputs["input_ids"] != first - 1).cumsum(1)
        offsets = count - documents.at(count, documents.start)
    return torch.where(documents.real, offsets, 0)
