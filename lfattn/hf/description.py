"""What each layer of a model now does."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from lfattn.core.table import format_table
from lfattn.hf import backend_description, torch_encoder
from lfattn.hf.attention.multihead import SETTINGS
from lfattn.hf.attention.projections import has_global
from lfattn.hf.backend_description import BackendLayer
from lfattn.hf.limits import pipelines
from lfattn.hf.patching import defaults
from lfattn.hf.patching.search import targets
from lfattn.hf.state.patched import SHARDING, Layer, layers_of
from lfattn.hf.state.settings import ANY, GlobalTokens


class LayerDescription(NamedTuple):
    window: tuple[int, int] | None  # keys to the left and right; None for full attention
    dilation: tuple[int, ...] = (1,)
    block: int = 1
    global_tokens: GlobalTokens = "none"
    global_projections: bool = False


@dataclasses.dataclass(frozen=True, repr=False)
class Description:
    model_type: str
    patched: bool
    max_length: int | None
    layers: tuple[LayerDescription, ...]
    # The arguments with which `patch` would give it this attention again.
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    trained_length: int | None = None  # as given to `patch`
    full_length: int | None = None  # documents up to this long get full attention
    unpad: bool = False
    is_sharded: bool = False  # by `shard_sequence`
    overlap: int = 0
    balance: bool = False
    reads_text: bool = True  # if not, it takes the sizes of input that the stock model takes
    period: int | None = None  # a longer document's positions repeat below this
    backend_layers: tuple[BackendLayer, ...] | None = None  # with attn_implementation="lfattn"
    pooling: str = "first"

    def __repr__(self) -> str:
        if self.backend_layers is not None:
            title = f'{self.model_type}, with attn_implementation="lfattn"'
            return f"{title}\n{backend_description.as_text(self.backend_layers)}"
        state = "patched" if self.patched else "not patched"
        rows = [["layers", "window", "dilation", "block", "global tokens", "global projections"]]
        for layer, run in itertools.groupby(enumerate(self.layers), key=lambda item: item[1]):
            first, *others = (index for index, _ in run)
            rows.append(
                [
                    f"{first}-{others[-1]}" if others else str(first),
                    "full" if layer.window is None else "-{} to +{}".format(*layer.window),
                    ",".join(map(str, layer.dilation)),
                    str(layer.block),
                    str(layer.global_tokens),
                    "yes" if layer.global_projections else "no",
                ]
            )
        limit = "any length" if self.max_length is None else f"up to {self.max_length} tokens"
        limit = limit if self.reads_text else "input sizes as in stock"
        lines = [f"{self.model_type}, {state}, {limit}"]
        if self.trained_length is not None:
            lines[0] += f", trained length {self.trained_length}"
        if self.unpad:
            lines[0] += ", unpadded"
        if self.is_sharded:
            lines[0] += ", sequence sharded"
        if self.full_length is not None:
            lines.append(f"Full attention for documents of up to {self.full_length} tokens. Else:")
        lines.append(format_table(rows))
        if self.period:
            overlap = f", with an overlap of {self.overlap}" if self.overlap else ""
            lines.append(f"Positions start again after {self.period}{overlap}.")
        if self.balance:
            lines.append("Global tokens keep their trained share of attention.")
        if self.pooling == "mean":
            lines.append("The first token's output is the mean of its document's.")
        return "\n".join(lines)


def describe(model: object) -> Description:
    """The attention of each layer. Prints as a table.

    Takes whatever `patch` takes, or a model with `attn_implementation="lfattn"`.
    """
    model, _ = pipelines.module_in(model)
    if (on_backend := backend_description.model_on_backend(model)) is not None:
        return _describe_backend(on_backend)
    stack = torch_encoder.layers_in(model)
    if torch_encoder.is_alone(model):
        return _describe_torch([layer.self_attn for layer in stack])
    (target, task_models), *others = targets(model)
    if others:
        raise ValueError(f"model holds {1 + len(others)} models. Describe each on its own.")
    layers = [LayerDescription(window) for window in target.own_windows()]
    if target.state is None:
        limit, text = target.tables.limit, target.family.text
        return Description(target.type, False, limit, tuple(layers), reads_text=text)
    settings = target.settings()
    for at, ((module, _), layer) in enumerate(zip(target.runs(), target.layers(), strict=True)):
        layers[at] = _describe_layer(layer, settings.rule, has_global(module)) or layers[at]
    limit = target.tables.limit
    if limit and settings.table_length:
        limit = None if settings.asked_length == ANY else settings.max_length
    return Description(
        model_type=target.type,
        patched=True,
        max_length=limit,
        layers=tuple(layers),
        options=defaults.options(target, task_models),
        trained_length=settings.trained_length if "trained_length" in settings.asked else None,
        period=settings.trained_length if target.tables.is_absolute else None,
        full_length=settings.full_length,
        unpad=settings.unpad,
        is_sharded=SHARDING in vars(target.encoder),
        overlap=settings.overlap,
        balance=settings.balance,
        reads_text=target.family.text,
        pooling=settings.pooling,
    )


def _describe_backend(model: PreTrainedModel) -> Description:
    found, config = backend_description.layers_of(model), model.config
    layers = tuple(LayerDescription(layer.window) for layer in found)
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return Description(config.model_type, False, limit, layers, backend_layers=found)


def _describe_layer(
    layer: Layer | None, rule: GlobalTokens, projections: bool = False
) -> LayerDescription | None:
    if layer is None or (pattern := layer.pattern) is None:
        return None
    window, rule = (pattern.left, pattern.right), rule if layer.has_globals else "none"
    return LayerDescription(window, pattern.dilation, pattern.block, rule, projections)


def _describe_torch(attention: Sequence[nn.Module]) -> Description:
    layers, options = [], {}
    for module in attention:
        if (settings := vars(module).get(SETTINGS)) is not None:
            options = settings.options(torch_encoder.OPTIONS)
        found = _describe_layer(layers_of(module).get(0), options.get("global_tokens", "none"))
        layers.append(found or LayerDescription(None))
    return Description("TransformerEncoder", bool(options), None, tuple(layers), options)
