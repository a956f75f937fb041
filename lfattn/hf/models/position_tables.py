"""Forwards for the position tables of encoders that take no `position_ids`."""

from torch import Tensor, nn

from lfattn.hf.runtime.call import CALLS, EncoderCall
from lfattn.hf.runtime.subclass import Inputs, Stock


def learned(table: nn.Embedding, inputs: Inputs, stock: Stock) -> object:
    positions = _positions()
    if positions is None:
        return stock.run(inputs)
    return _rows(table.weight, positions + getattr(table, "offset", 0))


def generated(table: nn.Module, inputs: Inputs, stock: Stock) -> object:
    found, positions = stock.run(inputs), _positions()  # the stock method grows it to the input
    if positions is None:
        return found
    return _rows(getattr(table, "weights" if hasattr(table, "weights") else "weight"), positions)


def prophetnet(table: nn.Embedding, inputs: Inputs, stock: Stock) -> object:
    positions = _positions()
    return stock.run(inputs) if positions is None else (_rows(table.weight, positions), positions)


def _positions() -> Tensor | None:
    call = CALLS.peek()
    return call.positions if isinstance(call, EncoderCall) else None


def _rows(weight: Tensor, positions: Tensor) -> Tensor:
    return nn.functional.embedding(positions.to(weight.device), weight)
