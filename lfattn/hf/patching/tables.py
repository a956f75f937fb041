"""Grows and shrinks what limits an encoder's length: position tables, and buffers beside them."""

from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from lfattn.core.dependencies import changed
from lfattn.core.torch_private import WRAPPED
from lfattn.hf.patching import offload
from lfattn.hf.runtime.family import Family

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
    ) -> None:
        self.setting = family.length
        self.size: int | None = getattr(config, family.length, None) if family.text else None
        parts = [encoder, decoder] if family.length == "max_position_embeddings" else [encoder]
        parts = [] if self.size is None else parts
        found = [[] if part is None else list(_tables_in(part, self.size or 0)) for part in parts]
        self.tables = [table for tables in found for table in tables]
        modules = [module for part in parts if part is not None for module in part.modules()]
        self.generated = [module for module in modules if hasattr(type(module), "make_weights")]
        self.buffers = [
            (module, name)
            for module in modules
            for name, x in module.named_buffers(recurse=False, remove_duplicate=False)
            if name in _BUFFERS and x.shape[-1] == self.size
        ]

        own = found[0][0] if found and found[0] else None
        # Positions may start after the padding token's id, or after a fixed offset.
        self.first = _first(own or next(iter(self.generated), None))
        self.length = self.size if self.buffers else None
        if own is not None:
            self.length = _row_count(own) - self.first - getattr(own, "offset", 0)
        self.is_absolute = (own is not None or bool(self.generated)) and not family.relative
        capped = own is not None if family.capped is None else family.capped
        self.limit = self.length if capped else None
        # Scaled rotary embeddings are worked out from the config's length, so that must stay.
        rope = getattr(config, "rope_parameters", None) or {}
        self.can_grow = rope.get("rope_type", "default") == "default"

    def resized(self, length: int | None, period: int) -> Callable[[PreTrainedConfig], None]:
        """Works out the new tables. Returns the step that installs them and updates a config."""
        growth = length - self.length if length and self.length else 0
        if growth == 0:
            return lambda config: None
        weights = [_rows(table, _row_count(table) + growth, period) for table in self.tables]

        def install(config: PreTrainedConfig) -> None:
            size = getattr(config, self.setting) + growth
            setattr(config, self.setting, size)
            for table, weight in zip(self.tables, weights, strict=True):
                table.weight = nn.Parameter(weight, table.weight.requires_grad)
                offload.keep_resident(table)
                for name in {"num_embeddings", "num_", "max_length"} & set(vars(table)):
                    vars(table)[name] += growth
                if hasattr(table, "weight_integer"):
                    table.weight_integer = torch.zeros_like(weight)
            for module in self.generated:
                rows, width = module.get_buffer("weights").shape
                module.make_weights(rows + growth, width, getattr(module, "padding_idx", None))  # type: ignore[operator]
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


def _tables_in(part: nn.Module, size: int) -> Iterator[nn.Embedding]:
    """Those that the config's length sizes. A user's own may go by the same name."""
    for name, module in part.named_modules():
        is_named = unwrapped(name, WRAPPED | _ADAPTED).rpartition(".")[2] in _TABLES
        own = dict(module.named_parameters(recurse=False)) if is_named else {}
        if is_named and ("weight" in own or isinstance(module, nn.Embedding)):
            spare = _row_count(module) - size
            if 0 <= spare <= _MOST_RESERVED or hasattr(module, "get_embedding"):
                yield module


def _row_count(table: nn.Embedding) -> int:
    """A sharded model may hold its weights flat, or not at all."""
    return len(table.weight) if table.weight.dim() == 2 else table.num_embeddings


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
    reserved, old = _first(table) + getattr(table, "offset", 0), len(weight)
    index = torch.arange(count, device=weight.device)
    whole = max((old - reserved) // period * period, 1)
    rows = weight[index.where(index < old, reserved + (index - reserved) % whole)]
    if count > old and not weight.is_meta:
        # The values decide: some configs claim a sinusoid for a table that was learned.
        in_halves, sample = hasattr(table, "create_weight"), weight[:_ROWS_AT_ONCE].cpu()
        ideal = _sinusoids(0, sample, in_halves)
        if (sample - ideal).norm() < ideal.norm() / 2:
            for start in range(old, count, _ROWS_AT_ONCE):
                part = rows[start : start + _ROWS_AT_ONCE]
                part.copy_(_sinusoids(start, part, in_halves))
    return rows


def _sinusoids(start: int, like: Tensor, in_halves: bool) -> Tensor:
    count, width = like.shape
    column = torch.arange(width, dtype=torch.float64, device="cpu")
    position = torch.arange(start, start + count, dtype=torch.float64, device="cpu")[:, None]
    angle = position / 10000 ** (column // 2 * 2 / width)
    mixed = torch.where(column % 2 == 0, angle.sin(), angle.cos())
    return torch.cat([mixed[:, 0::2], mixed[:, 1::2]], 1) if in_halves else mixed
