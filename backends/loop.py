"""One diagonal at a time, in plain PyTorch: the Longformer paper's baseline."""

import torch

from lfattn.backends.common.capture import refuse_capture
from lfattn.backends.common.composition import Composition
from lfattn.core.band import Product
from lfattn.core.call import Call


def prepare(call: Call, backward: bool) -> None:
    refuse_capture("loop", call)


def prepare_product(product: Product) -> None:
    """It serves any."""


def multiply(product: Product) -> None:
    mode, (first, columns, dilation), a, b, out, scale = product
    length, dtype = a.shape[2], product.accumulate_dtype
    a, b, total = a.to(dtype), b.to(dtype), torch.zeros_like(out, dtype=dtype)
    reach = (length - 1) // dilation
    for diagonal in range(max(first, -reach), min(first + columns, reach + 1)):
        column, offset = diagonal - first, diagonal * dilation
        i = slice(max(-offset, 0), length - max(offset, 0))
        j = slice(max(offset, 0), length - max(-offset, 0))
        if mode == "scores":
            total[:, :, i, column] = (a[:, :, i] * b[:, :, j]).sum(3)
        elif mode == "context":
            total[:, :, i].addcmul_(a[:, :, i, column, None], b[:, :, j])
        else:
            total[:, :, j].addcmul_(a[:, :, i, column, None], b[:, :, i])
    torch.mul(total, scale, out=out)


_composition = Composition(multiply, keeps_half=False)
forward, backward = _composition.forward, _composition.backward
