"""A view of a config that always names our attention, and shares every other setting with it.

Only the encoder's modules hold views, so a decoder with the same config keeps its own attention.
"""

import copy
import inspect

from transformers import PreTrainedConfig

from lfattn.hf.pickling import restore
from lfattn.hf.surgery.subclass import is_extended, lookalike, once_each
from lfattn.hf.transformers_private import CHOICE, set_implementation, stock_implementation

IMPLEMENTATION = "lfattn"


def view_of(config: PreTrainedConfig) -> PreTrainedConfig:
    view = object.__new__(_view_class(type(config)))
    object.__setattr__(view, "__dict__", vars(config))
    object.__setattr__(view, "_lfattn_viewed", config)
    return view


def viewed(config: PreTrainedConfig) -> PreTrainedConfig:
    """The config behind a view, or `config` if it is none."""
    behind: PreTrainedConfig = config._lfattn_viewed if is_extended(config) else config
    return behind


@once_each
def _view_class(stock: type[PreTrainedConfig]) -> type[PreTrainedConfig]:
    def choose(self: PreTrainedConfig, implementation: str | None) -> None:
        if implementation != IMPLEMENTATION:
            setattr(viewed(self), CHOICE, implementation)

    def copy_of(self: PreTrainedConfig) -> PreTrainedConfig:
        """Models copy their config to change it for one layer, so this must share nothing."""
        twin = copy.copy(viewed(self))
        set_implementation(twin, IMPLEMENTATION)
        return twin

    def validate(self: PreTrainedConfig) -> None:
        twin = copy.copy(viewed(self))
        twin.output_attentions = False
        twin.validate()

    def ask_for_weights(self: PreTrainedConfig, asked: bool) -> None:
        config, chosen = viewed(self), stock_implementation(self)
        set_implementation(config, "eager")
        config.output_attentions = asked
        set_implementation(config, chosen or None)

    members = {
        "__slots__": ("_lfattn_viewed",),
        "__new__": lambda cls, *args, **settings: stock(*args, **settings),
        "__reduce_ex__": lambda self, protocol: (restore, ("config", {"config": viewed(self)})),
        "__copy__": copy_of,
        "__eq__": lambda self, other: self._lfattn_viewed == viewed(other),
        CHOICE: property(lambda self: IMPLEMENTATION, choose),
        # Stock's setter and validator want eager attention, but ours gives its weights too.
        "validate": validate,
        "output_attentions": inspect.getattr_static(stock, "output_attentions").setter(
            ask_for_weights
        ),
    }
    return lookalike(stock, members)
