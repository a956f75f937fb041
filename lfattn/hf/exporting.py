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
from lfattn.hf.surgery.subclass import signature_of


class _Named(nn.Module):
    """Takes the inputs in one order, and gives the outputs that are single tensors."""

    def __init__(
        self, model: nn.Module, names: list[str], pooling: nn.Module | None, has_pooler: bool
    ) -> None:
        super().__init__()
        self.model, self.names, self.pooling = model, names, pooling
        # Beside a sentence's vector, the pooler's has the same shape and nothing to do with it.
        self.hidden = () if has_pooler and pooling is None else ("pooler_output",)

    def forward(self, inputs: list[Tensor]) -> dict[str, Tensor]:
        given = dict(zip(self.names, inputs, strict=True))
        found = self.model(**given, return_dict=True)
        outputs = {k: x for k, x in found.items() if isinstance(x, Tensor) and k not in self.hidden}
        if self.pooling is not None:
            features = self.pooling(given | {"token_embeddings": found["last_hidden_state"]})
            outputs["sentence_embedding"] = features["sentence_embedding"]
        return outputs


def to_onnx(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    path: Path,
    pooling: nn.Module | None = None,
    has_pooler: bool = True,
) -> str:
    """Of a seq2seq model, the encoder alone. May change its dtype. Says what the file holds.

    `pooling` is a Sentence Transformers model's modules after the first.
    """
    target = Target(model)
    if not target.family.text:
        raise ValueError("--onnx exports text models only. For this one, use torch.onnx.export.")
    widened = model.dtype == torch.bfloat16  # for which ONNX Runtime has few kernels
    if widened:
        model.float()
    is_seq2seq = model.config.is_encoder_decoder
    part = target.encoder if is_seq2seq or pooling is not None else model
    inputs = _example(target, tokenizer, part)
    pooling = None if pooling is None else pooling.to(model.dtype)
    named, tensors = _Named(part, [*inputs], pooling, has_pooler).eval(), [*inputs.values()]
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
    whose = "is the encoder alone. It " * is_seq2seq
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
