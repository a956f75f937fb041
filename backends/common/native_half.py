"""Dense pieces in half precision through torch's CPU flash kernel, which uses matrix units."""

import functools
import math

import torch
from torch import Tensor

from lfattn.core import torch_private
from lfattn.core.call import QKV, Call, Result
from lfattn.core.layout import readable


def applies(call: Call) -> bool:
    query, _, value = call.qkv
    plain = all(x is None for x in (call.bias, call.content, call.softcap, call.dropout))
    half = query.is_cpu and query.dtype in (torch.bfloat16, torch.float16)
    fits = plain and half and query.shape[3] == value.shape[3] and has_matrix_units(query.dtype)
    return fits and None not in (torch_private.flash_forward, torch_private.flash_backward)


@functools.cache
def has_matrix_units(dtype: torch.dtype) -> bool:
    features = torch.cpu.get_capabilities()
    names = ("amx_bf16", "avx512_bf16", "bf16") if dtype == torch.bfloat16 else ("amx_fp16",)
    return any(features.get(name) for name in names)


def attend(qkv: QKV, allowed: Tensor, scale: float) -> Result:
    flash = torch_private.flash_forward
    out, lse = flash(*map(readable, qkv), attn_mask=_additive(allowed, qkv), scale=scale)
    return Result(out, lse.where(allowed.any(3), -math.inf))


def differentiate(qkv: QKV, allowed: Tensor, scale: float, result: Result, grad_out: Tensor) -> QKV:
    lse = result.lse.where(result.lse != -math.inf, 0)
    tensors = (*map(readable, (grad_out, *qkv, result.out)), lse)
    flash = torch_private.flash_backward
    return QKV(*flash(*tensors, 0.0, False, attn_mask=_additive(allowed, qkv), scale=scale))


def _additive(allowed: Tensor, qkv: QKV) -> Tensor:
    return torch.zeros_like(allowed, dtype=qkv.query.dtype).masked_fill_(~allowed, -math.inf)
