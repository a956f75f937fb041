"""All of torch's private names that lfattn uses. Each is looked up when it is first needed.

docs/architecture.md has the time that each speed-up buys.
"""

import contextlib
import pkgutil
from typing import Any

from torch.autograd import forward_ad
from torch.autograd.graph import Node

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
    # Each training step asks for it. Only checkpointing needs the answer, and checks it.
    "next_node_number": ("torch.autograd:_get_sequence_nr", lambda: 0),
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
SAVED_PREFIX = "_raw_saved_"  # of the attributes by which torch's own nodes show what they hold
# A module's own step of `load_state_dict`. The public hook would put a counter into each pickle.
LOAD_WEIGHTS = "_load_from_state_dict"
# The attributes under which torch's wrappers hold a module. They show in weights' names.
WRAPPED = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def may_have_tangents() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def node_number(node: Node) -> int:
    return node._sequence_nr()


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
