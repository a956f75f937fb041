"""The kernel for this CPU and a dtype: from memory, else the disk cache, else the compiler."""

import functools
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lfattn.core import dropout
from lfattn.core.first_use import shielded
from lfattn.kernels import cache
from lfattn.kernels.tvm import toolchain
from lfattn.kernels.tvm.cpu.interface import RegisterTile, Variant

Kernel = Callable[..., int]


class Processor(NamedTuple):
    """A level of an instruction set. A cache of kernels for one serves any CPU that has it."""

    target: tuple[tuple[str, Any], ...]  # for TVM
    register_tile: RegisterTile


def _processor(register_tile: RegisterTile, **target: Any) -> Processor:
    return Processor((("kind", "llvm"), *target.items()), register_tile)


# Each tile has enough accumulators to hide an FMA's latency, and registers left for operands.
# With only two vectors for each broadcast, Intel's cores can't issue AVX-512's FMAs fast enough.
PROCESSORS = {
    "avx512": _processor(RegisterTile(16, 3, 8), mcpu="x86-64-v4"),
    "avx2": _processor(RegisterTile(8, 3, 4), mcpu="x86-64-v3"),
    "neon": _processor(RegisterTile(4, 4, 4), mattr=("+neon",)),
    "baseline": _processor(RegisterTile(4, 2, 4)),
}

_loaded: dict[tuple[str, torch.dtype, torch.dtype | None, str], Kernel] = {}


@functools.cache
def host() -> str:
    """Follows torch's own choice of vector instructions, and so `ATEN_CPU_CAPABILITY`."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return "neon"
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return capability if capability in PROCESSORS else "baseline"


@functools.cache
def has_bfloat16_dot() -> bool:
    """Only on AMD's CPUs, which alone have SSE4a, is `vdpbf16ps` known to beat two FMAs."""
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") and features.get("sse4a"))


def _takes_pairs(dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and host() == "avx512" and has_bfloat16_dot()


def register_tile(dtype: torch.dtype) -> RegisterTile:
    tile = PROCESSORS[host()].register_tile
    return tile._replace(vectors=2) if _takes_pairs(dtype) else tile


def kernel(name: str, dtype: torch.dtype, content_dtype: torch.dtype | None = None) -> Kernel:
    key = (name, dtype, content_dtype, host())

    def load() -> None:
        if key not in _loaded:  # another thread may have come first
            content = None if content_dtype is None else _name(content_dtype)
            dot = name in ("forward", "backward") and _takes_pairs(dtype)
            variant = Variant(name, _name(dtype), register_tile(dtype), content, dot)
            _loaded[key] = _load(variant, host())

    if key not in _loaded:
        shielded(load)
    return _loaded[key]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _load(variant: Variant, level: str) -> Kernel:
    here = Path(__file__).parent
    stem = cache.stem(
        f"cpu-{variant.name}-{variant.dtype}-{level}",
        [*here.glob("*.py"), here.parent / "ir.py"],
        variant,
        dropout.MULTIPLIERS,
        toolchain.compiler_version(),
        platform.system(),
        platform.machine(),
    )
    if (path := cache.find(stem, ".o")) is None:
        builder = toolchain.import_generator("lfattn.kernels.tvm.cpu.build")
        module = builder.build(variant, dict(PROCESSORS[level].target))
        cache.try_save(stem, ".o", functools.partial(builder.write_object, module))
        path = cache.find(stem, ".o")
    if path is not None:  # or else TVM compiles the module in memory
        module = toolchain.link(path)
    function: Kernel = module[variant.name]
    return function
