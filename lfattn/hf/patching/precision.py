"""Runs a model in full float32, whatever its dtype, so that rounding decides no trial run."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lfattn.core.nested import each, tensors_in

_HALF = (torch.bfloat16, torch.float16)


def dtype_of_trial(model: Any) -> torch.dtype:
    """Quantised layers have kernels of their own, which count on the model's dtype."""
    is_plain = all(type(x) is nn.Parameter and x.is_floating_point() for x in model.parameters())
    is_quantised = not is_plain or getattr(model.config, "quantization_config", None) is not None
    own: torch.dtype = model.dtype
    return own if is_quantised or own not in _HALF else torch.float32


@contextlib.contextmanager
def exact(model: nn.Module) -> Iterator[None]:
    backends: Any = torch.backends
    settings = (
        backends.cuda.matmul,
        backends.cudnn.conv,
        backends.mkldnn.matmul,
        backends.mkldnn.conv,
    )
    with contextlib.ExitStack() as stack:
        for setting in settings:
            if setting.fp32_precision not in ("ieee", "none"):
                stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
                setting.fp32_precision = "ieee"
        has_half = any(x.dtype in _HALF for x in model.parameters())
        if has_half and dtype_of_trial(model) not in _HALF:
            stack.enter_context(_InFloat32())
        yield


class _InFloat32(TorchFunctionMode):
    """Widens each weight as it is used, since a second copy of them all may not fit."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("__get__", "__set__"):
            return func(*args)
        args = [_widened_dtype(x) for x in args]
        kwargs = {name: _widened_dtype(x) for name, x in (kwargs or {}).items()}
        # Otherwise it reads only weights, as a lookup in a large table does.
        if any(x.dtype == torch.float32 for x in tensors_in((args, kwargs))):
            args, kwargs = each(_widened, (args, kwargs))
        result = func(*args, **kwargs)
        return _widened(result) if isinstance(result, Tensor) else result


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in _HALF else x


def _widened_dtype(x: object) -> object:
    return torch.float32 if isinstance(x, torch.dtype) and x in _HALF else x
