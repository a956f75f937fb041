"""The op under a second name, tagged so that `torch.compile` leaves it out of CUDA graphs.

A tag belongs to an op and not to a call, and the public op must stay capturable for `triton`. So
Dynamo traces this twin for calls whose backend would read the device. It is imported only then.
"""

from typing import Any

import torch
from torch import Tensor

from lfattn.backends import selection
from lfattn.backends.common import capture
from lfattn.core import dispatch
from lfattn.core.schema import BACKWARD_SIGNATURE, SIGNATURE
from lfattn.kernels.triton.tiles import MAX_HEAD_DIM
from lfattn.ops import op


def _twin(name: str, signature: str, original: Any) -> Any:
    return dispatch.define(name, signature, original, original, torch.Tag.cudagraph_unsafe)


forward_op = _twin("_uncaptured", f"({SIGNATURE}) -> (Tensor, Tensor)", op.forward_op)
backward_op = _twin("_uncaptured_backward", f"({BACKWARD_SIGNATURE}) -> Tensor[]", op.backward_op)
op.register_rules(forward_op, backward_op)


def op_for(query: Tensor, value: Tensor) -> Any:
    """While Dynamo traces a call with global tokens or a `ContentBias`."""
    if query.device.type not in capture.DEVICES or query.dim() != 4 or value.dim() != 4:
        return op.forward_op
    fits_triton = True
    if max(query.shape[3], value.shape[3]) > MAX_HEAD_DIM:  # a branch, to get a plain bool
        fits_triton = False
    return forward_op if _needs_twin(query.device, query.dtype, fits_triton) else op.forward_op


# A constant, so that the backend is still no cause for a recompile.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _needs_twin(device: torch.device, dtype: torch.dtype, fits_triton: bool) -> bool:
    if torch.compiler.is_exporting():
        return False
    may_use_triton = fits_triton and selection.requested() in ("auto", "triton")
    return not (may_use_triton and capture.triton_can_serve(device, dtype))
