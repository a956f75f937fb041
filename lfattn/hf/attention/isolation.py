"""Keeps a NaN within its own packed document."""

import torch
from torch import Tensor

from lfattn.core.call import QKV, Call
from lfattn.hf.tokens.documents import Documents, numbered
from lfattn.hf.tracing import can_read, on_gpu


def isolated(call: Call) -> tuple[Call, Tensor | None]:
    """A kernel gives another document's values a weight of 0, and 0 times NaN is NaN.

    So those that aren't finite are taken out. Also returns, by token, whether its document had one.
    """
    value, segments = call.qkv.value, call.masks.segment_ids
    if hasattr(value, "device_mesh") or segments is None:
        return call, None
    if can_read(value) and not on_gpu(value) and value.sum(dtype=torch.float32).isfinite():
        return call, None
    is_bad = ~value.sum((1, 3), dtype=torch.float32).isfinite()
    documents = Documents(is_bad, call.masks.real_keys, numbered(segments))
    return call._replace(qkv=finite(call.qkv)), documents.last(is_bad & documents.real) >= 0


def finite(qkv: QKV) -> QKV:
    return qkv._replace(value=qkv.value.nan_to_num(0, 0, 0))


def respoilt(out: Tensor, spoilt: Tensor | None) -> Tensor:
    """A document that had a NaN must still show it."""
    return out if spoilt is None else out.masked_fill(spoilt[:, None, :, None], torch.nan)
