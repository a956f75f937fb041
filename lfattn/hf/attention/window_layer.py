"""A layer with a `WindowMask`, as a call of the op."""

from torch import Tensor, nn

from lfattn.core.call import QKV, Call
from lfattn.core.checks import MAX_LENGTH
from lfattn.core.pattern import Pattern
from lfattn.hf.attention import fast_paths, isolation, stock
from lfattn.hf.attention.window_mask import WindowMask
from lfattn.hf.surgery.subclass import Inputs
from lfattn.hf.tracing import is_known
from lfattn.kernels.triton.tiles import MAX_HEAD_DIM
from lfattn.ops.functional import compute


def objection(qkv: QKV, mask: WindowMask, options: Inputs) -> str | None:
    """Why the op can't compute a layer, though it could follow its mask."""
    if stock.wants_weights(options):
        return "attention weights were asked for"
    if mask.tensor is not None:
        return "the model computes with its mask"
    if (qkv.query.shape[0], 1, qkv.query.shape[2], qkv.key.shape[2]) != mask.shape:
        return "it has other queries or keys than its mask"
    if not qkv.query.is_cpu and max(qkv.query.shape[3], qkv.value.shape[3]) > MAX_HEAD_DIM:
        return f"the fast GPU kernels take head sizes up to {MAX_HEAD_DIM}"
    for name, x in options.items():
        if isinstance(x, Tensor) and x.is_floating_point() and x.dim() > 2:
            return f"it adds its {name} to the scores"
    return None


class WindowLayer:
    """One run of an attention module."""

    def __init__(self, module: nn.Module, qkv: QKV, mask: WindowMask, pattern: Pattern) -> None:
        self.module, self.mask = module, mask
        # The op wants a query for each key, and a static cache's empty slots left out.
        query = nn.functional.pad(qkv.query, (0, 0, mask.past, 0)) if mask.past else qkv.query
        length, tokens = query.shape[2], mask.tokens
        aligned = QKV(query, qkv.key[:, :, :length], qkv.value[:, :, :length])
        self.op_call = Call(aligned, pattern, tokens.to(query.device))

        reach = pattern.left if pattern.causal else min(pattern.left, pattern.right)
        covers = reach == MAX_LENGTH or is_known(length <= reach + 1)
        self.is_full = covers and tokens.segment_ids is None and max(pattern.dilation) == 1

    def prefers_sdpa(self) -> bool:
        needs_square_mask = self.op_call.pattern.causal and self.mask.tokens.key_mask is not None
        if needs_square_mask or not (self.is_full and stock.support(self.module.config).sdpa):
            return False
        return fast_paths.sdpa_is_faster(self.op_call.qkv.query)

    def compute(self, call: Call) -> tuple[Tensor, Tensor, None]:
        call, spoilt = isolation.isolated(call)
        out, lse = compute(call)
        return isolation.respoilt(out, spoilt), lse, None
