"""Runs a model in full float32, whatever its dtype, so that rounding decides no trial run."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lfattn.core.nested import each, tensors_in
from lfattn.hf.runtime.subclass import Inputs

_HALF = (torch.bfloat16, torch.float16)


def dtype_of_trial(model: Any) -> torch.dtype:
    """Quantised layers have kernels of their own, which count on the model's dtype."""
    is_plain = all(type(x) is nn.Parameter and x.is_floating_point() for x in model.parameters())
    is_quantised = not is_plain or getattr(model.config, "quantization_config", None) is not None
    own: torch.dtype = model.dtype
    return own if is_quantised or own not in _HALF else torch.float32


@contextlib.contextmanager
def exact(model: nn.Module, inputs: Inputs) -> Iterator[Inputs]:
    """Gives a copy of the inputs for the run."""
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
        if dtype_of_trial(model) not in _HALF:
            inputs = each(_widened, inputs)
            if any(x.dtype in _HALF for x in model.parameters()):
                stack.enter_context(_InFloat32())
        yield each(torch.clone, inputs)


class _InFloat32(TorchFunctionMode):
    """Widens each weight as it meets the input, since a second copy of them all may not fit.

    What is done to weights alone stays as it is, since it may be their loading from a disk.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        dtypes = {x.dtype for x in tensors_in((args, kwargs))}
        if torch.float32 not in dtypes and not dtypes.isdisjoint(_HALF):
            result = func(*args, **kwargs)
            is_lookup = torch.long in dtypes or torch.int in dtypes
            return each(_widened, result) if is_lookup else result
        if func not in (Tensor.view, torch.frombuffer):  # whose dtype says what the bytes are
            args = [_widened_dtype(x) for x in args]
            kwargs = {name: _widened_dtype(x) for name, x in kwargs.items()}
        return func(*each(_widened, args), **each(_widened, kwargs))


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in _HALF else x


def _widened_dtype(x: object) -> object:
    return torch.float32 if isinstance(x, torch.dtype) and x in _HALF else x
