"""Adds a product of two numbers by token to the scores, as further dimensions of query and key."""

import torch
from torch import Tensor

from lfattn.core.call import QKV, Call
from lfattn.hf.runtime.input_checks import is_exporting

_EXTRA = 8  # so that rows stay aligned
_WIDEST = 256  # the largest head size that every backend serves


def can_add(call: Call) -> bool:
    """A cap would squeeze the term too."""
    query = call.qkv.query
    is_plain = call.softcap is None and call.global_qkv is None
    return is_plain and query.shape[3] + _EXTRA <= _WIDEST and not hasattr(query, "device_mesh")


def added(call: Call, of_query: Tensor, of_key: Tensor, is_on: int = 1) -> Call:
    """Both broadcast to (B, N), and count before the scale. `is_on` may be a symbolic 0 or 1."""
    query, key, value = call.qkv
    extra = _EXTRA * (1 if is_exporting() else is_on)  # which needs a fixed size
    wider = QKV(_widened(query, of_query / _EXTRA, extra), _widened(key, of_key, extra), value)
    return call._replace(qkv=wider, scale=call.score_scale)


def _widened(x: Tensor, by_token: Tensor, extra: int) -> Tensor:
    filler, size = by_token.to(x)[:, None, :, None], x.shape[3]
    if not torch.compiler.is_compiling() and isinstance(extra, int):
        return torch.cat([x, filler.expand(*x.shape[:3], extra)], 3)
    columns = torch.arange(size + extra, device=x.device)  # `cat` would fix whether it adds any
    return x.index_select(3, columns.clamp(max=size - 1)).where(columns < size, filler)
