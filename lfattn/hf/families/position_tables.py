"""Forwards for the position tables of encoders that don't go by `position_ids` alone."""

from typing import Any

import torch
from torch import Tensor, nn

from lfattn.hf.surgery.subclass import Inputs, Stock
from lfattn.hf.tokens.call import current_call, running_call
from lfattn.hf.tokens.table_rows import lookup
from lfattn.hf.tracing import is_known


def learned(table: nn.Embedding, inputs: Inputs, stock: Stock) -> object:
    positions = _positions()
    if positions is None:
        return stock.run(inputs)
    return lookup(table, positions + getattr(table, "offset", 0))


def generated(table: nn.Module, inputs: Inputs, stock: Stock) -> object:
    positions = _positions()
    if positions is None:
        return stock.run(inputs)
    if current_call().copies is None and current_call().state.settings.table_length is None:
        stock.run(inputs)  # which grows it to the input
    return _sinusoid_at(table, positions)


def _sinusoid_at(table: Any, positions: Tensor) -> Tensor:
    """Under `max_length="any"`, rows past the table's last are worked out for this call alone."""
    weight = table.weights if hasattr(table, "weights") else table.weight
    (rows, width), state = weight.shape, current_call().state
    length = state.settings.trained_length or positions.shape[1]
    is_held = state.settings.table_length is not None or current_call().copies is not None
    if is_held and not is_known(state.first_position + length <= rows):
        further = table.get_embedding(rows + length, width, getattr(table, "padding_idx", None))
        weight = torch.cat([weight, further[rows:].to(weight)])
    return nn.functional.embedding(positions.to(weight.device), weight)


def prophetnet(table: nn.Embedding, inputs: Inputs, stock: Stock) -> object:
    positions = _positions()
    return stock.run(inputs) if positions is None else (lookup(table, positions), positions)


def clip(embeddings: Any, inputs: Inputs, stock: Stock) -> object:
    """The stock method refuses more tokens than the table has rows, whatever their positions."""
    positions, vectors = inputs.get("position_ids"), inputs.get("inputs_embeds")
    if positions is None or running_call() is None:
        return stock.run(inputs)
    vectors = embeddings.token_embedding(inputs["input_ids"]) if vectors is None else vectors
    table = embeddings.position_embedding
    if not hasattr(table, "get_embedding"):
        return vectors + table(positions)
    return vectors * embeddings.embed_scale + _sinusoid_at(table, positions).to(vectors.dtype)


def _positions() -> Tensor | None:
    call = running_call()
    return None if call is None else call.positions
