"""A hook within an encoder expects one call, with a row for each token of the caller's input."""

from collections.abc import Iterator

import torch
from torch import nn

from lfattn.hf.state.patched import layers_of
from lfattn.hf.surgery.plain_modules import hooks_on, written_in

_LIBRARIES = ("transformers.", "torch.", "peft.", "accelerate.", "deepspeed.")


def sees_calls(encoder: nn.Module) -> bool:
    """Whether anything within would notice several calls in place of one."""
    for module in encoder.modules():
        # Ranks must make the same calls, and an offloaded weight is fetched for each.
        if type(module).__module__.startswith("torch.distributed.") or "forward" in vars(module):
            return True
        hooks = () if module is encoder else hooks_on(module, "forward_pre", "forward")
        if not all(written_in(x).startswith("transformers.") for x in hooks):
            return True
    return False


def refuse_attribution(encoder: nn.Module) -> None:
    """An explainer pairs the rows that its hook gets with the tokens, and an overlap adds rows."""
    if torch.compiler.is_compiling() or encoder.training or not torch.is_grad_enabled():
        return
    for name, module in _stages(encoder):
        if not all(written_in(x).startswith(_LIBRARIES) for x in hooks_on(module, "forward")):
            raise ValueError(
                f"The hook on {name} would get more rows than the input has tokens, since the "
                "overlap reads some twice. Call lfattn.patch(model, overlap=0) first, or take "
                "gradients with respect to inputs_embeds."
            )


def _stages(encoder: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The embeddings with their table of words, and the layers."""
    for name, module in encoder.named_modules():
        last = name.rpartition(".")[2]
        is_layer = last.isdecimal() and any(map(layers_of, module.modules()))
        if is_layer or last in ("embeddings", "word_embeddings", "embed_tokens"):
            yield name, module
