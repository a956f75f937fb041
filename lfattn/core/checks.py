"""The one validator, shared by the op's real and fake implementations."""

import torch
from torch import Tensor

from lfattn.core.call import QKV, Call, ContentBias, Upstream

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Kernels hold token positions in 32 bits, with room for a window on each side.
MAX_LENGTH = 2**29
_LARGEST = 1e38  # kernels hold scale and softcap in float32


def check_call(call: Call) -> None:
    query = call.qkv.query
    _check_qkv(call.qkv)
    call.pattern.check(query.shape[1])
    for name, mask in zip(call.masks._fields, call.masks, strict=True):
        if mask is not None:
            _check_mask(name, mask, query)
    if call.global_qkv is not None:
        for name, given, ordinary in zip(QKV._fields, call.global_qkv, call.qkv, strict=True):
            check_alike(f"the {name} of global_qkv", given, name, ordinary)
    if call.bias is not None:
        _check_bias(call.bias, query)
    if call.content is not None:
        _check_content(call.content, query)
    if call.scale is not None and not abs(call.scale) < _LARGEST:
        raise ValueError(f"scale must be finite, got {call.scale}. Pass None for 1 / sqrt(D).")
    if call.softcap is not None and not 0 < call.softcap < _LARGEST:
        raise ValueError(
            f"softcap must be positive and finite, got {call.softcap}. Pass None for no cap."
        )
    if call.dropout is not None:
        seed = call.dropout.seed
        check_device("seed", seed, "query", query)
        if seed.dtype != torch.int64 or seed.dim() != 0:
            raise ValueError(
                f"seed must be an int64 scalar, got {seed.dtype} of shape {tuple(seed.shape)}. "
                "Draw it with torch.randint(2**30, ())."
            )
        for name in ("first_example", "first_head", "first_token"):
            if not 0 <= (first := getattr(call.dropout, name)) <= MAX_LENGTH:
                raise ValueError(f"{name} must be from 0 to {MAX_LENGTH}, got {first}.")


def check_backward(call: Call, upstream: Upstream) -> None:
    check_call(call)
    query = call.qkv.query
    rows = query.shape[:3]
    out, lse = ((*rows, call.qkv.value.shape[3]), query.dtype), (rows, call.accumulate_dtype)
    for name, given, (shape, dtype) in (
        ("out", upstream.result.out, out),
        ("lse", upstream.result.lse, lse),
        ("grad_out", upstream.grad_out, out),
        ("grad_lse", upstream.grad_lse, lse),
    ):
        if given is not None:
            check_device(name, given, "query", query)
            if given.shape != shape or given.dtype != dtype:
                raise ValueError(
                    f"{name} must be {dtype} of shape {tuple(shape)}, as the forward returned it, "
                    f"got {given.dtype} of shape {tuple(given.shape)}."
                )


def refuse_nested(name: str, x: Tensor) -> None:
    if x.is_nested:
        raise TypeError(
            f"{name} is a nested tensor. Pad its sequences and pass a mask, or lay them end to end "
            "as a batch of one and number them with lfattn.sliding_window's segment_ids=."
        )


def check_heads_tensor(name: str, x: Tensor) -> None:
    if x.dim() != 4:
        raise ValueError(
            f"{name} must have 4 dimensions (batch, heads, length, size), got shape "
            f"{tuple(x.shape)}. Split the heads with x.unflatten(-1, (heads, -1)).transpose(1, 2)."
        )
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} must be float32, bfloat16, float16 or float64, got {x.dtype}. "
            "Convert it with .float()."
        )
    if x.shape[1] == 0 or x.shape[3] == 0:
        raise ValueError(
            f"{name} needs at least one head, of size at least 1, got shape {tuple(x.shape)}."
        )
    # A symbolic length is left to the real call: a guard would refuse an unbounded `export.Dim`.
    if isinstance(x.shape[2], int) and x.shape[2] > MAX_LENGTH:
        raise ValueError(
            f"{name} has {x.shape[2]} tokens, over the limit of {MAX_LENGTH}. Split the input."
        )


def check_device(name: str, x: Tensor, other_name: str, other: Tensor) -> None:
    if x.device != other.device:
        raise ValueError(
            f"{name} is on {x.device} but {other_name} is on {other.device}. "
            f"Move it with .to('{other.device}')."
        )


