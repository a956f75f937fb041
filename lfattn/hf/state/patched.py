"""All that a patch keeps on a model: a `State` on the encoder, and `Layer`s on its attention.

A layer's pattern lives on its own module, so it stays right when layers are dropped or moved.
"""

import dataclasses
from typing import Any, NamedTuple

from torch import nn

from lfattn.core.pattern import Pattern
from lfattn.hf import pickling
from lfattn.hf.state.family import FAMILIES, NOT_TEXT, TEXT, Family
from lfattn.hf.state.settings import Settings

STATE, LAYERS, SHARDING = "lfattn_state", "lfattn_layers", "lfattn_sharding"
OTHER_PATCHES = "lfattn_other_patches"  # on a model: those of its adapters that aren't active


class Layer(NamedTuple):
    pattern: Pattern | None  # None for full attention
    has_globals: bool
    number: int  # its place in the encoder when that was patched

    def __reduce__(self) -> tuple[Any, ...]:
        pattern = self.pattern and self.pattern._asdict()
        return pickling.restore, ("layer", self._asdict() | {"pattern": pattern})


def unpickled_layer(pattern: dict[str, Any] | None, **fields: Any) -> Layer:
    return Layer(Pattern(**pattern) if pattern else None, **fields)


@dataclasses.dataclass(frozen=True)
class State:
    settings: Settings  # as asked for. `Target.settings` has them as the model now is
    row: str | None  # its type in `FAMILIES`
    depth: int
    first_position: int  # the id of a document's first token
    is_absolute: bool  # its positions are added to the tokens, not compared between them
    spare_positions: int | None  # how far the config's length exceeds the limit, if there is one
    added_projections: bool
    table: tuple[str, int] | None = None  # its position table's name, and how many rows it reserves
    slices_types: bool = False  # its default token types are a buffer as long as that table
    may_pool: bool = False  # something may read a row's first position as its first token
    text: bool = True

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.restore, ("state", vars(self))

    @property
    def family(self) -> Family:
        return (TEXT if self.text else NOT_TEXT) if self.row is None else FAMILIES[self.row]


def state_of(module: nn.Module) -> State | None:
    """Wrappers pass attributes on to the module that they wrap, and are not meant here."""
    return vars(module).get(STATE)


def layers_of(module: nn.Module) -> dict[int, Layer]:
    """By run, for a module that serves several layers. Empty if it is not patched."""
    layers: dict[int, Layer] = getattr(module, LAYERS, {})
    return layers


def active_adapters(model: nn.Module) -> list[str]:
    """As PEFT's layers have them. Once one is deleted, each layer chooses its own next."""
    found = (
        getattr(type(x), "active_adapters", None) and x.active_adapters for x in model.modules()
    )
    return list(dict.fromkeys(name for x in found if isinstance(x, list) for name in x))


def other_patch(adapter: str) -> ValueError:
    return ValueError(
        f"The adapter {adapter!r} was trained on another patch than its model now has. Call "
        f"model.set_adapter({adapter!r}) first, which brings that back."
    )


def patched_encoders(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if state_of(module) is not None]
