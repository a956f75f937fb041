"""Which calls a CUDA graph can capture. Only `triton` never reads the device from the host."""

import torch

from lfattn.backends import triton
from lfattn.core.call import QKV, Call
from lfattn.core.errors import BackendError
from lfattn.core.pattern import Pattern

DEVICES = ("cuda",)  # the types that have graphs


def refuse_capture(backend: str, call: Call) -> None:
    """For the backends that size their work by the number of global tokens."""
    if call.masks.global_attention_mask is not None:
        _refuse(backend, call, "the number of global tokens")
    refuse_capture_of_buckets(backend, call)


def refuse_capture_of_buckets(backend: str, call: Call) -> None:
    if call.content is not None:
        _refuse(backend, call, "ContentBias.buckets, to check them,")


def triton_can_serve(device: torch.device, dtype: torch.dtype) -> bool:
    like = torch.empty(0, 1, 0, 1, device=device, dtype=dtype)
    return _why_not_triton(Call(QKV(like, like, like), Pattern(0, 0))) is None


def _why_not_triton(call: Call) -> str | None:
    try:
        triton.prepare(call, backward=False)
    except BackendError as error:
        return str(error).partition(". ")[0] + "."  # its own advice is to use this backend
    return None


def _refuse(backend: str, call: Call, what: str) -> None:
    if call.qkv.query.device.type not in DEVICES or not torch.cuda.is_current_stream_capturing():
        return
    reason = _why_not_triton(call)
    fix = "Use LFATTN_BACKEND=triton, or compile" if reason is None else "Compile"
    raise BackendError(
        f"The {backend} backend reads {what} on the host, which a CUDA graph can't capture. "
        f'{fix} lfattn.sliding_window with mode="reduce-overhead", which runs it between graphs.'
        + ("" if reason is None else f" The triton backend can't help: {reason}")
    )
