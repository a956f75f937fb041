"""What the kernels and their launcher agree on."""

from typing import NamedTuple

import torch

from lfattn.core.band import MODES, Mode

TILE = 64  # tile_m, tile_n and tile_k
THREADS = 128


class Variant(NamedTuple):
    """All that is fixed in a kernel's source. Every size is a run-time value."""

    mode: Mode
    dtype: str
    out_dtype: str

    @staticmethod
    def of(mode: Mode, dtype: torch.dtype, out_dtype: torch.dtype) -> "Variant":
        return Variant(mode, *(str(x).removeprefix("torch.") for x in (dtype, out_dtype)))


VARIANTS = [
    Variant(mode, dtype, out_dtype)
    for mode in MODES
    for dtype in ("float32", "float16", "bfloat16")
    for out_dtype in sorted({dtype, "float32"})
]
