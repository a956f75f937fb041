"""`pooling="mean"`: a head that reads the first token gets the mean of the whole document."""

from typing import Any

import torch
from torch import Tensor, nn

from lfattn.core.nested import Nested, tensors_in, with_tensors
from lfattn.hf.tokens.call import EncoderCall
from lfattn.hf.tokens.documents import Documents


def with_mean_first(encoder: nn.Module, result: Nested, call: EncoderCall) -> Nested:
    hidden, *others = tensors_in(result)
    assert call.known_layout is not None
    real, _, segments, _ = (
        x if x is None else x.to(hidden.device) for x in call.known_layout.masks
    )
    documents = Documents(hidden, real, segments)
    counted = documents.real
    if call.copies is not None:  # an overlap reads some tokens twice
        counted = counted & call.copies.is_kept.to(hidden.device)
    mean = _mean(hidden, counted[..., None], segments)
    # A head reads position 0, even if that is padding.
    changed = torch.where((documents.index <= documents.start)[..., None], mean, hidden)
    others = [changed if x is hidden else x for x in others]  # the last of `hidden_states`
    if getattr(encoder, "pooler", None) is not None:
        others[0] = _pooler_output(encoder, changed)
    return with_tensors(result, [changed, *others])


def _pooler_output(encoder: Any, hidden: Tensor) -> Any:
    """ALBERT's and BigBird's pooler is a bare linear layer, with its activation beside it."""
    activation = getattr(encoder, "pooler_activation", None) or getattr(encoder, "activation", None)
    return activation(encoder.pooler(hidden[:, 0])) if activation else encoder.pooler(hidden)


def _mean(hidden: Tensor, counted: Tensor, segments: Tensor | None) -> Tensor:
    """For each token, that of its document. It broadcasts to `hidden`."""

    def total(x: Tensor) -> Tensor:
        x = x.to(torch.promote_types(hidden.dtype, torch.float32))
        if segments is None:
            return x.sum(1, keepdim=True)
        index = segments[..., None].expand_as(x)
        sums = x.new_zeros(x.shape[0], x.shape[1] + 1, x.shape[2]).scatter_add(1, index, x)
        return sums.gather(1, index)

    return (total(hidden.where(counted, 0)) / total(counted).clamp(min=1)).to(hidden.dtype)
