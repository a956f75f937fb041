"""Stock's way, for all that the op doesn't serve: SDPA if the model allows it, and else eager."""

import functools
import inspect
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from lfattn.core.call import QKV
from lfattn.core.errors import UnsupportedModelError
from lfattn.hf import transformers_private
from lfattn.hf.surgery.subclass import Inputs

_EAGER = "eager_attention_forward"


class Support(NamedTuple):
    """What a model's class declares."""

    sdpa: bool
    fused: bool  # SDPA, flash or flex attention: so its keywords say all that its attention does


def support(config: object) -> Support:
    return Support(*_support(type(config)))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _support(kind: type) -> tuple[bool, bool]:
    return _declared_for(kind)


@functools.cache
def _declared_for(kind: type) -> tuple[bool, bool]:
    """The mask function is told only the config. A part's config may have no model of its own."""
    pairs = list(_model_classes(PreTrainedModel))
    for base in kind.__mro__:
        own = [model for config, model in pairs if config is base]
        if found := own or [x for config, x in pairs if config.__module__ == base.__module__]:
            if not all(map(_may_use_interface, found)):
                break
            declared = [transformers_private.fused_attention_of(model) for model in found]
            return all("sdpa" in names for names in declared), all(declared)
    return False, False


def _may_use_interface(model: type) -> bool:
    """Someone's own model may declare SDPA, and run eager code of its own for any other name."""
    own = [x for x in model.__mro__ if issubclass(x, PreTrainedModel) and x is not PreTrainedModel]
    return any(
        x.__module__.startswith("transformers.")
        or hasattr(sys.modules.get(x.__module__), "ALL_ATTENTION_FUNCTIONS")
        for x in own
    )


def _model_classes(parent: type[PreTrainedModel]) -> Iterator[tuple[type, type[PreTrainedModel]]]:
    """Those that bring in a class of config. Their subclasses have the same attention."""
    for model in parent.__subclasses__():
        if model.config_class not in (None, PreTrainedConfig, parent.config_class):
            yield model.config_class, model
        yield from _model_classes(model)


def mask(request: Inputs) -> Tensor | None:
    """`request` has the arguments of transformers' call of a mask function."""
    make = sdpa_mask if support(request.get("config")).sdpa else eager_mask
    made: Tensor | None = make(**request)
    return made


def attend(
    module: nn.Module, qkv: QKV, mask: Tensor | None, options: Inputs
) -> tuple[Tensor, Tensor | None]:
    if options.get("block_indices") is not None:
        raise _refusal(module, "it gives its sparse blocks only to a kernel of its own", "sdpa")
    mask = mask if mask is None or mask.device == qkv.query.device else mask.to(qkv.query.device)
    if support(getattr(module, "config", None)).sdpa:
        if is_plain(options) and not wants_weights(options):
            return sdpa_attention_forward(module, *qkv, mask, **options)
        mask = _for_eager(module, qkv, mask, options.get("is_causal"))
    file, name = _eager_function(type(module))
    if not name:
        raise _refusal(module, f"this call needs eager attention, and it has no {_EAGER}", "eager")
    out, weights = getattr(sys.modules[file], name)(module, *qkv, mask, **options)
    return out, weights


def is_plain(options: Inputs) -> bool:
    """SDPA has neither a cap nor sinks."""
    return options.get("softcap") is None and options.get("s_aux") is None


def wants_weights(options: Inputs) -> bool:
    """Not every model passes the keyword on."""
    return bool(options.get("output_attentions")) or transformers_private.collects_attentions()


def _for_eager(
    module: nn.Module, qkv: QKV, mask: Tensor | None, is_causal: bool | None
) -> Tensor | None:
    """SDPA's mask is boolean, or left out where attention is merely causal."""
    query, key, _ = qkv
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if mask is None:
        mask = query.new_ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool)
        mask = mask.tril() if is_causal and query.shape[2] > 1 else mask
    if mask.dtype != torch.bool:
        return mask
    return query.new_zeros(()).where(mask, torch.finfo(query.dtype).min)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _eager_function(kind: type) -> tuple[str, str]:
    return _named_in_forward(kind)


@functools.cache
def _named_in_forward(kind: type) -> tuple[str, str]:
    """The interface isn't told which function it replaces, and some files have several."""
    for base in kind.__mro__:
        forward = inspect.unwrap(vars(base).get("forward", nn.Module.forward))
        for name in forward.__code__.co_names:
            if name.endswith(_EAGER) and name in forward.__globals__:
                return forward.__module__, name
    return "", ""


def _refusal(module: nn.Module, reason: str, other: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f'attn_implementation="lfattn" can\'t serve this {type(module).__name__}: {reason}. '
        f'Call model.set_attn_implementation("{other}").'
    )