def check_dtype(name: str, x: Tensor, other_name: str, other: Tensor) -> None:
    if x.dtype != other.dtype:
        raise TypeError(
            f"{name} is {x.dtype} but {other_name} is {other.dtype}. "
            f"Convert it with .to({other.dtype}), or use torch.autocast."
        )


def check_alike(name: str, x: Tensor, other_name: str, other: Tensor) -> None:
    check_device(name, x, other_name, other)
    check_dtype(name, x, other_name, other)
    if x.shape != other.shape:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)} but {other_name} has {tuple(other.shape)}. "
            "Give both the same shape, with a row for every token."
        )


def _check_qkv(qkv: QKV) -> None:
    query, key, value = qkv
    check_heads_tensor("query", query)
    batch, heads, length, size = query.shape
    for name, x in (("key", key), ("value", value)):
        check_heads_tensor(name, x)
        check_device(name, x, "query", query)
        check_dtype(name, x, "query", query)
        if x.shape[0] != batch or x.shape[2] != length:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)} but query has {tuple(query.shape)}. This is "
                "self-attention: pass (batch, heads, length, size) with the same batch and length."
            )
    if key.shape[3] != size:
        raise ValueError(
            f"key has head size {key.shape[3]} but query has {size}. "
            "Give both the same; only value's may differ."
        )
    if value.shape[1] != key.shape[1] or heads % key.shape[1] != 0:
        raise ValueError(
            f"query has {heads} heads, key {key.shape[1]} and value {value.shape[1]}. "
            "Give key and value the same number, which must divide query's."
        )


def _check_mask(name: str, mask: Tensor, query: Tensor) -> None:
    check_device(name, mask, "query", query)
    if mask.is_floating_point() or mask.is_complex():
        fix = {
            "attention_mask": "Pass 1 for real tokens and 0 for padding: `mask == 0` for an "
            "additive mask, `mask != 0` for ones and zeros.",
            "global_attention_mask": "Pass `mask != 0`, true at the global tokens.",
            "segment_ids": "Convert it with .long().",
            "key_mask": "Pass true for the keys that may be seen: `mask == 0` for an additive one.",
        }[name]
        raise TypeError(f"{name} must be bool or integer, got {mask.dtype}. {fix}")
    batch, _, length, _ = query.shape
    if mask.shape != (batch, length):
        raise ValueError(
            f"{name} must have shape (batch, length) = ({batch}, {length}), got "
            f"{tuple(mask.shape)}. Pass one entry for each token of each example."
        )


def _check_bias(bias: Tensor, query: Tensor) -> None:
    check_device("bias", bias, "query", query)
    if bias.dtype not in FLOAT_DTYPES:
        raise TypeError(f"bias must be floating point, got {bias.dtype}. Convert it with .float().")
    heads = query.shape[1]
    if bias.dim() != 2 or bias.shape[0] != heads or bias.shape[1] % 2 != 1:
        raise ValueError(
            f"bias must have shape (heads, 2R + 1) with {heads} heads, got {tuple(bias.shape)}. "
            "Pass one column for each offset j - i from -R to R."
        )


def _check_content(content: ContentBias, query: Tensor) -> None:
    by_query, by_key, buckets = content
    check_heads_tensor("ContentBias.by_query", by_query)
    check_device("ContentBias.by_query", by_query, "query", query)
    check_alike("ContentBias.by_key", by_key, "by_query", by_query)
    check_device("ContentBias.buckets", buckets, "query", query)
    if by_query.shape[:3] != query.shape[:3]:
        raise ValueError(
            f"ContentBias.by_query has shape {tuple(by_query.shape)} but query has "
            f"{tuple(query.shape)}. Give both the same batch, heads and length."
        )
    if buckets.dtype != torch.int64 or buckets.dim() != 1 or buckets.shape[0] % 2 != 1:
        raise ValueError(
            f"ContentBias.buckets must be int64 of shape (2R + 1,), got {buckets.dtype} of shape "
            f"{tuple(buckets.shape)}. Pass one column number for each offset j - i from -R to R."
        )


def check_buckets(content: ContentBias | None) -> None:
    """The one check of values. It waits for the device, so `triton` makes it in a kernel."""
    if content is not None:
        low, high = map(int, content.buckets.aminmax())
        columns = content.by_query.shape[3]
        if low < 0 or high >= columns:
            raise ValueError(
                f"ContentBias.buckets goes from {low} to {high}, but by_query has {columns} "
                f"columns. Clamp it to 0..{columns - 1}."
            )
