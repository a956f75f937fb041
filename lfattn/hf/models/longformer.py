"""Longformer and LED. Their stock encoders pad to the window and branch on their masks' values."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils.generic import ModelOutput

from lfattn.hf.runtime.input_checks import can_read
from lfattn.hf.runtime.state import STATE
from lfattn.hf.runtime.subclass import Inputs

if TYPE_CHECKING:
    from transformers import LongformerModel
    from transformers.models.led.modeling_led import LEDEncoder


def read_masks(module: PreTrainedModel, inputs: Inputs) -> None:
    """These models multiply their two masks, and take a 2 for a global token."""
    mask, given = inputs.get("attention_mask"), inputs.get("global_attention_mask")
    if mask is None or mask.dim() != 2 or mask.dtype == torch.bool:
        return
    rule, merged = getattr(module, STATE).settings.rule, mask
    if given is not None and given.shape == mask.shape:
        merged = mask * (given + 1)
    elif given is not None:
        return  # which is an error, and reported next
    if given is not None or rule == "none" or (can_read(mask) and (mask > 1).any()):
        is_led = module.config.model_type == "led"
        inputs["global_attention_mask"] = merged > 1 if is_led else merged == 2
    inputs["attention_mask"] = mask.clamp(max=1)


def default_globals(head: PreTrainedModel, inputs: Inputs) -> None:
    """What the task heads choose when they get no mask."""
    ids, task = inputs.get("input_ids"), type(head).__name__
    if inputs.get("global_attention_mask") is not None or ids is None:
        return
    position = torch.arange(ids.shape[-1], device=ids.device)
    if task == "LongformerForSequenceClassification":
        inputs["global_attention_mask"] = (position == 0).repeat(len(ids), 1)
    elif task in ("LongformerForQuestionAnswering", "LongformerForMultipleChoice"):
        separators = ids == head.config.sep_token_id
        if can_read(ids) and (separators.sum(-1) != 3).any():
            raise ValueError(
                "To choose global tokens, this head needs three separators in each row of "
                "input_ids. Tokenize a pair of texts, or pass global_attention_mask=."
            )
        end = separators.int().argmax(-1, keepdim=True)
        question = task.endswith("Answering")
        inputs["global_attention_mask"] = position < end if question else position > end + 1


def run_longformer(model: LongformerModel, inputs: Inputs) -> object:
    from transformers.models.longformer import modeling_longformer as stock

    names = ("input_ids", "token_type_ids", "position_ids", "inputs_embeds")
    states = [model.embeddings(**{name: inputs.get(name) for name in names})]
    for layer in model.encoder.layer:
        states = _then(model, inputs, states, layer(states[-1])[0])
    pooled = None if model.pooler is None else model.pooler(states[-1])
    kind = stock.LongformerBaseModelOutputWithPooling
    return _output(model, inputs, kind, states, pooler_output=pooled)


def run_led(model: LEDEncoder, inputs: Inputs) -> object:
    from transformers.models.led import modeling_led as stock

    hidden = inputs.get("inputs_embeds")
    hidden = model.embed_tokens(inputs["input_ids"]) if hidden is None else hidden
    hidden = model.layernorm_embedding(hidden + model.embed_positions(hidden.shape[:2]))
    states = [nn.functional.dropout(hidden, model.dropout, model.training)]
    for layer in model.layers:
        skipped = model.training and model.layerdrop > 0 and torch.rand([]) < model.layerdrop
        states = _then(model, inputs, states, states[-1] if skipped else layer(states[-1], None)[0])
    return _output(model, inputs, stock.LEDEncoderBaseModelOutput, states)


def _then(model: nn.Module, inputs: Inputs, states: list[Tensor], new: Tensor) -> list[Tensor]:
    return [*states, new] if _option(model, inputs, "output_hidden_states") else [new]


def _option(model: nn.Module, inputs: Inputs, name: str) -> bool:
    return bool(getattr(model.config, name) if inputs.get(name) is None else inputs[name])


def _output(
    model: nn.Module,
    inputs: Inputs,
    kind: type[ModelOutput],
    states: list[Tensor],
    **more: Tensor | None,
) -> object:
    all_states = (tuple(states),) if _option(model, inputs, "output_hidden_states") else ()
    if not _option(model, inputs, "return_dict"):
        return (states[-1], *more.values(), *all_states)
    return kind(
        last_hidden_state=states[-1], hidden_states=all_states[0] if all_states else None, **more
    )
