"""Grows and shrinks what limits an encoder's length: position tables, and buffers beside them."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from lfattn.core.dependencies import changed
from lfattn.core.torch_private import WRAPPED
from lfattn.hf.state.family import Family
from lfattn.hf.state.patched import State
from lfattn.hf.surgery import offload, subclass
from lfattn.hf.tokens import table_rows

_TABLES = (
    "position_embeddings",
    "position_embedding",
    "embed_positions",
    "box_position_embeddings",
)
_BUFFERS = ("position_ids", "token_type_ids")
_ADAPTED = {"original_module", "base_layer"}  # the names under which PEFT holds what it wraps
_MOST_RESERVED = 4  # rows beyond the config's length, as BART has two
_ROWS_AT_ONCE = 256  # of a sinusoid, which is worked out in float64


class Tables:
    """A `decoder` that is built from the same setting must grow with the encoder."""

    def __init__(
        self,
        encoder: nn.Module,
        decoder: nn.Module | None,
        config: PreTrainedConfig,
        family: Family,
        state: State | None,
    ) -> None:
        self.setting = family.length
        self.size: int | None = getattr(config, family.length, None) if family.text else None
        parts = [] if self.size is None else [encoder]
        if parts and decoder is not None and family.length == "max_position_embeddings":
            parts.append(decoder)
        # A patched encoder knows its table, also if that has been given another number of rows.
        known = state.table[0] if state and state.table else None
        found = [_tables_in(x, self.size or 0, known if x is encoder else None) for x in parts]
        self.tables = [table for tables in found for table in tables.values()]
        # Those that PEFT trains in their place.
        self.copies = [
            module
            for part in parts
            for name, module in part.named_modules()
            if name.rpartition(".modules_to_save.")[0].rpartition(".")[2] in _TABLES
            if isinstance(module, nn.Embedding)
        ]
        self.in_encoder = len(found[0]) if found else 0  # they come first
        # An adapter or a quantiser has rows of its own, which we can't add to.
        self.is_wrapped = any(
            unwrapped(name) != unwrapped(name, WRAPPED | _ADAPTED) or _weight(table) is None
            for tables in found
            for name, table in tables.items()
        )
        modules = [module for part in parts for module in part.modules()]
        self.generated = [module for module in modules if hasattr(type(module), "make_weights")]
        self.buffers = [
            (module, name)
            for module in modules
            for name, x in module.named_buffers(recurse=False, remove_duplicate=False)
            if name in _BUFFERS and x.shape[-1] == self.size
        ]

        own_name, own = next(iter(found[0].items() if found else ()), ("", None))
        # Positions may start after the padding token's id, or after a fixed offset.
        self.first = _first(own or next(iter(self.generated), None))
        if own is not None and not hasattr(own, "padding_idx"):  # which quantising drops
            self.first = _first(encoder.get_submodule(own_name.rpartition(".")[0]))
        self.length = self.size if self.buffers else None
        if own is not None:
            self.length = _row_count(own) - self.first - getattr(own, "offset", 0)
        self.own = (
            None
            if own is None
            else (unwrapped(own_name, WRAPPED | _ADAPTED), _row_count(own) - (self.length or 0))
        )
        # How far the config's length exceeds the longest input.
        self.spare = (self.size or 0) - (self.length or 0)
        if state and state.table and state.spare_positions is not None:
            self.spare = state.spare_positions
        self.is_absolute = (own is not None or bool(self.generated)) and not family.relative
        capped = own is not None if family.capped is None else family.capped
        self.limit = self.length if capped else None
        # Scaled rotary embeddings are worked out from the config's length, so that must stay.
        rope = getattr(config, "rope_parameters", None) or {}
        self.can_grow = rope.get("rope_type", "default") == "default"

    @property
    def was_replaced(self) -> bool:
        """By a table of another length, with no word to the config."""
        return self.length is not None and self.size != self.length + self.spare

    @property
    def is_sinusoid(self) -> bool:
        if self.is_wrapped or not self.tables:
            return False
        with offload.loaded(self.tables[0]):
            return _is_sinusoid(self.tables[0], self.tables[0].weight.detach())

    def lengthen_lookups(self, period: int, is_sinusoid: bool, is_placed: bool) -> None:
        """For tables that don't grow. `is_placed` says that we choose the encoder's positions."""
        skipped = self.in_encoder if self.is_wrapped or (is_placed and not is_sinusoid) else 0
        for table in (*self.tables[skipped:], *self.copies):
            forwards = subclass.forwards_of(table)
            if forwards[-1] is nn.Embedding and not hasattr(table, "get_embedding"):
                vars(table)[table_rows.BEYOND] = _reserved(table), period, is_sinusoid
                if len(forwards) == 1:
                    subclass.extend(table, {"forward": table_rows.around_lookup})
                else:
                    subclass.extend(table, {}, beneath=table_rows.around_lookup)

    def resized(self, length: int | None, period: int) -> Callable[[PreTrainedConfig], None]:
        """Works out the new tables. Returns the step that installs them and updates a config."""
        growth = length - self.length if length and self.length else 0
        if growth == 0 and not self.was_replaced:
            return lambda config: None
        size = (self.length or 0) + growth + self.spare
        more = size - (self.size or 0)  # for those that still fit the config
        counts = [_row_count(x) + (more if at else growth) for at, x in enumerate(self.tables)]
        weights = [_rows(x, count, period) for x, count in zip(self.tables, counts, strict=True)]

        def install(config: PreTrainedConfig) -> None:
            setattr(config, self.setting, size)
            for table, weight in zip(self.tables, weights, strict=True):
                table.weight = nn.Parameter(weight, table.weight.requires_grad)
                offload.keep_resident(table)
                for name in {"num_embeddings", "num_", "max_length"} & set(vars(table)):
                    is_rows = name == "num_embeddings"
                    vars(table)[name] = len(weight) if is_rows else vars(table)[name] + more
                if hasattr(table, "weight_integer"):
                    table.weight_integer = torch.zeros_like(weight)
            for module in self.generated:
                rows, width = module.get_buffer("weights").shape
                module.make_weights(rows + more, width, getattr(module, "padding_idx", None))  # type: ignore[operator]
            for module, name in self.buffers:
                old = getattr(module, name)
                new = torch.arange(size, device=old.device) * (name == "position_ids")
                setattr(module, name, new.view(*old.shape[:-1], size))

        return install


def unwrapped(name: str, wrappers: Collection[str] = WRAPPED) -> str:
    """A module's or a weight's name, as it would be without torch's wrappers."""
    return ".".join(part for part in name.split(".") if part not in wrappers)


