"""Stock's outputs at padding, which some heads read: it is hidden as a key, but is still a query.

`fits` is 1, or in a graph for any length may turn out 0, which leaves padding the op's zeros.
"""

from torch import Tensor

from lfattn.core.call import Call
from lfattn.hf.tracing import as_flag, is_known


def asking(call: Call, real: Tensor, fits: int) -> Call:
    rows = None if is_known(fits == 1) else real | as_flag(fits, real)
    return call._replace(masks=call.masks._replace(attention_mask=rows, key_mask=real))


def averaged(out: Tensor, value: Tensor, real: Tensor, fits: int) -> Tensor:
    """For a model that masks the rows of padding too, whose softmax is then uniform."""
    is_read = (~real & as_flag(fits, real))[:, None, :, None]
    return value.mean(2, keepdim=True).where(is_read, out)
