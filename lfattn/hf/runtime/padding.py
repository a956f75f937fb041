"""Stock's outputs at padding, which some heads read: it is hidden as a key, but is still a query.

The op hides a padded token both ways. So its mask is lifted, and padded keys get a penalty.
`fits` is 1, or in a graph for any length may turn out 0, which changes nothing.
"""

import torch
from torch import Tensor

from lfattn.core.call import Call, Masks
from lfattn.hf.runtime import score_terms
from lfattn.hf.runtime.input_checks import is_known

_PENALTY = 30_000  # finite in float16. Under `dynamic=True`, a float would break checkpointing


def asking(call: Call, real: Tensor, fits: int) -> Call:
    call = score_terms.added(call, torch.ones_like(real[:1, :1]), ~real * -_PENALTY, fits)
    rows = None if is_known(fits == 1) else real | as_flag(fits, real)
    is_global = call.masks.global_attention_mask
    is_global = None if is_global is None else is_global & real
    return call._replace(masks=Masks(rows, is_global, call.masks.segment_ids))


def without_blind_rows(out: Tensor, lse: Tensor, call: Call) -> Tensor:
    """Zeros for padding that has no real key in its window, as torch's attention gives."""
    return out * (lse > -_PENALTY / 2 * call.score_scale)[..., None]


def averaged(out: Tensor, value: Tensor, real: Tensor, fits: int) -> Tensor:
    """For a model that masks the rows of padding too, whose softmax is then uniform."""
    is_read = (~real & as_flag(fits, real))[:, None, :, None]
    return value.mean(2, keepdim=True).where(is_read, out)


def as_flag(fits: int | Tensor, like: Tensor) -> Tensor:
    """torch 2.16's ONNX exporter can't add a symbolic number to a tensor. A trace has a tensor."""
    return (fits if isinstance(fits, Tensor) else like.new_full((1, 1), fits, dtype=torch.long)) > 0