def check_wrappers(model: nn.Module) -> None:
    """Behind one that `unwrapped` doesn't know, a table or a saved weight would be missed."""
    for module in model.modules():
        home = type(module).__module__
        if home.startswith(("torch._", "torch.distributed.")):
            for name, _ in module.named_children():
                if name.startswith("_") and name not in WRAPPED:
                    raise changed("torch", f"lfattn doesn't know this {type(module).__name__}")


def _tables_in(part: nn.Module, size: int, known: str | None) -> dict[str, nn.Embedding]:
    """Those that the config's length sizes. A user's own may go by the same name."""
    found: dict[str, Any] = {}
    for name, module in part.named_modules():
        plain = unwrapped(name, WRAPPED | _ADAPTED)
        is_named = plain.rpartition(".")[2] in _TABLES
        own = dict(module.named_parameters(recurse=False)) if is_named else {}
        if is_named and ("weight" in own or hasattr(module, "num_embeddings")):
            fits = 0 <= _row_count(module) - size <= _MOST_RESERVED
            if fits or plain == known or hasattr(module, "get_embedding"):
                found[name] = module
    return found


def _row_count(table: nn.Embedding) -> int:
    """A sharded model may hold its weights flat, or not at all."""
    weight = _weight(table)
    return len(weight) if weight is not None and weight.dim() == 2 else table.num_embeddings


def _weight(table: nn.Module) -> Tensor | None:
    """None for a quantised table, which has a method of that name, or integers."""
    weight = getattr(table, "weight", None)
    return weight if isinstance(weight, Tensor) and weight.is_floating_point() else None


def _reserved(table: nn.Module) -> int:
    return _first(table) + int(getattr(table, "offset", 0))


def _first(table: nn.Module | None) -> int:
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None or hasattr(table, "create_weight") else int(padding) + 1


def _rows(table: nn.Embedding, count: int, period: int) -> Tensor:
    """New rows repeat whole periods of the old ones, or carry a sinusoid on."""
    with offload.loaded(table):
        weight = table.weight.detach().clone()
    if (work_out := getattr(table, "get_embedding", None)) is not None:  # a fixed table
        fixed = work_out(count, weight.shape[1], table.padding_idx)
        return torch.cat([weight[:count], fixed[len(weight) :].to(weight)])
    index, old = torch.arange(count, device=weight.device), len(weight)
    rows = weight[table_rows.repeated(index, old, _reserved(table), period)]
    if count > old and not weight.is_meta and _is_sinusoid(table, weight):
        for start in range(old, count, _ROWS_AT_ONCE):
            part = rows[start : start + _ROWS_AT_ONCE]
            part.copy_(_sinusoids(table, start, part))
    return rows


def _is_sinusoid(table: nn.Module, weight: Tensor) -> bool:
    """The values decide: some configs claim a sinusoid for a table that was learned."""
    if weight.is_meta or weight.dim() != 2:
        return hasattr(table, "create_weight")
    sample = weight[:_ROWS_AT_ONCE].cpu()
    ideal = _sinusoids(table, 0, sample)
    return bool((sample - ideal).norm() < ideal.norm() / 2)


def _sinusoids(table: nn.Module, start: int, like: Tensor) -> Tensor:
    index = torch.arange(start, start + len(like), device="cpu")
    return table_rows.sinusoids(index, like.shape[1], hasattr(table, "create_weight"))
