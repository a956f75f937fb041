"""Where a layer's attention can be computed in two ways, which is faster. Both give the same."""

import math

import torch
from torch import Tensor

from lfattn.backends import selection
from lfattn.core import torch_private
from lfattn.core.call import Call
from lfattn.hf.state.family import Family
from lfattn.hf.tracing import can_read, is_exporting, is_known
from lfattn.kernels.tvm import toolchain
from lfattn.ops import global_rows
from lfattn.ops.functional import compute
from lfattn.ops.global_rows import Linears

# Here the CPU kernel is ahead of SDPA: see "Full attention" in docs/benchmarks.md. Below, its
# lead depends on the CPU, and a short input should not wait for a kernel to be built.
_FUSED_FROM = 1024
# Below this, spreading a bias table over every pair of tokens costs less than a launch.
_TABLE_FUSED_FROM = 32


def prefers_sdpa(query: Tensor, table: Tensor | None, family: Family) -> bool:
    """For a patched layer with full attention."""
    if hasattr(query, "device_mesh") or family.causal:
        return False
    if table is not None:
        if not family.vouches or family.averages_padding or family.banded:
            return False
        if not (query.is_cpu and can_read(query)):  # exported, a row of only padding would be NaN
            return False
        holds_every_offset = 2 * query.shape[2] - 1 <= table.shape[-1]  # which `sdpa` needs
        return holds_every_offset and query.shape[2] < _TABLE_FUSED_FROM
    return sdpa_is_faster(query)


def sdpa_is_faster(query: Tensor) -> bool:
    """At full attention."""
    # A dynamic length counts as long, so that one graph serves all.
    if is_known(query.shape[2] < _FUSED_FROM):
        return True
    if torch.onnx.is_in_onnx_export():  # where SDPA would hold N x N scores
        return False
    return not has_faster_kernel(query)


def has_faster_kernel(query: Tensor) -> bool:
    """Than SDPA, at full attention on a long input. On a GPU, no timing has shown that."""
    return query.is_cpu and bool(_has_faster_kernel(query.dtype))


def sdpa(call: Call, dropout: float) -> Tensor:
    """For a call whose window covers the input. A causal one must have no padding."""
    (query, key, value), real, table = call.qkv, call.masks.real_keys, call.bias
    mask = None if real is None else real[:, None, None]
    if table is not None:
        length, middle = query.shape[2], table.shape[1] // 2
        offsets = table[None, :, middle - length + 1 : middle + length].to(query.dtype)
        bias = offsets.unfold(2, length, 1).flip(2)  # each row starts one offset before the last
        mask = bias if mask is None else bias.where(mask, -math.inf)
    group = query.shape[1] // key.shape[1]
    if mask is not None and group > 1:  # on CUDA, only SDPA's N x N kernel takes both
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    is_grouped = query.shape[1] != key.shape[1]
    return torch.nn.functional.scaled_dot_product_attention(
        query,
        key,
        value,
        mask,
        dropout,
        call.pattern.causal,
        scale=call.scale,
        enable_gqa=is_grouped,
    )


# A constant, so that the backend is still no cause for a recompile.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_faster_kernel(dtype: torch.dtype) -> bool:
    has_amx = torch.cpu.get_capabilities().get("amx_bf16")  # which only SDPA uses
    if dtype == torch.float64 or (has_amx and dtype != torch.float32):
        return False
    return selection.requested() in ("auto", "tvm") and toolchain.has_compiler()


def with_linears(call: Call, linears: Linears, most: int | None) -> Tensor:
    """The output, for global projections that may be folded. `most` bounds the global tokens."""
    (query, key, _), is_global = call.qkv, call.masks.global_attention_mask
    if is_global is None:
        is_global, most = torch.zeros_like(linears.hidden[..., 0], dtype=torch.bool), 0
    folded = call._replace(masks=call.masks._replace(global_attention_mask=is_global))
    is_compiling = torch.compiler.is_compiling()
    can_fold = call.content is None and query.shape[1] == key.shape[1]
    # Uncompiled on a GPU, the fold's many small launches would outlast the three products.
    if can_fold and (query.is_cpu or is_compiling) and not hasattr(query, "device_mesh"):
        if most is None and can_read(is_global):
            most = global_rows.most_in_an_example(folded.masks)
        if most is not None and most <= global_rows.fold_limit(query):
            return global_rows.fold(folded, compute(call)[0], linears, most)
        # That op reads the mask, which a GPU must not wait for. Exported programs don't hold it.
        is_plain = not (is_exporting() or torch_private.is_transforming())
        if most is None and is_compiling and query.is_cpu and is_plain:
            return global_rows.fold_if_few(folded, compute(call)[0], linears)
    return compute(call._replace(global_qkv=linears.project(query.shape[1])))[0]
