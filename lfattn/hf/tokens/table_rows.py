"""The rows of a position table past its last: the trained ones again, or its sinusoid carried on.

A table grows by these. One that stays as it is gives them when asked.
"""

import torch
from torch import Tensor, nn

from lfattn.hf.surgery.subclass import Inputs, Stock

# On a table that stays as it is: its reserved rows, its period, and whether it is a sinusoid.
BEYOND = "lfattn_beyond"


def repeated(index: Tensor, rows: int, reserved: int, period: int) -> Tensor:
    """Within the table, by whole periods. Its first rows may be `reserved`, as for padding."""
    whole = (rows - reserved) // period * period or max(rows - reserved, 1)
    return index.where(index < rows, reserved + (index - reserved) % whole)


def sinusoids(index: Tensor, width: int, in_halves: bool) -> Tensor:
    """In float64, which Apple's GPUs lack. `in_halves` puts all sines before all cosines."""
    index = index.cpu() if index.is_mps else index
    column = torch.arange(width, device=index.device)
    column = torch.cat([column[0::2], column[1::2]]) if in_halves else column
    angle = index[..., None].double() / 10000 ** ((column // 2 * 2).double() / width)
    # Older releases of ONNX Runtime have no cosine in float64.
    return (angle + (column % 2).double() * (torch.pi / 2)).sin()


def lookup(table: nn.Embedding, index: Tensor) -> Tensor:
    weight, beyond = table.weight, getattr(table, BEYOND, None)
    index = index.to(weight.device)
    if beyond is None:
        return nn.functional.embedding(index, weight)
    (reserved, period, is_sinusoid), (rows, width) = beyond, weight.shape
    found = nn.functional.embedding(repeated(index, rows, reserved, period), weight)
    if not is_sinusoid:
        return found
    further = sinusoids(index, width, hasattr(table, "create_weight")).to(found.dtype)
    return found.where(index[..., None] < rows, further.to(found.device))


def around_lookup(table: nn.Embedding, inputs: Inputs, stock: Stock) -> Tensor:
    """In place of `nn.Embedding.forward`."""
    return lookup(table, inputs[stock.signature.names[0]])
