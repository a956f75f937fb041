"""All that a patch keeps on a model: a `State` on the encoder, and `Layer`s on its attention.

A layer's pattern lives on its own module, so it stays right when layers are dropped or moved.
"""

import dataclasses
from typing import NamedTuple

from torch import nn

from lfattn.core.pattern import Pattern
from lfattn.hf.runtime.family import FAMILIES, UNKNOWN, Family
from lfattn.hf.runtime.settings import Settings

STATE, LAYERS, SHARDING = "lfattn_state", "lfattn_layers", "lfattn_sharding"


class Layer(NamedTuple):
    pattern: Pattern | None  # None for full attention
    has_globals: bool
    number: int  # its place in the encoder when that was patched


@dataclasses.dataclass(frozen=True)
class State:
    settings: Settings  # as asked for. `Target.settings` has them as the model now is
    row: str | None  # its type in `FAMILIES`
    depth: int
    first_position: int  # the id of a document's first token
    is_absolute: bool  # its positions are added to the tokens, not compared between them
    spare_positions: int | None  # how far the config's length exceeds the limit, if there is one
    added_projections: bool

    @property
    def family(self) -> Family:
        return UNKNOWN if self.row is None else FAMILIES[self.row]


def state_of(module: nn.Module) -> State | None:
    """Wrappers pass attributes on to the module that they wrap, and are not meant here."""
    return vars(module).get(STATE)


def layers_of(module: nn.Module) -> dict[int, Layer]:
    """By run, for a module that serves several layers. Empty if it is not patched."""
    layers: dict[int, Layer] = getattr(module, LAYERS, {})
    return layers


def patched_encoders(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if state_of(module) is not None]
