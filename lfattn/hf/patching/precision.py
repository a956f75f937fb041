"""Runs a model in full float32, whatever its dtype, so that rounding decides no trial run."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lfattn.backends.selection import use_backend
from lfattn.core.nested import each, tensors_in
from lfattn.hf.surgery.subclass import Inputs
from lfattn.ops.op import forward_op

_HALF = (torch.bfloat16, torch.float16)
_PLAIN = (Tensor, nn.Parameter)
_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_PRODUCTS = (
    *(torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, torch.addmm, torch.baddbmm),
    *(torch.einsum, nn.functional.linear, nn.functional.multi_head_attention_forward),
    *(nn.functional.scaled_dot_product_attention, forward_op),
)


def is_quantised(model: Any) -> bool:
    is_plain = all(type(x) is nn.Parameter and x.is_floating_point() for x in model.parameters())
    is_packed = any(type(x).__module__.startswith("torch.ao.") for x in model.modules())
    return is_packed or not is_plain or bool(getattr(model.config, "quantization_config", None))


def dtype_of_trial(model: Any) -> torch.dtype:
    """Quantised layers have kernels of their own, which count on the model's dtype."""
    own: torch.dtype = model.dtype
    return own if is_quantised(model) or own not in _HALF else torch.float32


@contextlib.contextmanager
def exact(model: nn.Module, inputs: Inputs) -> Iterator[Inputs]:
    """Gives a copy of the inputs for the run."""
    with contextlib.ExitStack() as stack:
        if coarse := _coarse_functions(inputs):
            stack.enter_context(_InFloat64(coarse))
        if dtype_of_trial(model) not in _HALF:
            inputs = each(_widened, inputs)
            if any(x.dtype in _HALF for x in model.parameters()):
                stack.enter_context(_InFloat32())
        yield each(torch.clone, inputs)


def _coarse_functions(inputs: Inputs) -> set[object]:
    """Those that torch is set to round to TF32 or bfloat16 on the inputs' devices."""
    backends: Any = torch.backends
    settings = {
        "cuda": (backends.cuda.matmul, backends.cudnn.conv),
        "cpu": (backends.mkldnn.matmul, backends.mkldnn.conv),
    }
    found: set[object] = set()
    for device in settings.keys() & {x.device.type for x in tensors_in(inputs)}:
        for setting, functions in zip(settings[device], (_PRODUCTS, _CONVOLUTIONS), strict=True):
            found |= set() if setting.fp32_precision in ("ieee", "none") else set(functions)
    return found


class _InFloat64(TorchFunctionMode):
    """torch's settings hold for the whole process, and once changed they can't be put back."""

    def __init__(self, functions: set[object]) -> None:
        super().__init__()
        self.functions = functions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        floats = [x for x in tensors_in(given) if x.is_floating_point()]
        are_plain = all(type(x) in _PLAIN and x.dtype == torch.float32 for x in floats)
        if func not in self.functions or not are_plain:
            return func(*given[0], **given[1])
        args, kwargs = each(lambda x: x.double() if x.is_floating_point() else x, given)
        # A backend that the user has named may have no float64.
        with use_backend("chunks") if func is forward_op else contextlib.nullcontext():
            result = func(*args, **kwargs)
        return each(lambda x: x.float() if x.is_floating_point() else x, result)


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
