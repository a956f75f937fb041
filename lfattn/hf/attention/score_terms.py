"""Adds a product of two numbers by token to the scores, as further dimensions of query and key."""

import torch
from torch import Tensor

from lfattn.core.call import QKV, Call

_ALIGNMENT = 16  # of the widened heads' size
_WIDEST = 256  # the largest head size that every backend serves


def can_add(call: Call) -> bool:
    """A cap would squeeze the term too."""
    query = call.qkv.query
    is_plain = call.softcap is None and call.global_qkv is None
    return is_plain and query.shape[3] < _WIDEST and not hasattr(query, "device_mesh")


def added(call: Call, of_query: Tensor, of_key: Tensor) -> Call:
    """Both broadcast to (B, N), and count before the scale."""
    query, key, value = call.qkv
    extra = _ALIGNMENT - query.shape[3] % _ALIGNMENT
    wider = QKV(_widened(query, of_query / extra, extra), _widened(key, of_key, extra), value)
    return call._replace(qkv=wider, scale=call.score_scale)


def _widened(x: Tensor, by_token: Tensor, extra: int) -> Tensor:
    """Stored token by token. The output follows, so the model merges its heads with no copy."""
    x = x.transpose(1, 2)
    columns = by_token.to(x)[:, :, None, None].expand(*x.shape[:3], extra)
    return torch.cat([x, columns], 3).transpose(1, 2)
