"""Whether a module does just what its class says, so that it may be computed in another way."""

from torch import Tensor, nn
from torch.nn.modules import module as every_module
from torch.utils.module_tracker import ModuleTracker

from lfattn.hf.tracing import is_exporting


def _hook_table(kind: str) -> str:
    """The private attribute in which a module keeps such hooks, found by registering one."""
    module = nn.Module()
    getattr(module, f"register_{kind}_hook")(print)
    return next(k for k, x in vars(module).items() if isinstance(x, dict) and print in x.values())


_OWN_HOOKS = {
    x: _hook_table(x) for x in ("forward_pre", "forward", "full_backward_pre", "full_backward")
}
_SHARED_HOOKS = [
    name
    for name, x in vars(every_module).items()
    if isinstance(x, dict) and not name.startswith("__") and "registration" not in name
]


def written_in(function: object) -> str:
    """Its module's name. Unlike `__module__`, this is not copied by `functools.wraps`."""
    name = str(getattr(function, "__globals__", {}).get("__name__", ""))
    inner = getattr(function, "__wrapped__", None)
    # transformers puts its checkpointing around each layer's `forward`.
    return written_in(inner) if inner and name == "transformers.modeling_layers" else name


def hooks_on(module: nn.Module, *kinds: str) -> list[object]:
    """Each one's function, also from behind a `functools.partial`."""
    hooks = [x for kind in kinds for x in getattr(module, _OWN_HOOKS[kind]).values()]
    return [getattr(x, "func", x) for x in hooks]


def is_plain(module: nn.Module) -> bool:
    """Not hooked or offloaded, and with a weight that is neither quantised nor sharded."""
    if "forward" in vars(module):
        return False
    own = [len(getattr(module, name)) for name in _OWN_HOOKS.values()]
    shared = [x for name in _SHARED_HOOKS for x in getattr(every_module, name).values()]
    # The FLOP counter's hooks only note which module is running.
    watch = [isinstance(getattr(x, "__self__", None), ModuleTracker) for x in shared if callable(x)]
    weight = getattr(module, "weight", None)
    # Export puts stand-ins for plain weights, and keeps the class of those that hold others.
    stands_in = is_exporting() and not hasattr(weight, "__tensor_flatten__")
    is_dense = weight is None or type(weight) in (nn.Parameter, Tensor) or stands_in
    return sum(own) == 0 and all(watch) and is_dense
