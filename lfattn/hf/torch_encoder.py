"""`patch` for torch's own `nn.TransformerEncoder` and its layer, which have no config."""

import contextlib
import copy
from unittest.mock import Mock

import torch
from torch import nn
from transformers import PreTrainedModel

from lfattn.core.dependencies import changed
from lfattn.core.errors import UnsupportedModelError
from lfattn.hf.attention import multihead
from lfattn.hf.attention.multihead import SETTINGS
from lfattn.hf.patching import layers
from lfattn.hf.patching.search import holders_of
from lfattn.hf.state.patched import LAYERS
from lfattn.hf.state.settings import ANY, LAYER_OPTIONS, Settings
from lfattn.hf.surgery import subclass
from lfattn.hf.surgery.subclass import Inputs
from lfattn.hf.surgery.undo import all_or_nothing

OPTIONS = (*LAYER_OPTIONS, "layers", "global_tokens")
# With these false, torch takes no fast path past the attention module.
_LAYER_SWITCH, _STACK_SWITCH = "activation_relu_or_gelu", "use_nested_tensor"
_BEFORE = "lfattn_switch"
_REFUSAL = "lfattn can't patch this encoder: {}. Call lfattn.sliding_window in your own layer."


def layers_in(model: nn.Module) -> list[nn.TransformerEncoderLayer]:
    """Those within a transformers model are part of its own design, and stay as they are."""
    if isinstance(model, PreTrainedModel):
        return []
    if isinstance(model, nn.TransformerEncoderLayer):
        return [model]
    return list(dict.fromkeys(x for child in model.children() for x in layers_in(child)))


def refuse_others(given: Inputs) -> None:
    """An option at its default changes nothing, and so does no harm."""
    if odd := sorted(
        k for k, x in given.items() if k not in OPTIONS and x is not False and x != ANY
    ):
        raise ValueError(f"{odd[0]}= is for transformers' models, not torch's own. Leave it out.")


def is_patched(model: nn.Module) -> bool:
    return any(SETTINGS in vars(layer.self_attn) for layer in layers_in(model))


def is_alone(model: nn.Module) -> bool:
    """Whether there is such a layer, and no transformers model beside it."""
    return bool(layers_in(model)) and not any(
        isinstance(x, PreTrainedModel) for x in model.modules()
    )


def patch(model: nn.Module, given: Inputs) -> None:
    """Of the given options, it takes `OPTIONS`."""
    found = layers_in(model)
    earlier = vars(found[0].self_attn).get(SETTINGS)
    given = (earlier.options(OPTIONS) if earlier else {}) | {
        k: given[k] for k in OPTIONS if k in given
    }
    if "window" not in given:
        raise ValueError("torch's own encoder has no config to choose a window by. Pass window=.")
    settings = Settings(**given)
    if settings.global_tokens not in ("ends", "first", "none"):
        raise ValueError("global_tokens must be 'ends', 'first' or 'none' for torch's own encoder.")
    for layer, x in ((layer, layer.self_attn) for layer in found):
        is_own = subclass.stock_class(type(x)) is nn.MultiheadAttention and subclass.can_extend(x)
        if not is_own or x.in_proj_weight is None or x.bias_k is not None or x.add_zero_attn:
            raise UnsupportedModelError(_REFUSAL.format("its self_attn is not as torch builds it"))
        _check_reaches_attention(layer)
    planned = [layers.planned(settings, [None] * len(found), x.self_attn.num_heads) for x in found]
    switches = _switches(model)
    with all_or_nothing(switches):
        for module, name in switches.items():
            vars(module).setdefault(_BEFORE, getattr(module, name, False))
            setattr(module, name, False)
        for at, layer in enumerate(found):
            vars(layer.self_attn).update({LAYERS: {0: planned[at][at]}, SETTINGS: settings})
            subclass.extend(layer.self_attn, {"forward": multihead.around_attention})


def unpatch(model: nn.Module) -> None:
    for layer in layers_in(model):
        subclass.restore(layer.self_attn)
        for name in (LAYERS, SETTINGS):
            vars(layer.self_attn).pop(name, None)
    for module, name in _switches(model).items():
        if _BEFORE in vars(module) and not any(SETTINGS in vars(x) for x in module.modules()):
            setattr(module, name, vars(module).pop(_BEFORE))


def _switches(model: nn.Module) -> dict[nn.Module, str]:
    """Also of the stacks around the layers, which the caller need not have passed."""
    found = layers_in(model)
    stacks = holders_of(*holders_of(*found, within=model), within=model)
    stacks = [x for x in stacks if isinstance(x, nn.TransformerEncoder)]
    return {x: _STACK_SWITCH if x in stacks else _LAYER_SWITCH for x in (*stacks, *found)}


@torch.no_grad()
def _check_reaches_attention(layer: nn.TransformerEncoderLayer) -> None:
    """A subclass may use the attention module's weights alone, and so may a later torch."""
    twin = copy.deepcopy(layer, {id(x): x for x in layer.parameters()}).eval()
    setattr(twin, _LAYER_SWITCH, False)
    vars(twin.self_attn)["forward"] = attention = Mock(side_effect=StopIteration)
    with contextlib.suppress(Exception):
        twin(twin.self_attn.in_proj_weight[None, :1])
    if not attention.called and type(layer) is nn.TransformerEncoderLayer:
        raise changed("torch", "A TransformerEncoderLayer would skip lfattn's attention")
    if not attention.called:
        raise UnsupportedModelError(_REFUSAL.format("in a trial, it never called self_attn"))
