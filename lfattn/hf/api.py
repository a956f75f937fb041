"""`patch` and `unpatch`. One that fails leaves the model as it was."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, TypeVar

from torch import nn

from lfattn.core.pattern import Dilation, Window
from lfattn.hf import torch_encoder
from lfattn.hf.limits import holders, pipelines, tokenizers
from lfattn.hf.limits.tokenizers import Tokenizer
from lfattn.hf.patching import advice, defaults, entries, held_configs, probe, search
from lfattn.hf.patching.plan import PatchPlan, undo
from lfattn.hf.patching.search import Encoder
from lfattn.hf.state.settings import Exceptions
from lfattn.hf.storage import adapter_patches
from lfattn.hf.surgery.subclass import Inputs
from lfattn.hf.surgery.undo import all_or_nothing

Model = TypeVar("Model")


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
    full_length: int | None = None,
    trained_length: int | None = None,
    overlap: int | None = None,
    balance: bool | float | None = None,
    unpad: bool | None = None,
    pooling: Literal["first", "mean"] | None = None,
    tokenizer: object = None,
    example: Mapping[str, object] | None = None,
) -> Model:
    """Let a Hugging Face encoder read inputs of any length, in place.

    With no options, an input that fits the model keeps its outputs. A longer one gets a window,
    and the positions and global tokens that suit the model's head. Patching again keeps each
    option that is left out.

    Args:
        model: a pipeline, a Sentence Transformers model, a `PreTrainedModel`, torch's own
            `nn.TransformerEncoder` or its layer, or a module that holds some of these.
        window: as in `sliding_window`, for inputs of every length. A model trained with windows
            keeps them, and this then goes to its full layers.
        dilation: as in `sliding_window`.
        block: as in `sliding_window`.
        layers: exceptions to those three by layer, such as `{0: {"window": 32}}`.
        global_tokens: which tokens are global when a call brings no `global_attention_mask`:
            each document's `"ends"`, its `"first"`, `"none"`, those with the given ids, a pair's
            shorter text (`"question"`) or its `"first_text"`, or the `"class"` tokens of an image.
        global_projections: add separate query, key and value weights for the global tokens' rows,
            starting as copies.
        max_length: `"any"` by default. With a number, the position table grows to it by copying,
            as in the paper, for training.
        full_length: documents up to this long keep full attention, also beside `window`.
        trained_length: the longest input that the weights were last trained on. A longer
            document's positions repeat below it.
        overlap: how many tokens are read twice where the positions start again, so that none
            lacks its neighbours. At most a quarter of `trained_length`.
        balance: in a long document, keep the question's share of attention what it was at the
            trained length. A number from 0 to 1 goes that part of the way, and `True` is 1.
        unpad: skip padding in training and in compiled code too. The outputs at real tokens are
            the same.
        pooling: with `"mean"`, each document's first token has the mean of all its tokens as its
            output, so that a classifier reads them all. This is for training a new head.
        tokenizer: one that you call yourself. Its limit is raised to the model's.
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
        "full_length": full_length,
        "trained_length": trained_length,
        "overlap": overlap,
        "balance": balance,
        "unpad": unpad,
        "pooling": pooling,
    }
    given = {name: x for name, x in options.items() if x is not None}
    module, passed = pipelines.module_in(model)
    if torch_encoder.is_alone(module):
        others = {"tokenizer": tokenizer, "example": example}
        torch_encoder.refuse_others(given | {k: x for k, x in others.items() if x is not None})
        torch_encoder.patch(module, given)
        return model
    if not isinstance(example, Mapping | None):
        raise TypeError("example must map the names of the model's inputs to tensors.")
    passed += [] if tokenizer is None else [tokenizers.checked(tokenizer)]

    encoders = search.encoders_in(module)
    plans = [_planned(x, given, passed, None if example is None else {**example}) for x in encoders]
    for message in dict.fromkeys(x for plan in plans for x in advice.about(plan, given, module)):
        warnings.warn(message, stacklevel=2)
    with _changing(module, encoders, passed):
        for encoder, plan in zip(encoders, plans, strict=True):
            plan.apply()
            holders.lengthen(plan.target.encoder, encoder.wrappers, passed, max_length is not None)
        # torch's own encoder has no limit to lift, so it too gets a window only if asked.
        if torch_encoder.is_patched(module) or (
            window is not None and torch_encoder.layers_in(module)
        ):
            torch_encoder.patch(module, given)
    return model


def _planned(
    encoder: Encoder, given: Inputs, passed: list[Tokenizer], example: Inputs | None
) -> PatchPlan:
    """Tries the model, chooses its settings and tries those. Nothing changes yet."""
    target, task_models, wrappers = encoder
    held = holders.tokenizers_of(wrappers)
    limits = [tokenizers.stock_limit(x) for x in (*held, *passed)]
    surroundings = defaults.Surroundings(
        task_models,
        probe.verify(target, example),
        limit=min(limits[: len(held)], default=None),
        tokenizer_length=next(iter(limits), None),
        separator=holders.separator(wrappers, passed),
    )
    plan = PatchPlan(target, defaults.settings(target, given, surroundings), task_models)
    probe.verify_options(target, plan.settings, example)
    return plan


def unpatch(model: Model) -> Model:
    """Undo `patch`, in place. Weights that it added are dropped.

    Args:
        model: whatever `patch` takes. Its attention and its length limits become its own again.

    Returns:
        `model`.
    """
    module, passed = pipelines.module_in(model)
    found = [] if torch_encoder.is_alone(module) else search.encoders_in(module)
    patched = [x for x in found if x.target.state or hasattr(x.target.model.config, entries.KEY)]
    with _changing(module, patched, passed):
        for target, task_models, wrappers in patched:
            undo(target, task_models)
            if target.state is not None:
                holders.restore(target.encoder, target.state.settings, wrappers, passed)
    if torch_encoder.is_patched(module):
        torch_encoder.unpatch(module)
    return model


@contextlib.contextmanager
def _changing(model: nn.Module, encoders: list[Encoder], passed: list[Tokenizer]) -> Iterator[None]:
    """What holds a model's patch follows the block's change, and if that fails nothing changes."""
    models = [x for encoder in encoders for x in (encoder.target.model, *encoder.task_models)]
    held = [x for encoder in encoders for x in holders.tokenizers_of(encoder.wrappers)]
    configs = held_configs.held_by(model, models)
    with all_or_nothing([model, *models], *held, *passed), contextlib.ExitStack() as stack:
        for each in adapter_patches.adapted(model, models):
            stack.enter_context(adapter_patches.chosen_by_user(each, model))
        yield
    for config in configs:
        config.update()
