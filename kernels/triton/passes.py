"""Plans the forward and the backward: the tensors that each needs, and its launches."""

import functools

import torch
from torch import Tensor

from lfattn.core.call import QKV, Call, Masks, Upstream
from lfattn.kernels.triton import bias_gradient
from lfattn.kernels.triton.backward_query import NUM_STATISTICS
from lfattn.kernels.triton.content_bias import add_content
from lfattn.kernels.triton.launch import add_launches, max_splits
from lfattn.kernels.triton.mask_tables import add_tables
from lfattn.kernels.triton.plan import (
    Allocation,
    Planner,
    copied,
    dense_allocation,
    heads_allocation,
)

_GLOBAL = tuple(f"global_{name}" for name in QKV._fields)


def forward(call: Call) -> Planner:
    planner, query = _with_inputs(call), call.qkv.query
    planner.allocate("out", heads_allocation(query, call.qkv.value.shape[3], query.dtype))
    planner.allocate("lse", dense_allocation(query.shape[:3], torch.float32))
    planner.output("out")
    planner.output("lse")
    add_launches(planner, call, {"forward": 1})
    return planner


def backward(call: Call, upstream: Upstream) -> Planner:
    planner, query = _with_inputs(call), call.qkv.query
    batch, heads, seqlen, _ = query.shape
    for name, x in (("out", upstream.result.out), ("grad_out", upstream.grad_out)):
        planner.read(name, x, x.stride(3) == 1)
    _read_dense(planner, lse=upstream.result.lse, grad_lse=upstream.grad_lse)
    planner.scratch("statistics", batch * heads * NUM_STATISTICS.value * seqlen)

    # A program's query heads must share their residues. If a group's don't, each goes alone.
    group_size, dilations = heads // call.qkv.key.shape[1], call.pattern.dilation
    apart = any(d != dilations[head - head % group_size] for head, d in enumerate(dilations))
    apart |= call.content is not None  # `by_key` has a row for each query head
    _add_gradients(planner, QKV._fields, call.qkv, apart)
    if call.global_qkv is not None:
        _add_gradients(planner, _GLOBAL, call.global_qkv, apart)
    if call.content is not None:
        for name, x in zip(("grad_bias_by_query", "grad_bias_by_key"), call.content, strict=False):
            allocation = heads_allocation(x, x.shape[3], x.dtype)
            planner.allocate(name, allocation._replace(dtype=torch.float32), zeroed=True)
            planner.output(
                name, None if x.dtype == torch.float32 else functools.partial(copied, allocation)
            )
    if upstream.wants_bias and call.bias is not None:
        bins = dense_allocation((*call.bias.shape, bias_gradient.BINS.value), torch.int64)
        planner.allocate("bias_bins", bins, zeroed=True)
        planner.output("bias_bins", functools.partial(bias_gradient.summed, dtype=call.bias.dtype))

    add_launches(planner, call, {"backward_query": 1, "backward_key": 1 if apart else group_size})
    return planner


def _with_inputs(call: Call) -> Planner:
    planner, splits = Planner(call.qkv.query.device), max_splits(call)
    for name, x in zip(QKV._fields, call.qkv, strict=True):
        planner.read(name, x, x.stride(3) == 1)
    if splits and call.global_qkv is not None:
        for name, x in zip(_GLOBAL, call.global_qkv, strict=True):
            planner.read(name, x, x.stride(3) == 1)
    _read_dense(planner, bias=call.bias, seed=call.dropout.seed if call.dropout else None)
    masks = {name: x for name, x in zip(Masks._fields, call.masks, strict=True) if x is not None}
    if masks:
        add_tables(planner, masks, call.qkv.query.shape[1] * splits)
    if call.content is not None:
        add_content(planner, call.content)
    return planner


def _read_dense(planner: Planner, **tensors: Tensor | None) -> None:
    for name, x in tensors.items():
        if x is not None:
            planner.read(name, x, x.is_contiguous())


def _add_gradients(planner: Planner, names: tuple[str, ...], qkv: QKV, apart: bool) -> None:
    for name, x in zip(names, qkv, strict=True):
        grad, allocation = f"grad_{name}", heads_allocation(x, x.shape[3], x.dtype)
        if name not in planner.strides:  # `global_qkv` with no global tokens
            planner.allocate(grad, allocation, zeroed=True)
            planner.output(grad)
        elif apart and x.shape[1] < qkv.query.shape[1]:
            planner.allocate(grad, heads_allocation(qkv.query, x.shape[3], torch.float32))
            planner.output(grad, functools.partial(_sum_over_groups, allocation))
        else:
            planner.allocate(grad, allocation)
            planner.output(grad)


def _sum_over_groups(allocation: Allocation, grad: Tensor) -> Tensor:
    return copied(allocation, grad.unflatten(1, (allocation.shape[1], -1)).sum(2))
