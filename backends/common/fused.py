"""Pieces through torch's own fused attention: flash on the CPU, and memory-efficient on CUDA."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lfattn.backends.common import gpus
from lfattn.backends.common.partition import Chunks
from lfattn.core import torch_private
from lfattn.core.call import QKV, Call, Result, Upstream

_ALIGNMENT = 8  # elements, of each row that the CUDA kernel reads
_LSE_ALIGNMENT = 32
_MAX_BATCH = 2**16 - 1  # of a CUDA grid


def applies(call: Call, upstream: Upstream | None) -> bool:
    """Their mask is added to the scores, so it would not keep a NaN in its own document."""
    extras = call.bias, call.content, call.softcap, call.dropout, call.masks.segment_ids
    if any(x is not None for x in (*extras, upstream and upstream.grad_lse)):
        return False
    query = call.qkv.query
    if not runs_as_cuda(query):
        flash = torch_private.flash_forward, torch_private.flash_backward
        return query.is_cpu and None not in flash
    efficient = torch_private.efficient_forward, torch_private.efficient_backward
    fits = query.dtype != torch.float64 and len(query) <= _MAX_BATCH
    return fits and None not in efficient and has_efficient_kernel(query.device, _dtype(query))


def readied(qkv: QKV) -> QKV:
    """Infinite keys become NaN. For scores that are all -inf, the kernels give an `lse` of 0."""
    return qkv._replace(key=qkv.key.add(qkv.key, alpha=0))


def attend(qkv: QKV, chunks: Chunks, allowed: Tensor, scale: float) -> Result:
    """Takes and gives a piece's (B, H, tokens, D). A row with no key gets an `lse` of -inf."""
    inputs = _inputs(qkv, chunks, allowed)
    kernel = _efficient_forward if runs_as_cuda(qkv.query) else _flash_forward
    out, lse = _on_each(functools.partial(kernel, scale=scale), inputs)
    lse = lse + inputs[3].amax(4)
    return Result(out[..., : qkv.value.shape[3]].flatten(2, 3), lse.flatten(2))


def differentiate(
    qkv: QKV, chunks: Chunks, allowed: Tensor, scale: float, result: Result, grad_out: Tensor
) -> QKV:
    """`result` is over all pieces."""
    inputs = _inputs(qkv, chunks, allowed)
    out, grad_out = (chunks.rows(_readable(x, inputs[0].shape[4])) for x in (result.out, grad_out))
    lse = chunks.rows(result.lse.nan_to_num(math.nan, math.inf, 0))
    kernel = _efficient_backward if runs_as_cuda(qkv.query) else _flash_backward
    found = _on_each(functools.partial(kernel, scale=scale), [*inputs, out, lse, grad_out])
    query, key, value = (x[..., : like.shape[3]] for x, like in zip(found, qkv, strict=True))
    return QKV(query.flatten(2, 3), chunks.summed(key), chunks.summed(value))


def runs_as_cuda(x: Tensor) -> bool:
    return x.is_cuda and not torch.version.hip


@functools.cache
def has_efficient_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    x = torch.empty(1, 1, _ALIGNMENT, _ALIGNMENT, device=device, dtype=dtype)
    cuda = torch.backends.cuda
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):  # or the first caller's choice would be kept
        return cuda.can_use_efficient_attention(cuda.SDPAParams(x, x, x, x, 0.0, False, False))


@functools.cache
def has_matrix_units(device: torch.device, dtype: torch.dtype) -> bool:
    """For a dtype of half precision."""
    if device.type == "cuda":
        return dtype == torch.float16 or gpus.capability(device) >= (8, 0)
    features = torch.cpu.get_capabilities()
    names = ("amx_bf16", "avx512_bf16", "bf16") if dtype == torch.bfloat16 else ("amx_fp16",)
    return any(features.get(name) for name in names)


def _dtype(x: Tensor) -> torch.dtype:
    is_slow = x.element_size() == 2 and not has_matrix_units(x.device, x.dtype)
    return torch.float32 if is_slow else x.dtype


def _aligned(size: int, unit: int = _ALIGNMENT) -> int:
    return size + -size % unit


