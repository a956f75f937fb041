"""The paper's separate query, key and value weights for the rows of global tokens."""

import sys

from torch import Tensor, nn

from lfattn.hf.runtime.attention import head_count, split_heads
from lfattn.hf.runtime.subclass import Inputs, Stock

SUFFIX = "_global"
_NAMES = (
    ("query", "key", "value"),
    ("q_proj", "k_proj", "v_proj"),
    ("q_lin", "k_lin", "v_lin"),
    ("query_proj", "key_proj", "value_proj"),
    ("q", "k", "v"),
    ("Wqkv",),
)


def names_in(module: nn.Module) -> tuple[str, ...]:
    """The attributes that hold its projections; none if they go by other names."""
    for names in _NAMES:
        if all(hasattr(module, name) for name in names):
            return names
    return ()


def has_global(module: nn.Module) -> bool:
    """Whether it has global projections, its own or ours."""
    names = names_in(module)
    return len(names) > 0 and hasattr(module, names[0] + SUFFIX)


def is_global_weight(name: str) -> bool:
    return any(f".{x}{SUFFIX}." in name for names in _NAMES for x in names)


def adapt_too(adapter_config: object, module: nn.Module) -> None:
    """They began as copies, so a PEFT adapter for `query` is meant for the global rows' too."""
    settings = vars(adapter_config)
    targets = settings.get("target_modules")
    if isinstance(targets, str) and targets != "all-linear" and SUFFIX not in targets:
        settings["target_modules"] = f"(?:{targets})(?:{SUFFIX})?"
    elif targets and not isinstance(targets, str):
        copies = {x + SUFFIX for x in targets if x.rpartition(".")[2] in names_in(module)}
        settings["target_modules"] = {*targets, *copies}


def project(module: nn.Module, hidden: Tensor, suffix: str = "") -> list[Tensor]:
    parts = [getattr(module, name + suffix)(hidden) for name in names_in(module)]
    parts = parts if len(parts) == 3 else list(parts[0].chunk(3, -1))
    size = parts[0].shape[-1] // head_count(module)
    return [split_heads(x, x.shape[-1] // size) for x in parts]


def around_attention(module: nn.Module, inputs: Inputs, stock: Stock) -> object:
    """Covers the usual steps between projection and attention. `probe` checks that they suffice."""
    query, key, value = project(module, inputs[stock.signature.names[0]], SUFFIX)
    norms = [getattr(module, name, None) for name in ("q_norm", "k_norm")]
    if norms[0] is not None and norms[1] is not None:
        query, key = norms[0](query), norms[1](key)
    if inputs.get("position_embeddings") is not None:
        rotate = sys.modules[module.__module__].apply_rotary_pos_emb
        query, key = rotate(query, key, *inputs["position_embeddings"])
    return stock.run(inputs | {"lfattn_global_qkv": (query, key, value)})
