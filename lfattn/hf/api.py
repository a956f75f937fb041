"""`patch` and `unpatch`. One that fails leaves the model as it was."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, TypeVar

from torch import nn
from transformers import PreTrainedModel

from lfattn.core.pattern import Dilation, Window
from lfattn.hf import torch_encoder
from lfattn.hf.patching import (
    adapter_patches,
    advice,
    defaults,
    entries,
    held_configs,
    probe,
    tokenizers,
)
from lfattn.hf.patching.plan import PatchPlan, strip
from lfattn.hf.patching.search import targets
from lfattn.hf.patching.target import Target
from lfattn.hf.patching.undo import all_or_nothing
from lfattn.hf.runtime.settings import Exceptions
from lfattn.hf.runtime.subclass import Inputs

Model = TypeVar("Model", bound=nn.Module)


def patch(
    model: Model,
    *,
    window: Window | None = None,
    dilation: Dilation | None = None,
    block: int | None = None,
    layers: Exceptions | None = None,
    global_tokens: str | Sequence[int] | None = None,
    global_projections: bool | None = None,
    max_length: int | Literal["any"] | None = None,
    trained_length: int | None = None,
    overlap: int | None = None,
    balance: bool | None = None,
    unpad: bool = False,
    tokenizer: object = None,
    example: Mapping[str, object] | None = None,
) -> Model:
    """Give a Hugging Face encoder Longformer attention, in place. Patching again replaces this.

    The first six options name a pattern. With none of them, a document that fits the model's
    trained length gets the stock outputs, and a longer one a window and the `"question"` rule.

    Args:
        model: a `PreTrainedModel`, torch's own `nn.TransformerEncoder` or its layer, or a module
            that holds one.
        window: as in `sliding_window`. By default 512, or less for a shorter trained length.
            A model trained with windows keeps them, and this then goes to its full layers.
        dilation: as in `sliding_window`.
        block: as in `sliding_window`.
        layers: exceptions to those three by layer, such as `{0: {"window": 32}}`.
        global_tokens: which tokens are global when a call brings no `global_attention_mask`:
            each document's `"ends"` (the default), its `"first"`, `"none"`, those with the given
            ids, or the `"question"`: all before a pair's second text, and a single text's ends.
            For speech, images and series the default is their `"class"` and register tokens.
        global_projections: add separate query, key and value weights for the global tokens' rows,
            starting as copies.
        max_length: the position table grows to this by copying; 4096 by default. `"any"` sets no
            limit, and leaves the table as it is.
        trained_length: the longest input that the weights were last trained on, such as 384 for
            SQuAD readers. Positions repeat below it.
        overlap: how many tokens are read twice where the positions start again, so that none
            lacks its neighbours. An eighth of `trained_length` by default, and at most a quarter.
        balance: in a long document, keep the question's share of attention what it was at the
            trained length. For readers and rerankers, with no pattern named.
        unpad: run the layers on the batch's documents without their padding. The outputs at real
            tokens are the same.
        tokenizer: its `model_max_length` is raised to the model's.
        example: the keyword inputs of one short call, for the trial run of a model whose input
            lfattn can't make up.

    Returns:
        `model`.

    Raises:
        UnsupportedModelError: with the reason. The model is left as it was.
    """
    options: Inputs = {
        "window": window,
        "dilation": dilation,
        "block": block,
        "layers": layers,
        "global_tokens": global_tokens,
        "global_projections": global_projections,
        "max_length": max_length,
        "trained_length": trained_length,
        "overlap": overlap,
        "balance": balance,
        "unpad": unpad,
    }
    given = {name: x for name, x in options.items() if x is not None}
    if stack := torch_encoder.layers_in(model):
        others = {"tokenizer": tokenizer, "example": example, "unpad": unpad or None}
        torch_encoder.patch(stack, {k: x for k, x in (given | others).items() if x is not None})
        return model
    if not isinstance(example, Mapping | None):
        raise TypeError("example must map the names of the model's inputs to tensors.")
    inputs = None if example is None else dict(example)
    passed = [] if tokenizer is None else [tokenizers.checked(tokenizer)]
    found, plans = targets(model), []
    all_tokenizers = [*tokenizers.held_by(model), *passed]
    for target, task_models in found:
        settings = defaults.settings(target, given, all_tokenizers, probe.verify(target, inputs))
        plans.append(PatchPlan(target, settings, task_models))
        probe.verify_options(target, plans[-1].settings, inputs)
    messages = [x for plan in plans for x in advice.about(plan)]
    messages += [x for plan in plans for x in advice.about_padding(plan, model, all_tokenizers)]
    messages += [x for plan in plans for x in advice.about_questions(plan) if balance is None]
    for message in dict.fromkeys(messages):
        warnings.warn(message, stacklevel=2)
    with _changing(model, found, *all_tokenizers):
        for plan in plans:
            plan.apply()
        tokenizers.lengthen(model, passed, plans, max_length is not None)
    return model


def unpatch(model: Model) -> Model:
    """Restore stock attention and the length limits, dropping the weights that `patch` added."""
    if stack := torch_encoder.layers_in(model):
        torch_encoder.unpatch(stack)
        return model
    found = targets(model)
    patched = [
        x for x in found if x[0].state is not None or hasattr(x[0].model.config, entries.KEY)
    ]
    with _changing(model, patched):
        for target, task_models in patched:
            target.check_unwrapped()
            resize = target.tables.resized(target.stock_length, 1)
            resize(strip(target, task_models))
    for target, _ in patched:
        if target.state is not None:
            tokenizers.restore(model, target)
    return model


@contextlib.contextmanager
def _changing(
    model: nn.Module, found: list[tuple[Target, list[PreTrainedModel]]], *others: object
) -> Iterator[None]:
    """What holds a model's patch follows the block's change, and if that fails nothing changes."""
    models = [x for target, task_models in found for x in (target.model, *task_models)]
    held = held_configs.held_by(model, models)
    with all_or_nothing([model, *models], *others), contextlib.ExitStack() as stack:
        for each in adapter_patches.adapted(model, models):
            stack.enter_context(adapter_patches.kept(each))
        yield
    for config in held:
        config.update()
