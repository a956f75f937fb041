"""What may be asked of a tensor or a size, in eager code and while a model is traced."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lfattn.backends.common import capture
from lfattn.core.layout import is_wrapped


def is_jit_tracing() -> bool:
    """torch is retiring `torch.jit`."""
    return hasattr(getattr(torch, "jit", None), "is_tracing") and torch.jit.is_tracing()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Asked outside the trace, in which torch 2.11 always says yes."""
    return torch.compiler.is_exporting()


def is_known(fact: bool) -> bool:
    return not is_jit_tracing() and statically_known_true(fact)


def on_gpu(x: Tensor) -> bool:
    return x.device.type in capture.DEVICES


def can_read(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or is_jit_tracing():
        return False
    if type(x) is not Tensor or is_wrapped(x):
        return False
    return not (x.is_meta or (on_gpu(x) and torch.cuda.is_current_stream_capturing()))


def clamped(size: Any, least: Any, most: Any) -> Any:
    """With no comparison, which would fix the answer in a graph. A trace has tensors for sizes."""
    if isinstance(size, Tensor):
        return size.clamp(max=most).clamp(min=least)
    if torch.compiler.is_dynamo_compiling():  # which in torch 2.11 fails on `sym_min` of two ints
        return max(least, min(size, most))
    return torch.sym_max(least, torch.sym_min(size, most))


def as_flag(fits: int | Tensor, like: Tensor) -> Tensor:
    """torch 2.16's ONNX exporter can't add a symbolic number to a tensor. A trace has a tensor."""
    return (fits if isinstance(fits, Tensor) else like.new_full((1, 1), fits, dtype=torch.long)) > 0
