"""`shard_sequence`: lets the ranks of a mesh share the work on each document."""

from __future__ import annotations

import dataclasses
import warnings
from typing import TYPE_CHECKING, TypeVar

from torch import nn
from transformers import PreTrainedModel

from lfattn.core.errors import UnsupportedModelError
from lfattn.hf.patching.search import holders_of, targets
from lfattn.hf.patching.target import Target, sides
from lfattn.hf.state.patched import SHARDING, STATE
from lfattn.hf.surgery import subclass
from lfattn.hf.tokens import packing

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from lfattn.hf.forward.sequence import Sharding

Model = TypeVar("Model", bound=nn.Module)
_TOKEN_HEADS = ("ForMaskedLM", "ForTokenClassification")
# Settings under which code outside attention needs tokens of other ranks, or the ranks part ways.
_NOT_LOCAL = {
    **packing.MIXING,
    "layerdrop": "each rank would skip other layers",
    "chunk_size_feed_forward": "each rank's number of tokens would have to be a multiple of it",
}
_KNOWN = ("transformers.", "torch.", "peft.", "bitsandbytes.")


def shard_sequence(model: Model, mesh: DeviceMesh) -> Model:
    """Make each rank run a patched text encoder on its own slice of the tokens, in place.

    Every rank is given the whole input. An encoder, and a head for masked LM or token
    classification, returns the rank's slice, cut as `torch.chunk` cuts. Any other head is given
    the whole output. A head's loss is that of the whole input, and its gradients are the mean over
    the ranks, which FSDP2 and DDP take.

    Args:
        model: a patched model. Patching it again undoes this.
        mesh: one-dimensional, such as `mesh["sequence"]` of a larger one.

    Returns:
        `model`.
    """
    from torch.distributed.device_mesh import DeviceMesh

    from lfattn.hf.forward import sequence
    from lfattn.ops.sharding import agreement

    if not isinstance(mesh, DeviceMesh) or mesh.ndim != 1:
        raise ValueError(
            f"mesh must be a DeviceMesh of one dimension, got {mesh}. From a larger one, pass the "
            "dimension that splits the sequence, such as mesh['sequence']."
        )
    with agreement(mesh, model.parameters() if isinstance(model, nn.Module) else ()) as facts:
        found = targets(model)
        for target, _ in found:
            _check(target)
        facts["the patch"] = [target.settings() for target, _ in found]
    for target, task_models in found:
        state = getattr(target.encoder, STATE)
        if state.settings.overlap or state.settings.balance:
            warnings.warn(
                "A sharded sequence has no overlap and no balance, so this model's outputs on long "
                "documents change. Patch it with overlap=0 and balance=False to accept that.",
                stacklevel=2,
            )
        settings = dataclasses.replace(state.settings, overlap=0, balance=False)
        vars(target.encoder)[STATE] = dataclasses.replace(state, settings=settings)
        is_alone = not task_models and _is_outermost(model)
        has_token_head = is_alone and _is_named(target.model, _TOKEN_HEADS)
        is_encoder = target.model is target.encoder or _is_named(target.model, ("EncoderModel",))
        sharding = sequence.Sharding(mesh, not (has_token_head or (is_alone and is_encoder)))
        for task_model in (target.model, *task_models):
            around = sequence.around_token_head if has_token_head else sequence.around_head
            _extend(task_model, sharding, around)
        _extend(target.encoder, sharding, sequence.around_encoder)
    return model


def _extend(module: nn.Module, sharding: Sharding, around: subclass.Around) -> None:
    vars(module)[SHARDING] = sharding
    subclass.extend(module, {"forward": around})


def _is_outermost(model: nn.Module) -> bool:
    """Whether its output goes to the caller, and not to code that may pool it."""
    if not (isinstance(model, PreTrainedModel) or type(model).__module__.startswith("peft.")):
        return False
    for holder in holders_of(model):
        if type(holder).__module__.startswith("sentence_transformers."):
            return False
        if not isinstance(holder, PreTrainedModel):
            warnings.warn(
                f"A {type(holder).__name__} holds this model, and may now get only each rank's "
                "slice of its output. To give it the whole, pass that module to shard_sequence.",
                stacklevel=3,
            )
    return True


def _is_named(model: nn.Module, endings: tuple[str, ...]) -> bool:
    """And is transformers' own, so that its name says what it does."""
    cls = type(model)
    return cls.__name__.endswith(endings) and cls.__module__.startswith("transformers.")


def _check(target: Target) -> None:
    if target.state is None:
        raise ValueError("shard_sequence needs a patched model. Call lfattn.patch(model) first.")
    if not all(map(subclass.can_extend, (target.model, target.encoder))):
        raise ValueError("Call shard_sequence before fully_shard, or whatever wrapped this model.")
    if reason := objection(target):
        raise UnsupportedModelError(
            f"lfattn can't shard the sequence of this {target.type!r} model: {reason}."
        )


def objection(target: Target) -> str | None:
    config, forwards = target.config, subclass.forwards_of(target.encoder)
    forward = subclass.signature_of(forwards[0].forward)
    layers = (part for layer in target.layer_modules() for part in layer.modules())
    if forward.is_foreign or len(forwards) > 1:
        return "its code is not transformers' own, and may mix tokens outside attention"
    if not target.family.text or target.family.within or target.family.appends:
        return "it is not a plain text encoder"
    if not target.family.vouches:
        return "lfattn has no row for it, and it may mix tokens outside attention"
    if sides(target.model)[1] is not None:
        return "its decoder attends to every token. Shard the encoder's class alone"
    if target.settings().unpad:
        return "unpad=True would give each rank other tokens. Patch it without"
    if target.settings().pooling == "mean":
        return 'pooling="mean" is not served across ranks. Patch it with pooling="first"'
    if target.settings().balance and "balance" in target.settings().asked:
        return f"balance={target.settings().balance} is not served across ranks. Patch it without"
    if "position_ids" not in forward.names and (target.tables.tables or target.tables.generated):
        return "it takes no position_ids, so every slice would start at position 0"
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        return "its rotary frequencies follow the largest position, which differs between slices"
    if foreign := [type(x) for x in layers if not type(x).__module__.startswith(_KNOWN)]:
        return f"its layers hold a {foreign[0].__name__}, which may mix tokens outside attention"
    reasons = (f"with {x} set, {why}" for x, why in _NOT_LOCAL.items() if getattr(config, x, 0))
    return next(reasons, target.family.needs_whole)
