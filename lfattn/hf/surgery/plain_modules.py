"""Whether a module does just what its class says, so that it may be computed in another way."""

from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from lfattn.core import torch_private
from lfattn.hf.tracing import is_exporting


def written_in(function: object) -> str:
    """Its module's name. Unlike `__module__`, this is not copied by `functools.wraps`."""
    name = str(getattr(function, "__globals__", {}).get("__name__", ""))
    inner = getattr(function, "__wrapped__", None)
    # transformers puts its checkpointing around each layer's `forward`.
    return written_in(inner) if inner and name == "transformers.modeling_layers" else name


def hooks_on(module: nn.Module, *kinds: str) -> list[object]:
    """Each one's function, also from behind a `functools.partial`."""
    return [getattr(x, "func", x) for x in torch_private.hooks_on(module, *kinds)]


def is_plain(module: nn.Module) -> bool:
    """Not hooked or offloaded, and with a weight that is neither quantised nor sharded."""
    if "forward" in vars(module):
        return False
    own = torch_private.hooks_on(module, "forward_pre", "forward", "backward_pre", "backward")
    shared = torch_private.hooks_on_all_modules()
    # The FLOP counter's hooks only note which module is running.
    watch = [isinstance(getattr(x, "__self__", None), ModuleTracker) for x in shared]
    weight = getattr(module, "weight", None)
    # Export puts stand-ins for plain weights, and keeps the class of those that hold others.
    stands_in = is_exporting() and not hasattr(weight, "__tensor_flatten__")
    is_dense = weight is None or type(weight) in (nn.Parameter, Tensor) or stands_in
    return len(own) == 0 and all(watch) and is_dense
