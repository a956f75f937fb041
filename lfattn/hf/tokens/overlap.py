"""Reads the tokens around each restart of the positions twice, once on either side of it.

The stock `forward` runs on the longer input. Each token's output is that of its copy that lies
farther from the restart.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from lfattn.core import torch_private
from lfattn.core.call import Masks
from lfattn.core.checks import MAX_LENGTH
from lfattn.hf.state.settings import Settings
from lfattn.hf.tokens.copies import spread
from lfattn.hf.tokens.masks import Layout
from lfattn.hf.tokens.positions import Restarts
from lfattn.hf.tracing import clamped, is_exporting
from lfattn.ops.weights import Copies


def plan(
    layout: Layout, positions: Tensor, restarts: Restarts, settings: Settings, multiple: int
) -> tuple[Copies, Layout, Tensor]:
    """The longer input's tokens, masks and positions. Its length is a `multiple`."""
    documents, (batch, length) = layout.documents, positions.shape
    assert documents is not None
    index, doubled = documents.index.expand(batch, length), restarts.doubled
    # Only a caller's own `position_ids` can ask for more than a document has room for.
    so_far = doubled.cumsum(1)
    so_far = so_far - documents.at(so_far - doubled, documents.start)
    count = index - documents.start + 1
    doubled = doubled * (count + so_far <= _longer(count, settings, 1))

    longer = _longer(length, settings, multiple)
    if is_exporting():
        longer = _as_one_symbol(longer)
    slots = torch.arange(longer, device=index.device)
    first_copy = index + doubled.cumsum(1)
    steps_back = index.new_zeros(batch, longer).scatter_add(1, first_copy - doubled, doubled)
    source = (slots - steps_back.cumsum(1)).clamp(max=length - 1)
    kept = index + torch.zeros_like(index).scatter_add(1, index - doubled // 2, doubled).cumsum(1)
    # What is left of the room, after the last token, is padding.
    is_used, is_kept = slots <= first_copy[:, -1:], kept.gather(1, source) == slots
    copies = Copies(source, kept, is_kept)

    real, is_global, segments, _ = (x if x is None else spread(x, copies) for x in layout.masks)
    real = is_used if real is None else real & is_used
    if is_global is not None:
        real, is_global = real & (is_kept | ~is_global), is_global & is_kept
    is_second = is_used & (first_copy.gather(1, source) != slots)
    back = torch.minimum(restarts.stride, positions).expand(batch, length)
    positions = spread(positions, copies) - spread(back, copies) * is_second
    layout = layout.moved(Masks(real, is_global, segments))
    return copies, layout, positions


def _longer(length: Any, settings: Settings, multiple: int) -> Any:
    """The most that documents of this length in all can grow to. For a size or a tensor."""
    period, overlap = settings.trained_length or 0, settings.overlap
    most = length * (period - 1) // (period - 1 - overlap)
    most = (most + multiple - 1) // multiple * multiple
    # Up to the period this gives `length`, and from there on `most`.
    return clamped(length + (length - period) * (period + multiple), length, most)


def _as_one_symbol(size: int) -> int:
    """Export refuses what it can't prove for all lengths, and can prove little of a formula."""
    if has_static_value(size):
        return size
    size = torch.full((), size, dtype=torch.long, device="cpu").item()  # type: ignore[assignment]
    torch_private.promise(size >= 2)
    torch_private.promise(size <= MAX_LENGTH)
    return size
