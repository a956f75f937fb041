"""Which layers `attn_implementation="lfattn"` runs on the op. A short trial run shows it."""

import contextlib
import functools
import inspect
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lfattn.core.call import QKV
from lfattn.core.checks import MAX_LENGTH
from lfattn.core.table import format_table
from lfattn.hf.attention import fast_paths, interface, stock, window_layer
from lfattn.hf.attention.window_mask import WindowMask
from lfattn.hf.patching import examples
from lfattn.hf.state.patched import patched_encoders
from lfattn.hf.surgery.config_view import IMPLEMENTATION
from lfattn.hf.surgery.subclass import Inputs
from lfattn.hf.transformers_private import stock_implementation


class BackendLayer(NamedTuple):
    """What `attn_implementation="lfattn"` does with one layer.

    Attributes:
        name: of its attention module.
        window: how many keys a token sees to its left and to its right, if it has a window.
        on_op: whether a long input runs on lfattn's op.
        note: if not, why not.
    """

    name: str
    window: tuple[int, int] | None
    on_op: bool
    note: str = ""


def as_text(layers: Sequence[BackendLayer]) -> str:
    served = sum(layer.on_op for layer in layers)
    summary = f"On a long input, {served} of {len(layers)} layers run on the op."
    if not served:
        summary = "No layer runs on the op, so the model is no faster than before."
    groups: dict[tuple[str, ...], list[int]] = {}
    for layer in layers:
        parts = re.fullmatch(r"(.*?)\.(\d+)(\..*)?", layer.name)
        name = f"{parts[1]}.N{parts[3] or ''}" if parts else layer.name
        window = "" if layer.window is None else "-{} to +{}".format(*layer.window)
        key = name, window, "yes" if layer.on_op else "no", layer.note
        groups.setdefault(key, []).extend([int(parts[2])] if parts else [])
    rows = [[name, _ranges(numbers), *rest] for (name, *rest), numbers in groups.items()]
    header = ["module", "layers", "window", "on the op", "note"]
    return f"{summary}\n{format_table([header, *rows])}" if rows else summary


def _ranges(numbers: list[int]) -> str:
    """As in "0-4, 6"."""
    runs = itertools.groupby(enumerate(sorted(set(numbers))), key=lambda x: x[1] - x[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ", ".join(f"{x[0]}-{x[-1]}" if x[1:] else str(x[0]) for x in spans)


def model_on_backend(module: nn.Module) -> PreTrainedModel | None:
    """The outermost transformers model, if any part of it uses the backend and none is patched."""
    models = [x for x in module.modules() if isinstance(x, PreTrainedModel)]
    is_used = any(stock_implementation(x.config) == IMPLEMENTATION for x in models)
    return models[0] if is_used and not patched_encoders(module) else None


def layers_of(model: PreTrainedModel) -> tuple[BackendLayer, ...]:
    failure: Exception | None = None
    for inputs in _trial_inputs(model):
        try:
            with _recording(model) as layers, torch.no_grad():
                model(**inputs)
            return tuple(layers)
        except Exception as error:  # another layout of the input may suit it
            failure = error
    raise ValueError(
        f"lfattn.describe runs the model on a short input, and can't make up one that this "
        f"{type(model).__name__} takes. Describe a part of it, such as its text model."
    ) from failure


def _trial_inputs(model: PreTrainedModel) -> Iterator[Inputs]:
    names = list(inspect.signature(model.forward).parameters)
    ids = torch.ones(1, 4, dtype=torch.long, device=model.device)
    for_decoder = {"decoder_input_ids": ids[:, 1:]} if "decoder_input_ids" in names else {}
    if "input_ids" in names:
        yield {"input_ids": ids} | for_decoder
    for shape, length in examples.shapes(names[0], model.config):
        if all(shape):
            inputs = {names[0]: ids.new_zeros(shape, dtype=model.dtype)}
            if length and "attention_mask" in names:  # without one, some make no mask at all
                inputs["attention_mask"] = ids.new_ones(shape[0], length)
            yield inputs | {x: y.expand(shape[0], -1) for x, y in for_decoder.items()}


@contextlib.contextmanager
def _recording(model: nn.Module) -> Iterator[list[BackendLayer]]:
    """In evaluation mode, so that the run draws no random numbers and changes no statistics."""
    names, layers = {module: name for name, module in model.named_modules()}, []

    def attend(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        **options: Any,
    ) -> object:
        mask = attention_mask
        if module in names:
            layers.append(_layer(names[module], module, QKV(query, key, value), mask, options))
            mask = mask.for_stock() if isinstance(mask, WindowMask) else mask  # builds no kernel
        return interface.attend(module, query, key, value, mask, **options)

    modes = {module: module.training for module in names}
    interface.register(functools.partial(interface.make_mask, short=0), attend)
    try:
        model.eval()
        yield layers
    finally:
        interface.register(interface.make_mask, interface.attend)
        for module, was_training in modes.items():
            module.training = was_training


def _layer(name: str, module: nn.Module, qkv: QKV, mask: object, options: Inputs) -> BackendLayer:
    if not isinstance(mask, WindowMask) or (pattern := mask.pattern) is None:
        return BackendLayer(name, None, False, "it has no window that lfattn can follow")
    window = None if pattern.left == MAX_LENGTH else (pattern.left, pattern.right)
    if reason := window_layer.objection(qkv, mask, options):
        return BackendLayer(name, window, False, reason)
    if window is not None:
        return BackendLayer(
            name, window, True, "" if mask.tokens.segment_ids is None else "in chunks"
        )
    has_sdpa = stock.support(module.config).sdpa and stock.is_plain(options)
    if has_sdpa and not fast_paths.has_faster_kernel(qkv.query):
        return BackendLayer(name, None, False, "full attention, which SDPA does faster here")
    return BackendLayer(name, None, True, "full attention")
