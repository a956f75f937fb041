"""Hands a product's tensors to its kernel, with no copy unless a last stride isn't 1."""

import ctypes
import re
from typing import Any

import torch

from lfattn.core.band import Product, tile_count
from lfattn.core.first_use import shielded
from lfattn.core.layout import readable
from lfattn.kernels.tvm.cuda import driver, sources
from lfattn.kernels.tvm.cuda.interface import THREADS, TILE, Variant

MAX_BLOCKS = 2**20
_SCALARS = {"int": ctypes.c_int32, "int64_t": ctypes.c_int64, "float": ctypes.c_float}


class Kernel:
    def __init__(self, source: str, device: torch.device) -> None:
        # TVM orders the parameters itself, and drops those that a variant doesn't use.
        name, declarations = signature(source)
        self.parameters: dict[str, Any] = {
            words[-1].removesuffix("_ptr"): ctypes.c_void_p
            if "*" in words[0]
            else _SCALARS[words[0]]
            for words in map(str.split, declarations)
        }
        self.start = driver.load(source, name, device)

    def __call__(self, values: dict[str, Any]) -> None:
        cells = [kind(values[name]) for name, kind in self.parameters.items()]
        addresses = (ctypes.c_void_p * len(cells))(*map(ctypes.addressof, cells))
        self.start(values["blocks"], THREADS, ctypes.addressof(addresses))


def signature(source: str) -> tuple[str, list[str]]:
    """The kernel's name and the declarations of its parameters."""
    ((name, parameters),) = re.findall(
        r"__global__ void __launch_bounds__\([\d, ]+\) (\w+)\((.*)\);", source
    )
    return name, parameters.split(", ")


loaded: dict[tuple[Variant, torch.device], Kernel] = {}


def kernel(variant: Variant, device: torch.device) -> Kernel:
    def load() -> None:
        if (variant, device) not in loaded:  # another thread may have come first
            loaded[variant, device] = Kernel(sources.source(variant), device)

    if (variant, device) not in loaded:
        shielded(load)
    return loaded[variant, device]


def multiply(product: Product) -> None:
    mode, band, a, b, out, scale = product
    batch, heads, length, head_dim = b.shape
    tiles = tile_count(length, band.dilation, TILE)
    tasks = batch * heads * tiles
    values: dict[str, Any] = {
        "heads": heads,
        "length": length,
        "head_dim": head_dim,
        "scale": scale,
    }
    values.update(band._asdict(), tiles=tiles, tasks=tasks, blocks=min(tasks, MAX_BLOCKS))
    tensors = {"a": readable(a), "b": readable(b), "out": out}
    for name, x in tensors.items():
        values[name] = x.data_ptr()
        values.update(
            zip((f"{name}_batch", f"{name}_head", f"{name}_token"), x.stride(), strict=False)
        )
    kernel(Variant.of(mode, a.dtype, out.dtype), a.device)(values)
