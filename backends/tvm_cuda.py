"""The `tvm` backend on CUDA: the `diagonal_mm` kernel, and attention composed from it."""

import torch

from lfattn.backends.capture import refuse_capture
from lfattn.backends.composition import Composition
from lfattn.band import MODES, Product
from lfattn.call import Call
from lfattn.kernels.tvm.cuda import launch
from lfattn.kernels.tvm.cuda.interface import Variant

multiply = launch.multiply
_composition = Composition(multiply, keeps_half=True)
forward, backward = _composition.forward, _composition.backward


def prepare(call: Call, backward: bool) -> None:
    refuse_capture("tvm", call)
    query = call.qkv.query
    for mode in MODES if backward else MODES[:2]:
        launch.kernel(Variant.of(mode, query.dtype, torch.float32), query.device)


def prepare_product(product: Product) -> None:
    launch.kernel(Variant.of(product.mode, product.a.dtype, product.out.dtype), product.a.device)
