"""Draws an attention pattern, from the mask that the specification uses."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lfattn.backends import dense
from lfattn.core.call import QKV, Call, Masks
from lfattn.core.checks import check_call
from lfattn.core.pattern import Dilation, Pattern, Window, as_integer

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_LENGTH = 4096
_COLOURS = ("white", "#4477aa", "#ee7733")  # hidden, band, seen only because a token is global


def plot_pattern(
    length: int,
    window: Window,
    *,
    dilation: Dilation = 1,
    causal: bool = False,
    block: int = 1,
    attention_mask: Any = None,
    global_attention_mask: Any = None,
    segment_ids: Any = None,
    key_mask: Any = None,
    head: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw which keys each query sees: the band in blue, and what global tokens add in orange.

    It needs matplotlib. Each mask is one example's: a tensor or list of `length` entries.

    Args:
        length: the number of tokens, up to 4096.
        window: as in `sliding_window`.
        dilation: as in `sliding_window`.
        causal: as in `sliding_window`.
        block: as in `sliding_window`.
        attention_mask: nonzero at real tokens.
        global_attention_mask: nonzero at global tokens.
        segment_ids: each run of equal ids is one document.
        key_mask: zero at the tokens that no query sees.
        head: which head to draw, if there are several dilations.
        ax: the axes to draw on.

    Returns:
        `ax`, or the axes of a new figure. Save it with `.figure.savefig(path)`.
    """
    if not 1 <= as_integer("length", length) <= MAX_LENGTH:
        raise ValueError(
            f"length must be from 1 to {MAX_LENGTH}, got {length}. Draw a shorter input."
        )
    pattern = Pattern.parse(window, dilation, causal, block)
    heads = len(pattern.dilation)
    pattern.check(heads or 1)
    if as_integer("head", head) < 0 or 1 < heads <= head:
        raise ValueError(f"head is {head}, but dilation has {heads} entries. Count from 0.")
    pattern = pattern._replace(dilation=(pattern.dilation[head % heads],))
    masks = Masks(*map(_example, (attention_mask, global_attention_mask, segment_ids, key_mask)))
    tokens = torch.empty(1, 1, length, 1, device="cpu")
    call = Call(QKV(tokens, tokens, tokens), pattern, masks)
    check_call(call)
    band = dense.allowed(call._replace(masks=masks._replace(global_attention_mask=None)))
    kinds = 2 * dense.allowed(call).byte() - band.byte()

    try:
        from matplotlib import colors, pyplot
    except ImportError as error:
        raise ImportError("plot_pattern needs matplotlib. Run pip install matplotlib.") from error
    ax = ax or pyplot.subplots()[1]
    ax.imshow(kinds[0, 0].numpy(), cmap=colors.ListedColormap(_COLOURS), vmin=0, vmax=2)
    ax.set(xlabel="key", ylabel="query")
    return ax


def _example(mask: Any) -> Tensor | None:
    return None if mask is None else torch.atleast_2d(torch.as_tensor(mask, device="cpu"))
