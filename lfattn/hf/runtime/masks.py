"""From a model's inputs to the op's token masks."""

from typing import NamedTuple

import torch
from torch import Tensor

from lfattn.call import Masks
from lfattn.hf.runtime.documents import Documents, numbered
from lfattn.hf.runtime.input_checks import checked_mask, per_token
from lfattn.hf.runtime.settings import Settings
from lfattn.hf.runtime.subclass import Inputs


class Layout(NamedTuple):
    masks: Masks
    documents: Documents


def read(inputs: Inputs, tokens: Tensor, settings: Settings, splits: bool) -> Layout:
    """`tokens` is any tensor of shape (B, N, ...). `splits` is as in `Family`."""
    real = per_token("attention_mask", inputs.get("attention_mask"), tokens)
    real = None if real is None else checked_mask(real)
    segments = _segments(inputs, tokens, splits and real is None)
    documents = Documents(tokens, real, segments)
    given = per_token("global_attention_mask", inputs.get("global_attention_mask"), tokens)
    is_global = _by_rule(inputs, documents, settings) if given is None else given != 0
    return Layout(Masks(real, is_global, segments), documents)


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


def _by_rule(inputs: Inputs, documents: Documents, settings: Settings) -> Tensor | None:
    rule = settings.rule
    if rule == "none" or len(rule) == 0:
        return None
    if not isinstance(rule, str):
        if inputs.get("input_ids") is None:
            raise ValueError(
                "This model picks its global tokens by id, and got inputs_embeds in place of "
                "input_ids. Pass global_attention_mask= with them."
            )
        return torch.stack([inputs["input_ids"] == token for token in rule]).any(0)
    first = documents.index == documents.start
    return first if rule == "first" else first | (documents.index == documents.end)
