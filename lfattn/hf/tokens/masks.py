"""From a model's inputs to the op's token masks."""

from typing import NamedTuple

import torch
from torch import Tensor

from lfattn.core.call import Masks
from lfattn.core.checks import MAX_LENGTH
from lfattn.hf.state.patched import State
from lfattn.hf.state.settings import GlobalTokens
from lfattn.hf.surgery.subclass import Inputs
from lfattn.hf.tokens import global_tokens
from lfattn.hf.tokens.documents import Documents, numbered
from lfattn.hf.tokens.input_checks import per_token, real_tokens
from lfattn.hf.tracing import clamped, is_known

_MOST_GLOBALS: dict[GlobalTokens, int] = {"first": 1, "ends": 2}
# Up to this length. Longer inputs are no queries, and gain much from kernels that skip padding.
_PADDING_IS_READ = 1024


class Layout(NamedTuple):
    masks: Masks
    documents: Documents | None  # None if nothing needs them
    is_full: bool = False  # the whole input is short enough for full attention
    is_short: Tensor | None = None  # by token, whether its document is
    most_globals: int | None = None  # in an example, where that is known without reading a mask
    fits: int = 0  # 1 if padding gets stock's outputs. Symbolic for a dynamic length
    pads_left: bool | None = False  # None if only the device knows

    def moved(self, masks: Masks) -> "Layout":
        """For other places of the tokens. torch 2.11 can't break a graph after `_replace`."""
        return Layout(
            masks,
            None,
            is_full=self.is_full,
            most_globals=self.most_globals,
            fits=self.fits,
            pads_left=self.pads_left,
        )


def read(inputs: Inputs, tokens: Tensor, state: State, splits: bool, may_wait: bool) -> Layout:
    """`tokens` is any tensor of shape (B, N, ...). `splits` is as in `Family`."""
    settings = state.settings
    real = per_token("attention_mask", inputs.get("attention_mask"), tokens)
    segments = _segments(inputs, tokens, splits and real is None)
    given = per_token("global_attention_mask", inputs.get("global_attention_mask"), tokens)
    # Models that were stored with this rule took a mask as a call for the window at any length.
    is_replaced = given is not None and settings.global_tokens == "first_text"
    full_length = None if is_replaced else settings.full_length
    is_fit = 0
    pads_left: bool | None = False
    if real is not None:
        real, pads_left = real_tokens(real, may_wait)
        if not (is_replaced and settings.window is not None):
            is_fit = fits(state, tokens.shape[1], pads_left)
    # A length that is dynamic takes the general way below, so that one graph serves all.
    if full_length is not None and is_known(tokens.shape[1] <= full_length):
        documents = None if segments is None else Documents(tokens, real, segments)
        return Layout(
            Masks(real, None, segments), documents, is_full=True, fits=is_fit, pads_left=pads_left
        )

    documents = Documents(tokens, real, segments)
    is_one_document = real is None and segments is None and not state.family.text
    if is_one_document and is_known(tokens.shape[1] > (full_length or 0)):
        full_length = None
    is_global = global_tokens.by_rule(inputs, documents, settings) if given is None else given != 0
    most = is_short = None
    if full_length is None:
        most = _MOST_GLOBALS.get(settings.rule) if given is None and segments is None else None
    else:
        # A document whose tokens are all global has full attention, with no branch on the data.
        is_short = documents.end - documents.start < full_length
        is_global = (
            is_short.expand_as(documents.real) if is_global is None else is_global | is_short
        )
    return Layout(
        Masks(real, is_global, segments),
        documents,
        is_short=is_short,
        most_globals=most,
        fits=is_fit,
        pads_left=pads_left,
    )


def fits(state: State, length: int, pads_left: bool | None = False) -> int:
    """1 if the padding of an input of this length gets stock's outputs, and else 0."""
    settings = state.settings
    if state.family.reads_padding:
        return 1
    if settings.unpad or not (settings.full_length or settings.window is None):
        return 0
    limit = min(settings.full_length or MAX_LENGTH, MAX_LENGTH if pads_left else _PADDING_IS_READ)
    found: int = clamped(limit + 1 - length, 0, 1)
    return found


def is_packed_by_name(inputs: Inputs) -> bool:
    return inputs.get("seq_idx") is not None or inputs.get("cu_seq_lens_q") is not None


def _segments(inputs: Inputs, tokens: Tensor, splits: bool) -> Tensor | None:
    batch, length = tokens.shape[:2]
    ids = per_token("seq_idx", inputs.get("seq_idx"), tokens)
    if ids is not None:
        return numbered(ids)
    borders, positions = inputs.get("cu_seq_lens_q"), inputs.get("position_ids")
    if borders is not None:
        flat = torch.arange(batch * length, device=tokens.device)
        return numbered(torch.bucketize(flat, borders.to(flat), right=True).view(batch, length))
    if positions is None or not splits or positions.dim() > 2:
        return None
    positions = positions.to(tokens.device).expand(batch, length)
    return numbered(positions - torch.arange(length, device=tokens.device))