def _readable(x: Tensor, head_dim: int) -> Tensor:
    """As the kernels take it: one head size for all, and aligned rows. Seldom a copy."""
    x = x.resolve_neg().to(_dtype(x))
    steps = (x.data_ptr() // x.element_size(), *x.stride()[:3])
    has_rows = x.shape[3] == head_dim <= x.stride(2) and x.stride(3) == 1
    if has_rows and not any(n % _ALIGNMENT for n in steps):
        return x
    wide = x.new_zeros(*x.shape[:3], head_dim)
    wide[..., : x.shape[3]] = x
    return wide


def _inputs(qkv: QKV, chunks: Chunks, allowed: Tensor) -> list[Tensor]:
    """Query, key, value and additive mask, by chunk. The chunks' keys are overlapping views."""
    head_dim = _aligned(max(x.shape[3] for x in qkv))
    query, key, value = (_readable(x, head_dim) for x in qkv)
    query, key, value = chunks.rows(query), chunks.keys(key), chunks.keys(value)
    shape = (*allowed.shape[:3], chunks.size, key.shape[3])
    mask = query.new_empty(*shape[:4], _aligned(shape[4]))[..., : shape[4]]
    # 1 - 1 / allowed is 0 or -inf. On the CPU, `where` would take eight times as long.
    one = query.new_ones(())
    torch.addcdiv(one, one, allowed.view(torch.uint8).expand(shape), value=-1, out=mask)
    return [query, key, value, mask]


def _on_each(kernel: Callable[..., Sequence[Tensor]], inputs: list[Tensor]) -> list[Tensor]:
    """They are (B, H, chunks, ...). A kernel has one batch dimension, so loop over the shorter."""
    batch, _, count = inputs[0].shape[:3]
    outer = 0 if batch <= count else 2
    expanded = (x.expand(batch, -1, count, *x.shape[3:]) for x in inputs)
    turns = zip(*(x.movedim((outer, 2 - outer), (0, 1)) for x in expanded), strict=True)
    results = zip(*(kernel(*turn) for turn in turns), strict=True)
    stacked = (torch.stack(parts) if parts[1:] else parts[0][None] for parts in results)
    return [x.movedim((0, 1), (outer, 2 - outer)) for x in stacked]


def _flash_forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Sequence[Tensor]:
    out, lse = torch_private.flash_forward(q, k, v, attn_mask=mask, scale=scale)
    return out, lse


def _flash_backward(*inputs: Tensor, scale: float) -> Sequence[Tensor]:
    *qkv, mask, out, lse, grad_out = inputs
    flash = torch_private.flash_backward
    return QKV(*flash(grad_out, *qkv, out, lse, 0.0, False, attn_mask=mask, scale=scale))


def _efficient_options(query: Tensor, key: Tensor, mask: Tensor, scale: float) -> dict[str, object]:
    return {
        "bias": mask.expand(-1, query.shape[1], -1, -1),
        "cu_seqlens_q": None,
        "cu_seqlens_k": None,
        "max_seqlen_q": query.shape[2],
        "max_seqlen_k": key.shape[2],
        "dropout_p": 0.0,
        "custom_mask_type": 0,
        "scale": scale,
    }


def _efficient_forward(*inputs: Tensor, scale: float) -> Sequence[Tensor]:
    query, key, value, mask = inputs
    out, lse, *_ = torch_private.efficient_forward(
        *(x.transpose(1, 2) for x in (query, key, value)),
        compute_log_sumexp=True,
        **_efficient_options(query, key, mask, scale),
    )
    return out.transpose(1, 2), lse[..., : query.shape[2]]


def _efficient_backward(*inputs: Tensor, scale: float) -> Sequence[Tensor]:
    query, key, value, mask, out, lse, grad_out = inputs
    rows, no_seed = query.shape[2], torch.empty((), dtype=torch.long, device="cpu")
    lse = nn.functional.pad(lse, (0, _aligned(rows, _LSE_ALIGNMENT) - rows), value=math.inf)
    *grads, _ = torch_private.efficient_backward(
        *(x.transpose(1, 2) for x in (grad_out, query, key, value)),
        out=out.transpose(1, 2).contiguous(),  # it doesn't read this one's strides
        logsumexp=lse.contiguous(),
        philox_seed=no_seed,
        philox_offset=no_seed,
        bias_requires_grad=False,
        num_splits_key=1,  # with more, gradients would not repeat bit for bit
        **_efficient_options(query, key, mask, scale),
    )
    return [x.transpose(1, 2) for x in grads]
