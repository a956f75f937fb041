"""A wrapper may hold the config that it built its encoder from, and save that one."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from lfattn.hf.patching import entries
from lfattn.hf.patching.target import Target
from lfattn.hf.surgery.config_view import viewed

_DEPTH = 2  # as in GLiNER's `config.encoder_config`
# Not the vocabulary, which wrappers often extend.
_SIZES = ("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads")


class Held(NamedTuple):
    holder: dict[Any, Any]  # a wrapper's attributes, or those of something that it holds
    name: object
    model: PreTrainedModel
    is_shared: bool  # the model had this very config

    def update(self) -> None:
        """The old one may be the caller's too, so it is replaced and not changed."""
        own = viewed(self.model.config)
        if not self.is_shared:
            length = Target(self.model).family.length
            config = entries.detach(copy.deepcopy(viewed(self.holder[self.name])))
            vars(config).update({k: x for k, x in vars(own).items() if k in (length, entries.KEY)})
            own = config
        self.holder[self.name] = own


def held_by(given: nn.Module, models: Sequence[PreTrainedModel]) -> list[Held]:
    """Each goes to the model that has it, or else to the first of its type and sizes."""
    within = {module for model in models for module in model.modules()}
    found = []
    for wrapper in (module for module in given.modules() if module not in within):
        for holder, name, config in _configs_in(vars(wrapper), _DEPTH):
            same = [x for x in models if vars(x.config) is vars(config)]
            if owners := same or [x for x in models if _sizes(x.config) == _sizes(config)]:
                found.append(Held(holder, name, owners[0], bool(same)))
    return found


def _configs_in(holder: dict[Any, Any], depth: int) -> Iterator[tuple[Any, Any, PreTrainedConfig]]:
    for name, x in holder.items():
        if isinstance(x, PreTrainedConfig):
            yield holder, name, x
        if depth > 1 and not (isinstance(x, nn.Module | Tensor) or callable(x)):
            inner = x if isinstance(x, dict) else getattr(x, "__dict__", {})
            yield from _configs_in(inner, depth - 1)


def _sizes(config: PreTrainedConfig) -> list[object]:
    return [getattr(config, name, None) for name in _SIZES]
