"""A layer with a `WindowMask`, as a call of the op."""

import torch
from torch import Tensor, nn

from lfattn.core.call import QKV, Call, ContentBias, Masks
from lfattn.core.checks import MAX_LENGTH
from lfattn.hf.attention import stock
from lfattn.hf.attention.window_mask import WindowMask
from lfattn.hf.runtime import fast_paths, packing
from lfattn.hf.runtime.input_checks import is_known
from lfattn.hf.runtime.subclass import Inputs
from lfattn.ops.functional import compute


def objection(qkv: QKV, mask: WindowMask, options: Inputs) -> str | None:
    """Why the op can't compute a layer, though it could follow its mask."""
    if stock.wants_weights(options):
        return "attention weights were asked for"
    if (qkv.query.shape[0], 1, qkv.query.shape[2], qkv.key.shape[2]) != mask.shape:
        return "it has other queries or keys than its mask"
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
        # This may be cross-attention, where a key's padding says nothing of the query in its place.
        self.hides_keys_only = self.is_full and not pattern.causal

    def prefers_sdpa(self) -> bool:
        if not (self.is_full and stock.support(self.module.config).sdpa):
            return False
        if self.mask.tokens.attention_mask is not None:
            return self.hides_keys_only  # a causal mask with padding would be N x N
        return fast_paths.sdpa_is_faster(self.op_call.qkv.query)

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
