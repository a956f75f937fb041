"""In inference on a long input, runs each feed-forward on a slice of the tokens at a time.

Its two wide activations are eight copies of the hidden states, which no cache holds.
"""

import torch
from torch import Tensor, nn

from lfattn.hf.runtime import subclass
from lfattn.hf.runtime.input_checks import can_read
from lfattn.hf.runtime.plain_modules import is_plain
from lfattn.hf.runtime.state import layers_of
from lfattn.hf.runtime.subclass import Inputs, Stock
from lfattn.kernels.tvm.cpu.pages import prefer_huge

# The methods that transformers' `chunk_size_feed_forward` may call on any slice of the tokens.
_METHODS = ("feed_forward_chunk", "ff_chunk")
# Others may not treat each token alone: dynamic quantisation takes its scale from all of them.
_KNOWN = ("transformers.models.", "transformers.activations", "torch.nn.modules.")
_SLICED_FROM = 2048  # tokens in a row of the batch, past which slices are taken
# Tokens in a slice. A GPU needs many, to outlast the launches.
_CPU_SLICE, _GPU_SLICE = 1024, 32768


def prepare(encoder: nn.Module) -> None:
    for module in encoder.modules():
        for name in _METHODS:
            if method := getattr(subclass.stock_class(type(module)), name, None):
                names, _, is_foreign = subclass.signature_of(method)
                if len(names) == 1 and not is_foreign and subclass.can_extend(module):
                    subclass.extend(module, {name: in_slices})


@subclass.optional
def in_slices(layer: nn.Module, inputs: Inputs, stock: Stock) -> object:
    ((name, hidden),) = inputs.items()
    if torch.is_grad_enabled() or not can_read(hidden) or hidden.shape[1] <= _SLICED_FROM:
        return stock.run(inputs)
    tokens = hidden.flatten(0, 1)[None]
    count = -(-tokens.shape[1] // (_CPU_SLICE if hidden.is_cpu else _GPU_SLICE))
    if count < 2 or not _treats_tokens_alone(layer):
        return stock.run(inputs)
    first, *others = tokens.tensor_split(count, 1)
    found: Tensor = stock.run({name: first})
    # Not `cat`, which would hold the result twice.
    out = prefer_huge(found.new_empty(*tokens.shape[:2], found.shape[2]))
    places = out.tensor_split(count, 1)
    places[0].copy_(found)
    for place, some in zip(places[1:], others, strict=True):
        place.copy_(stock.run({name: some}))
    return out.view(*hidden.shape[:2], -1)


def _treats_tokens_alone(layer: nn.Module) -> bool:
    """And no hook would see the slices."""
    parts = (x for x in layer.children() if not any(map(layers_of, x.modules())))
    modules = [x for part in parts for x in part.modules()]
    if any(x.training for x in (layer, *modules)):
        return False  # dropout would draw other masks than a replay does
    if any(map(_holds_a_function, (layer, *modules))):
        return False
    return all(_is_known(x) and is_plain(x) for x in modules)


def _is_known(module: nn.Module) -> bool:
    """By where its `forward` was written, too, since that can be replaced on the class."""
    written_in = getattr(type(module).forward, "__globals__", {}).get("__name__", "")
    return type(module).__module__.startswith(_KNOWN) and written_in.startswith(_KNOWN)


def _holds_a_function(module: nn.Module) -> bool:
    """Such as a `hidden_act` of the user's. transformers' own activations hold torch's."""
    held = (x for name, x in vars(module).items() if not name.startswith("_"))
    return type(module).__module__ != "transformers.activations" and any(map(callable, held))
