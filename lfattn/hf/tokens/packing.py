"""Refuses packed documents where code outside attention would let them reach each other."""

import warnings

import torch
from torch import nn

from lfattn.core.call import Masks
from lfattn.hf.state.patched import State
from lfattn.hf.surgery.subclass import Inputs
from lfattn.hf.tokens.masks import is_packed_by_name
from lfattn.hf.tracing import can_read, on_gpu

# Settings under which code outside attention mixes the tokens of a row.
MIXING = {
    "conv_kernel_size": "its convolution reads neighbouring tokens",
    "trigram_input": "its embeddings read neighbouring tokens",
    "token_dropout": "it rescales its embeddings by the input's share of masked tokens",
    "reset_position_index_per_cell": "it counts positions from the start of each table cell",
    "expert_capacity": "its experts each take a fixed number of the input's tokens",
}
_REFUSAL = "This model can't keep packed documents apart: {}. Give each a row of the batch."
_seen: set[object] = set()


def check(encoder: nn.Module, inputs: Inputs, masks: Masks, state: State, length: int) -> None:
    if not is_packed_by_name(inputs):
        _warn_of_positions(inputs, masks, state)
        return
    for name, reason in MIXING.items():
        value = getattr(getattr(encoder, "config", None), name, 0)
        if value and not (name == "expert_capacity" and length <= value):
            raise ValueError(_REFUSAL.format(f"with {name} set, {reason}"))


def refuse_decoder(inputs: Inputs) -> None:
    if is_packed_by_name(inputs):
        raise ValueError(_REFUSAL.format("its decoder attends to the whole row"))


def _warn_of_positions(inputs: Inputs, masks: Masks, state: State) -> None:
    """`position_ids` alone mean what they mean to stock, which may not be what a collator meant."""
    positions = inputs.get("position_ids")
    if positions is None or inputs.get("attention_mask") is not None or not can_read(positions):
        return
    if on_gpu(positions):  # a collator makes all its batches alike, so one wait is enough
        if (use := (id(state), torch.is_grad_enabled())) in _seen:
            return
        _seen.add(use)
    if (masks.segment_ids is None or state.first_position > 0) and (positions[..., 1:] == 0).any():
        problem = "keep packed documents apart by them"
        problem = problem if masks.segment_ids is None else "count positions from 0"
        warnings.warn(
            f"position_ids start again at 0, but this model doesn't {problem}, patched or not. "
            "Pass seq_idx= too, as lfattn.Collator does.",
            stacklevel=2,
        )
