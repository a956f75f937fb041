"""Longformer and LED. Their stock encoders pad to the window and branch on their masks' values."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils.generic import ModelOutput

from lfattn.hf.families import own_attention
from lfattn.hf.state.patched import STATE
from lfattn.hf.surgery.subclass import Inputs, Stock
from lfattn.hf.tokens.call import current_call
from lfattn.hf.tracing import can_read
from lfattn.ops.weights import Banded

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
        inputs["global_attention_mask"] = (position == 0).repeat(ids.shape[0], 1)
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


def run_longformer(model: LongformerModel, inputs: Inputs, _: Stock) -> object:
    from transformers.models.longformer.modeling_longformer import (
        LongformerBaseModelOutputWithPooling,
    )

    names = ("input_ids", "token_type_ids", "position_ids", "inputs_embeds")
    run = _Run(model, inputs, model.embeddings(**{name: inputs.get(name) for name in names}))
    for layer in model.encoder.layer:
        run.add(*layer(run.hidden, run.call))
    pooled = None if model.pooler is None else model.pooler(run.hidden)
    return run.output(LongformerBaseModelOutputWithPooling, pooler_output=pooled)


def run_led(model: LEDEncoder, inputs: Inputs, _: Stock) -> object:
    from transformers.models.led.modeling_led import LEDEncoderBaseModelOutput

    hidden = inputs.get("inputs_embeds")
    hidden = model.embed_tokens(inputs["input_ids"]) if hidden is None else hidden
    hidden = model.layernorm_embedding(hidden + model.embed_positions(hidden.shape[:2]))
    run = _Run(model, inputs, nn.functional.dropout(hidden, model.dropout, model.training))
    for layer in model.layers:
        if model.training and model.layerdrop > 0 and torch.rand([]) < model.layerdrop:
            run.add(run.hidden)
        else:
            run.add(*layer(run.hidden, run.call))
    return run.output(LEDEncoderBaseModelOutput)


def attention(module: nn.Module, inputs: Inputs, stock: Stock) -> tuple[Tensor, ...]:
    """Flat, since reentrant checkpointing tracks no tensor within a tuple."""
    out, weights = own_attention.plain(module, inputs, stock)
    return (out, *weights) if isinstance(weights, Banded) else (out,)


class _Run:
    """What the caller asked to keep of each layer."""

    def __init__(self, model: PreTrainedModel, inputs: Inputs, hidden: Tensor) -> None:
        self.config, self.inputs, self.hidden = model.config, inputs, hidden
        self.call = current_call(inputs)  # goes to each layer as its mask
        self.states = [hidden] if self._option("output_hidden_states") else None
        self.weights: list[Banded] = []

    def add(self, hidden: Tensor, *weights: Tensor) -> None:
        self.hidden = hidden
        if self.states is not None:
            self.states.append(hidden)
        if weights:
            self.weights.append(Banded(*weights))

    def output(self, kind: type[ModelOutput], **more: Tensor | None) -> object:
        of_globals = [self._as_stock(x) for x in self.weights if x.is_used.shape[1] > 0]
        kept = {
            "hidden_states": tuple(self.states or ()) or None,
            "attentions": tuple([x.local for x in self.weights]) or None,
            "global_attentions": tuple(of_globals) or None,
        }
        if not self._option("return_dict"):
            return (self.hidden, *more.values(), *[x for x in kept.values() if x is not None])
        return kind(last_hidden_state=self.hidden, **more, **kept)

    def _option(self, name: str) -> bool:
        given = self.inputs.get(name)
        return bool(getattr(self.config, name) if given is None else given)

    def _as_stock(self, weights: Banded) -> Tensor:
        """Stock leaves these padded to a multiple of its window, and unused columns uniform."""
        window = self.config.attention_window
        padding = -weights.of_globals.shape[2] % (
            window if isinstance(window, int) else max(window)
        )
        padded = nn.functional.pad(weights.of_globals, (0, 0, 0, padding))
        return padded.where(weights.is_used[:, None, None], 1 / padded.shape[2])
