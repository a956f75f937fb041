"""Writes a patched text model as ONNX, for any batch size and length."""

import contextlib
import io
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lfattn.hf.patching.target import Target
from lfattn.hf.runtime.subclass import signature_of


class _Named(nn.Module):
    """Takes the inputs in one order, and gives the outputs that are single tensors."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, inputs: list[Tensor]) -> dict[str, Tensor]:
        found = self.model(**dict(zip(self.names, inputs, strict=True)), return_dict=True)
        return {name: x for name, x in found.items() if isinstance(x, Tensor)}


def to_onnx(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, path: Path) -> str:
    """Of a seq2seq model, the encoder alone. May change its dtype. Says what the file holds."""
    target = Target(model)
    if not target.family.text:
        raise ValueError("--onnx exports text models only. For this one, use torch.onnx.export.")
    widened = model.dtype == torch.bfloat16  # for which ONNX Runtime has few kernels
    if widened:
        model.float()
    part = target.encoder if model.config.is_encoder_decoder else model
    inputs = _example(target, tokenizer, part)
    named, tensors = _Named(part, list(inputs)).eval(), list(inputs.values())
    axes = ("batch", "choices", "length") if tensors[0].dim() == 3 else ("batch", "length")
    with torch.no_grad():
        outputs = list(named(tensors))
    # The exporter prints its progress, and warns of its own internals.
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        torch.onnx.export(
            named,
            (tensors,),
            path,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=([dict(enumerate(axes))] * len(tensors),),
        )
    whose = "" if part is model else "is the encoder alone. It "
    whose += "is in float32, and " * widened
    return f"{whose}takes {', '.join(inputs)}, and gives {', '.join(outputs)}"


def _example(
    target: Target, tokenizer: PreTrainedTokenizerBase, part: nn.Module
) -> Mapping[str, Tensor]:
    """No size is 1, or equal to another, so that the exporter fixes none of them."""
    has_choices = type(part).__name__.endswith("ForMultipleChoice")
    rows = 6 if has_choices else 2
    encoding = tokenizer(["a b c"] * rows, ["d e f g"] * rows, return_tensors="pt")
    names = signature_of(type(part).forward).names
    inputs = {name: x for name, x in encoding.items() if name in names}
    chosen = dict(inputs)
    if target.family.read_head is not None:  # some heads choose their own global tokens
        target.family.read_head(part, chosen)
    if target.family.banded and target.settings().rule == "none" and len(chosen) == len(inputs):
        inputs["global_attention_mask"] = torch.zeros_like(inputs["input_ids"])
    return {name: x.view(2, 3, -1) if has_choices else x for name, x in inputs.items()}
