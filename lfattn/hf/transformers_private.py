"""All the private names of transformers, and of its Accelerate, that lfattn uses."""

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import output_capturing

from lfattn.core.dependencies import relying_on

# The config's property from which each layer learns its attention. No public one says so.
CHOICE = "_attn_implementation"
# Every model checks this property as it is built. Few use it, so callers seldom override it.
EXPERTS = "_experts_implementation"
# The last step of a push. No public method uploads a folder with `save_pretrained`'s options.
UPLOAD = "_upload_modified_files"
# The only method that is told of the weights that a checkpoint lacks, whoever loads it.
WEIGHTS_REPORT = "_adjust_missing_and_unexpected_keys"
# Where Accelerate keeps a module's hook, and the `forward` that this calls. Without them, a hooked
# model is refused.
DEVICE_HOOK, HOOKED_FORWARD = "_hf_hook", "_old_forward"

with relying_on("transformers", "choosing a model's attention"):
    _choice = getattr(PreTrainedConfig, CHOICE)


def stock_implementation(config: object) -> str:
    """Also of a config's view, which itself always names ours."""
    return (isinstance(config, PreTrainedConfig) and _choice.fget(config)) or ""


def set_implementation(config: PreTrainedConfig, name: str | None) -> None:
    """For this config, and not for those within it."""
    _choice.fset(config, {"": name})


def fused_attention_of(model: type[PreTrainedModel]) -> set[str]:
    """The kinds of attention that a class says it can use through the interface.

    Nothing public tells. If these names go, every model takes eager's way, which is always right.
    """
    declared = {
        "sdpa": getattr(model, "_supports_sdpa", False),
        "flash": getattr(model, "_supports_flash_attn", False),
        "flex": getattr(model, "_supports_flex_attn", False),
    }
    uses_interface = getattr(model, "_can_set_attn_implementation", bool)()
    return {name for name, is_supported in declared.items() if is_supported and uses_interface}


def collects_attentions() -> bool:
    """Whether the running model was asked for its attention weights."""
    collector = getattr(output_capturing, "_active_collector", None)
    if collector is None:
        return False
    # Compiled code can't read a context variable, so there it is kept in an attribute.
    is_compiling = torch.compiler.is_compiling()
    outputs = getattr(collector, "global_var", None) if is_compiling else collector.get()
    return "attentions" in (outputs or ())
