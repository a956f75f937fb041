"""Runs the stock `forward` on other places of the tokens, and gives the outputs their own back."""

import torch
from torch import Tensor

from lfattn.core.call import Masks
from lfattn.core.nested import Nested, each
from lfattn.hf.surgery.subclass import Inputs
from lfattn.hf.tokens.masks import Layout
from lfattn.hf.tracing import as_flag
from lfattn.ops.weights import Copies


def shifted_left(
    layout: Layout, positions: Tensor | None, earlier: Copies | None
) -> tuple[Copies, Layout, Tensor | None]:
    """Each row from its first real token on. The padding before that gets that token's output."""
    real = layout.masks.attention_mask
    assert real is not None
    length = real.shape[1]
    index = torch.arange(length, device=real.device)
    start = real.int().argmax(1, keepdim=True) * ~as_flag(layout.fits, real)
    source, is_used = index + start, index + start < length
    copies = Copies(source.clamp(max=length - 1), (index - start).clamp(min=0), is_used)
    others = (x if x is None else spread(x, copies) for x in layout.masks[1:])
    layout = layout.moved(Masks(spread(real, copies) & is_used, *others))
    positions = None if positions is None else spread(positions, copies)
    if earlier is not None:
        is_kept = is_used & spread(earlier.is_kept, copies)
        copies = Copies(spread(earlier.source, copies), _taken(copies.kept, earlier.kept), is_kept)
    return copies, layout, positions


def lengthened(inputs: Inputs, copies: Copies) -> Inputs:
    """Those with an entry for each token get one for each copy."""
    length = copies.kept.shape[1]
    return {
        name: spread(x, copies)
        if isinstance(x, Tensor) and x.dim() > 1 and x.shape[1] == length
        else x
        for name, x in inputs.items()
    }


def shortened(result: Nested, copies: Copies) -> Nested:
    """Attention weights, which have four dimensions, already have the input's length."""
    longer = copies.source.shape[1]
    return each(
        lambda x: _taken(x, copies.kept) if x.dim() == 3 and x.shape[1] == longer else x, result
    )


def spread(x: Tensor, copies: Copies) -> Tensor:
    return _taken(x, copies.source)


def _taken(x: Tensor, index: Tensor) -> Tensor:
    """(B or 1, N, ...) at (B, M). Whole rows are copied faster than `gather` copies entries."""
    index = index.to(x.device)
    if x.shape[0] != 1:
        index = index + torch.arange(x.shape[0], device=x.device)[:, None] * x.shape[1]
    return x.flatten(0, 1).index_select(0, index.flatten()).view(*index.shape, *x.shape[2:])
