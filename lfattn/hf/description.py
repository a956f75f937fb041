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

_GLOBAL_TOKENS = {
    "ends": "the first and last",
    "first": "the first",
    "question": "the first and last, or a pair's shorter text",
    "first_text": "the first and last, or a pair's first text",
    "class": "the class tokens",
    "none": "none",
}


class LayerDescription(NamedTuple):
    """The attention of one layer.

    Attributes:
        window: how many keys a token sees to its left and to its right. `None` is full attention.
        dilation: the step between those keys, for all heads or for each.
        block: the window's edges snap to blocks of this many tokens.
        global_tokens: as in `patch`.
        global_projections: whether global tokens have weights of their own.
    """

    window: tuple[int, int] | None
    dilation: tuple[int, ...] = (1,)
    block: int = 1
    global_tokens: GlobalTokens = "none"
    global_projections: bool = False


@dataclasses.dataclass(frozen=True, repr=False)
class Description:
    """What `describe` returns. Print it for a summary.

    Attributes:
        model_type: as in the model's config, such as `"bert"`.
        patched: whether `patch` has changed the model.
        max_length: the longest input that it takes, or `None` for any length.
        layers: the attention that each layer gives a long input.
        options: the arguments with which `patch` would give another model the same attention.
        trained_length: as given to `patch`.
        full_length: inputs of up to this many tokens keep the model's own attention.
        unpad: whether padding is skipped in training too.
        is_sharded: whether `shard_sequence` has been applied.
        overlap: how many tokens are read twice where the positions start again.
        balance: how far, from 0 to 1, global tokens keep their trained share of attention.
        reads_text: false for a model of images, sound or series.
        period: in a long input, the positions start again before they reach this.
        backend_layers: with `attn_implementation="lfattn"`, which layers run on the op.
        pooling: `"mean"` if the first token's output is the mean of its document's.
    """

    model_type: str
    patched: bool
    max_length: int | None
    layers: tuple[LayerDescription, ...]
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    trained_length: int | None = None
    full_length: int | None = None
    unpad: bool = False
    is_sharded: bool = False
    overlap: int = 0
    balance: bool | float = False
    reads_text: bool = True
    period: int | None = None
    backend_layers: tuple[BackendLayer, ...] | None = None
    pooling: str = "first"

    def __repr__(self) -> str:
        if self.backend_layers is not None:
            title = f'{self.model_type}, with attn_implementation="lfattn"'
            return f"{title}\n{backend_description.as_text(self.backend_layers)}"
        lines = [self._title()]
        if self.full_length is not None:
            lines.append(
                f"Inputs of up to {self.full_length} tokens keep the model's own attention. "
                "Longer ones get:"
            )
        lines.append(_table(self.layers))
        if self.period:
            overlap = f", with an overlap of {self.overlap}" if self.overlap else ""
            lines.append(f"Positions repeat every {self.period} tokens at most{overlap}.")
        if self.balance:
            kept = "keep" if self.balance == 1 else "partly keep"
            lines.append(
                f"Global tokens {kept} their trained share of attention (balance={self.balance})."
            )
        if self.pooling == "mean":
            lines.append("The first token's output is the mean of its document's.")
        return "\n".join(lines)

    def _title(self) -> str:
        parts = [self.model_type, "patched" if self.patched else "not patched"]
        if not self.reads_text:
            parts.append("its usual input sizes")
        elif self.max_length is not None:
            parts.append(f"up to {self.max_length} tokens")
        elif self.patched:  # without a patch it may take any length, and still not read it well
            parts.append("any length")
        if self.trained_length is not None:
            parts.append(f"trained length {self.trained_length}")
        if self.unpad:
            parts.append("skips padding")
        if self.is_sharded:
            parts.append("sequence sharded")
        return ", ".join(parts)


def _table(layers: Sequence[LayerDescription]) -> str:
    """A row for each run of equal layers. A column for what none of them uses is left out."""
    rows, plain = [], _cells(LayerDescription(None))
    for layer, run in itertools.groupby(enumerate(layers), key=lambda item: item[1]):
        first, *others = (index for index, _ in run)
        rows.append({"layers": f"{first}-{others[-1]}" if others else str(first)} | _cells(layer))
    shown = ["layers", *(x for x in plain if x == "window" or any(y[x] != plain[x] for y in rows))]
    return format_table([shown, *([row[x] for x in shown] for row in rows)])


def _cells(layer: LayerDescription) -> dict[str, str]:
    rule = layer.global_tokens
    return {
        "window": "full" if layer.window is None else "-{} to +{}".format(*layer.window),
        "dilation": ",".join(map(str, layer.dilation)),
        "block": str(layer.block),
        "global tokens": _GLOBAL_TOKENS[rule] if isinstance(rule, str) else f"ids {list(rule)}",
        "global projections": "yes" if layer.global_projections else "no",
    }


def describe(model: object) -> Description:
    """Say which attention each layer of a model has. The result prints as a table.

    Args:
        model: whatever `patch` takes, patched or not, or a model with
            `attn_implementation="lfattn"`. The last is run on a few tokens.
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
    # Earlier releases saved images and sound with a rule for pairs, which finds none in them.
    rule = "ends" if settings.rule == "first_text" and not target.family.text else settings.rule
    for at, ((module, _), layer) in enumerate(zip(target.runs(), target.layers(), strict=True)):
        layers[at] = _describe_layer(layer, rule, has_global(module)) or layers[at]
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
