"""BigBird pads its input and builds block masks, unless its modules are set to full attention."""

from torch import nn
from transformers import PreTrainedConfig

_SPARSE, _FULL = "block_sparse", "original_full"


def switch(encoder: nn.Module, patched: bool) -> None:
    modules = list(encoder.modules())
    if any(type(module).__name__.endswith("BlockSparseAttention") for module in modules):
        for module in modules:
            if "attention_type" in vars(module):
                vars(module)["attention_type"] = _FULL if patched else _SPARSE


def needs_window(config: PreTrainedConfig) -> str | None:
    if config.attention_type != _SPARSE:
        return None
    return (
        "it was trained with random blocks, which lfattn can't express. Pass window= to use "
        "a sliding window in their place"
    )
