"""A layer with a `WindowMask`, as a call of the op."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from lfattn.core.call import QKV, Call, ContentBias, Masks
from lfattn.core.checks import MAX_LENGTH
from lfattn.hf.attention import stock
from lfattn.hf.attention.window_mask import WindowMask
from lfattn.hf.runtime import fast_paths, packing
from lfattn.hf.runtime.input_checks import is_known
from lfattn.hf.runtime.subclass import Inputs
from lfattn.kernels.triton.tiles import MAX_HEAD_DIM
from lfattn.ops.functional import compute

# The parameters of an attention module that is given no second sequence to attend to.
_OF_ONE_SEQUENCE = {
    *("self", "hidden_states", "attention_mask", "position_embeddings", "position_ids"),
    *("cache", "past_key_values", "kwargs"),
}


def objection(qkv: QKV, mask: WindowMask, options: Inputs) -> str | None:
    """Why the op can't compute a layer, though it could follow its mask."""
    if stock.wants_weights(options):
        return "attention weights were asked for"
    if (qkv.query.shape[0], 1, qkv.query.shape[2], qkv.key.shape[2]) != mask.shape:
        return "it has other queries or keys than its mask"
    if not qkv.query.is_cpu and max(qkv.query.shape[3], qkv.value.shape[3]) > MAX_HEAD_DIM:
        return f"the fast GPU kernels take head sizes up to {MAX_HEAD_DIM}"
    for name, x in options.items():
        if isinstance(x, Tensor) and x.is_floating_point() and x.dim() > 2:
            return f"it adds its {name} to the scores"
    return None


class WindowLayer:
    """One run of an attention module. `options` are its keywords for the interface."""

    def __init__(self, module: nn.Module, qkv: QKV, mask: WindowMask, options: Inputs) -> None:
        self.module, self.mask, self.options = module, mask, options
        # The op wants a query for each key, and a static cache's empty slots left out.
        query = nn.functional.pad(qkv.query, (0, 0, mask.past, 0)) if mask.past else qkv.query
        length, pattern, tokens = query.shape[2], mask.pattern_of(module), mask.tokens
        aligned = QKV(query, qkv.key[:, :, :length], qkv.value[:, :, :length])
        self.op_call = Call(aligned, pattern, tokens.to(query.device))

        reach = pattern.left if pattern.causal else min(pattern.left, pattern.right)
        covers = reach == MAX_LENGTH or is_known(length <= reach + 1)
        self.is_full = covers and tokens.segment_ids is None and max(pattern.dilation) == 1
        # In cross-attention, a key's padding says nothing of the query in its place.
        may_cross = self.is_full and not pattern.causal and not _reads_one_sequence(type(module))
        self.hides_keys_only = may_cross and tokens.attention_mask is not None

    def prefers_sdpa(self) -> bool:
        query, pattern, tokens = self.op_call.qkv.query, self.op_call.pattern, self.mask.tokens
        needs_square_mask = pattern.causal and tokens.attention_mask is not None
        if needs_square_mask or not (self.is_full and stock.support(self.module.config).sdpa):
            return False
        return self.hides_keys_only or fast_paths.sdpa_is_faster(query)

    def compute(self, call: Call) -> tuple[Tensor, Tensor, None]:
        query, real = call.qkv.query, call.masks.attention_mask
        if self.hides_keys_only and real is not None:
            by_key = real.to(query.dtype).log()[:, None, :, None].expand(*query.shape[:3], 1)
            buckets = real.new_zeros(1, dtype=torch.long)
            bias = ContentBias(torch.zeros_like(by_key), by_key, buckets)
            call = call._replace(masks=Masks(), content=bias)
        call, spoilt = packing.isolated(call)
        out, lse = compute(call)
        return packing.respoilt(out, spoilt), lse, None

    def own_rows(self, out: Tensor) -> Tensor:
        """From (B, past + N, H, D)."""
        out = out[:, self.mask.past :]
        if self.mask.last_row is None:
            return out.contiguous()
        last_query = self.op_call.qkv._replace(query=self.op_call.qkv.query[:, :, -1:])
        last, _ = stock.attend(self.module, last_query, self.mask.last_row, self.options)
        return torch.cat([out[:, :-1], last.to(out.dtype)], 1)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _reads_one_sequence(kind: type) -> bool:
    return _parameters(kind) <= _OF_ONE_SEQUENCE


@functools.cache
def _parameters(kind: Any) -> set[str]:
    return set(inspect.signature(kind.forward).parameters)
