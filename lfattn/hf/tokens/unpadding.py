"""Runs each layer on the batch's documents laid end to end, so that none works on padding.

Between layers the hidden states have their padded shape.
"""

import torch
from torch import Tensor, nn

from lfattn.core import torch_private
from lfattn.core.call import Masks
from lfattn.core.checks import MAX_LENGTH
from lfattn.hf.surgery.subclass import Inputs, Stock
from lfattn.hf.tokens.call import Unpadded, current_call
from lfattn.hf.tokens.documents import Documents
from lfattn.hf.tracing import can_read

_BY_TOKEN = {"position_embeddings": 1, "position_ids": 1}


def plan(masks: Masks) -> Unpadded | None:
    """Padding within a document stays, and stays masked, since it sets distances."""
    real, is_global, segments, _ = masks
    if real is None or not (can_read(real) or torch.compiler.is_compiling()):
        return None
    documents = Documents(real, real, segments)
    kept = (documents.index >= documents.start) & (documents.index <= documents.end)
    # Poolers read each row's first token, even if it is padding.
    index = (kept | (documents.index == 0)).flatten().nonzero()[:, 0]
    if torch.compiler.is_compiling():
        torch_private.promise(index.shape[0] >= 1)
        torch_private.promise(index.shape[0] <= MAX_LENGTH)

    batch, length = real.shape
    ids = torch.arange(batch, device=real.device)[:, None] * (length + 1)
    ids = ids.expand(batch, length) if segments is None else ids + segments
    unpadded = Unpadded(index, batch, length, masks)
    real = _packed(real, unpadded)
    real = None if real.is_cpu and can_read(real) and real.all() else real
    is_global = None if is_global is None else _packed(is_global, unpadded)
    return Unpadded(index, batch, length, Masks(real, is_global, _packed(ids, unpadded)))


def around_layer(layer: nn.Module, inputs: Inputs, stock: Stock) -> object:
    call = current_call(inputs)
    if (unpadded := call.unpadded) is None:
        return stock.run(inputs)
    by_token = {stock.signature.names[0]: 1, **_BY_TOKEN, **call.state.family.by_token}
    packed = dict(inputs)
    for name, dim in by_token.items():
        if isinstance(x := inputs.get(name), Tensor):
            packed[name] = _packed(x.movedim(dim, 1), unpadded).movedim(1, dim)
        elif x is not None:
            packed[name] = tuple([_packed(part, unpadded) for part in x])
    result = stock.run(packed)
    if isinstance(result, Tensor):
        return _padded(result, unpadded)
    hidden, *others = result
    return _padded(hidden, unpadded), *others


def _packed(x: Tensor, unpadded: Unpadded) -> Tensor:
    """(B or 1, N, ...) to (1, T, ...)"""
    index = unpadded.places.to(x.device)
    if x.shape[0] == 1:
        return x.index_select(1, index % unpadded.length)
    return x.flatten(0, 1).index_select(0, index)[None]


def _padded(x: Tensor, unpadded: Unpadded) -> Tensor:
    """(1, T, E) to (B, N, E), with zeros at padding."""
    if x.shape[0] != 1:
        raise ValueError(
            "With unpad=True a layer runs on one row of tokens, and this one returned "
            f"{x.shape[0]}. A hook or adapter in it goes by example: patch without unpad."
        )
    zeros = x.new_zeros(unpadded.batch * unpadded.length, x.shape[2])
    filled = zeros.index_copy_(0, unpadded.places.to(x.device), x[0])
    return filled.view(unpadded.batch, unpadded.length, -1)
