"""The paper's separate query, key and value weights for the rows of global tokens."""

import sys

from torch import Tensor, nn

from lfattn.core.call import QKV
from lfattn.hf.surgery.plain_modules import is_plain
from lfattn.hf.surgery.subclass import Inputs, Stock
from lfattn.ops.global_rows import Linears

SUFFIX = "_global"
_NAMES = (
    ("query", "key", "value"),
    ("q_proj", "k_proj", "v_proj"),
    ("q_lin", "k_lin", "v_lin"),
    ("query_proj", "key_proj", "value_proj"),
    ("q", "k", "v"),
    ("Wqkv",),
)


def head_count(module: nn.Module) -> int:
    for holder in (module, getattr(module, "config", None)):
        for name in ("num_attention_heads", "num_heads", "n_heads", "num_attn_heads"):
            if hasattr(holder, name):
                return int(getattr(holder, name))
    raise AttributeError(f"{type(module).__name__} doesn't say how many heads it has")


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.view(*x.shape[:-1], heads, x.shape[-1] // heads).transpose(1, 2)


def names_in(module: nn.Module) -> tuple[str, ...]:
    """The attributes that hold its projections; none if they go by other names."""
    for names in _NAMES:
        if hasattr(module, names[0]) and all(hasattr(module, name) for name in names[1:]):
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


def for_global_rows(module: nn.Module, hidden: Tensor) -> QKV | Linears:
    """Left uncomputed if the weights alone say what the modules would give."""
    linears = [getattr(module, name + SUFFIX) for name in names_in(module)]
    if len(linears) != 3 or not all(type(x) is nn.Linear and is_plain(x) for x in linears):
        return QKV(*project(module, hidden, SUFFIX))
    biases = [x.weight.new_zeros(x.out_features) if x.bias is None else x.bias for x in linears]
    weights = [x.weight for x in linears]
    is_grouped = weights[0].shape != weights[1].shape
    return QKV(*project(module, hidden, SUFFIX)) if is_grouped else Linears(hidden, weights, biases)


def around_attention(module: nn.Module, inputs: Inputs, stock: Stock) -> object:
    """Covers the usual steps between projection and attention. `probe` checks that they suffice."""
    hidden, rotary = inputs[stock.signature.names[0]], inputs.get("position_embeddings")
    query_norm, key_norm = (getattr(module, name, None) for name in ("q_norm", "k_norm"))
    if rotary is None and (query_norm is None or key_norm is None):
        return stock.run(inputs | {"lfattn_global_qkv": for_global_rows(module, hidden)})
    query, key, value = project(module, hidden, SUFFIX)
    if query_norm is not None and key_norm is not None:
        query, key = query_norm(query), key_norm(key)
    if rotary is not None:
        query, key = sys.modules[module.__module__].apply_rotary_pos_emb(query, key, *rotary)
    return stock.run(inputs | {"lfattn_global_qkv": QKV(query, key, value)})
