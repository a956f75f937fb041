"""All of torch's private names that lfattn uses. Each is looked up when it is first needed.

docs/architecture.md has the time that each speed-up buys.
"""

import contextlib
import pkgutil
from typing import Any

from torch import nn
from torch.autograd import forward_ad

from lfattn.core.dependencies import relying_on


def _maybe() -> bool:
    """The answer that takes the general way."""
    return True


# By our name: torch's, and what stands in for it. For None, the caller takes a public way.
_SPEED_UPS: dict[str, tuple[str, object]] = {
    "is_profiling": ("torch.autograd:_profiler_enabled", _maybe),
    "is_transforming": ("torch._C:_are_functorch_transforms_active", _maybe),
    "is_dynamo_watching": ("torch._C:_dynamo.eval_frame.get_eval_frame_callback", _maybe),
    # They tell whether the dispatcher would only pass a call on.
    "keys_of": ("torch._C:_dispatch_keys", None),
    "included_keys": ("torch._C:_dispatch_tls_local_include_set", None),
    # What Inductor's code allocates with. They skip the dispatcher.
    "empty_cpu": ("torch._C:_dynamo.guards._empty_strided_cpu", None),
    "empty_cuda": ("torch._C:_dynamo.guards._empty_strided_cuda", None),
    # The public SDPA returns no log-sum-exp.
    "flash_forward": ("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu", None),
    "flash_backward": ("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward", None),
    "efficient_forward": ("torch:ops.aten._efficient_attention_forward", None),
    "efficient_backward": ("torch:ops.aten._efficient_attention_backward", None),
    # It versions a function in the compile cache, and so leaves `cache_key_tag` to the user.
    "inductor_config": ("torch._inductor.config", None),
}
# By our name: torch's, and the feature for which nothing public does the job.
_NECESSITIES = {
    "engine": ("torch.autograd:Variable._execution_engine", "activation checkpointing"),
    "promise": ("torch:_check", "unpad=True under torch.compile"),
    "device_assert": ("torch:_assert_async", "checking a model's input on a GPU"),
    # `custom_translation_table=` would be an argument that every caller has to know.
    "onnx_impl": (
        "torch.onnx._internal.exporter._torchlib._torchlib_registry:onnx_impl",
        "ONNX export",
    ),
    "onnx_exporter": ("torch.onnx._internal.exporter._core", "ONNX export"),
}
ONNX_EXPORTER = _NECESSITIES["onnx_exporter"][0]
# A module's own step of `load_state_dict`. The public hook would put a counter into each pickle.
LOAD_WEIGHTS = "_load_from_state_dict"
# The attributes under which torch's wrappers hold a module. They show in weights' names.
WRAPPED = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
# By kind, a module's table of hooks and the one for all modules. Nothing public lists hooks.
_HOOKS = {
    "forward_pre": ("_forward_pre_hooks", "_global_forward_pre_hooks"),
    "forward": ("_forward_hooks", "_global_forward_hooks"),
    "backward_pre": ("_backward_pre_hooks", "_global_backward_pre_hooks"),
    "backward": ("_backward_hooks", "_global_backward_hooks"),
}
_UNKNOWN = {0: _maybe}


def hooks_on(module: nn.Module, *kinds: str) -> list[object]:
    """`kinds` are keys of `_HOOKS`. If torch has renamed a table, it counts as having one."""
    return [x for kind in kinds for x in getattr(module, _HOOKS[kind][0], _UNKNOWN).values()]


def remove_pre_hook(module: nn.Module, hook: object) -> None:
    """One whose handle another library holds."""
    table = getattr(module, _HOOKS["forward_pre"][0])
    del table[next(key for key, x in table.items() if x is hook)]


def hooks_on_all_modules() -> list[object]:
    tables = [getattr(nn.modules.module, name, _UNKNOWN) for _, name in _HOOKS.values()]
    return [x for table in tables for x in table.values()]


def is_compiled(module: nn.Module) -> bool:
    """In place, or by its class's `forward`."""
    home = getattr(type(module).forward, "__globals__", {}).get("__name__", "")
    return getattr(module, "_compiled_call_impl", True) is not None or "._dynamo." in home


def may_have_tangents() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def __getattr__(name: str) -> Any:
    if name in _NECESSITIES:
        path, feature = _NECESSITIES[name]
        with relying_on("torch", feature):
            found = pkgutil.resolve_name(path)
    elif name in _SPEED_UPS:
        path, found = _SPEED_UPS[name]
        with contextlib.suppress(ImportError, AttributeError):
            found = pkgutil.resolve_name(path)
    else:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = found
    return found
