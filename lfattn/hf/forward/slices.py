"""In inference on a long input, runs what treats each token alone on a slice of them at a time.

The feed-forward's two wide activations are eight copies of the hidden states, which no cache holds.
And any full-length intermediate is fresh memory from the system, which must be faulted in.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lfattn.hf.state.patched import layers_of
from lfattn.hf.surgery import subclass
from lfattn.hf.surgery.plain_modules import is_plain, written_in
from lfattn.hf.surgery.subclass import Inputs, Stock
from lfattn.hf.tracing import can_read, is_jit_tracing
from lfattn.kernels.tvm.cpu.pages import prefer_huge

# The methods that transformers' `chunk_size_feed_forward` may call on any slice of the tokens.
_FEED_FORWARDS = ("feed_forward_chunk", "ff_chunk")
# By name, since MobileBERT's read a token's neighbours, and ESM's count the masked tokens.
_EMBEDDINGS = {
    f"{x}Embeddings"
    for x in ("Bert", "Camembert", "Electra", "Longformer", "MPNet", "Roberta", "XLMRoberta")
}
_SPEECH = """Data2VecAudio Hubert LasrEncoder OmniASR ParakeetEncoder SEW UniSpeech UniSpeechSat
    Wav2Vec2 Wav2Vec2Bert Wav2Vec2Conformer WavLM"""
_SPEECH_FEED_FORWARDS = {f"{x}FeedForward" for x in _SPEECH.split()}
# Others may not treat each token alone: dynamic quantisation takes its scale from all of them.
_KNOWN = ("transformers.models.", "transformers.activations")
_KNOWN_IN_TORCH = {
    *(nn.Linear, nn.Embedding, nn.LayerNorm, nn.Dropout, nn.Identity, nn.Sequential, nn.ModuleList),
    *(nn.GELU, nn.ReLU, nn.SiLU, nn.Tanh),
}
_SLICED_FROM = 2048  # tokens in a row of the batch, past which slices are taken
# Tokens in a slice. A GPU needs many, to outlast the launches.
_CPU_SLICE, _GPU_SLICE = 1024, 32768


def prepare(encoder: nn.Module) -> None:
    for module in encoder.modules():
        if (name := _method_to_slice(module)) and subclass.can_extend(module):
            subclass.extend(module, {name: in_slices})


def _method_to_slice(module: nn.Module) -> str | None:
    cls = subclass.stock_class(type(module))
    if cls.__name__ in _EMBEDDINGS:
        return "forward" if "position_ids" in _parameters(cls, "forward") else None
    if cls.__name__ in _SPEECH_FEED_FORWARDS:
        return "forward" if len(_parameters(cls, "forward")) == 1 else None
    # By their count, since I-BERT's take and return scaling factors too.
    if cls.__name__.endswith("SelfOutput") and hasattr(module, "LayerNorm"):
        return "forward" if len(_parameters(cls, "forward")) == 2 else None
    return next((name for name in _FEED_FORWARDS if len(_parameters(cls, name)) == 1), None)


def _parameters(cls: type, name: str) -> Sequence[str]:
    """Those of a method that transformers wrote. Any other has none."""
    method = getattr(cls, name, None)
    if method is None or not written_in(method).startswith("transformers."):
        return ()
    return subclass.signature_of(method).names


def is_eager_inference() -> bool:
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling() or is_jit_tracing())


def _are_long(*arguments: object) -> bool:
    """Whether this is eager inference on long (B, N) ids or (B, N, D) states, of several slices."""
    if not is_eager_inference():
        return False
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if not all(x.dim() == 2 + x.is_floating_point() and x.shape[1] > _SLICED_FROM for x in tensors):
        return False
    return any(len(x) * x.shape[1] > _slice_for(x) for x in tensors) and all(map(can_read, tensors))


def _slice_for(x: Tensor) -> int:
    return _CPU_SLICE if x.is_cpu else _GPU_SLICE


@subclass.optional(_are_long)
def in_slices(module: nn.Module, inputs: Inputs, stock: Stock) -> object:
    tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
    if "position_ids" in stock.signature.names and "position_ids" not in tensors:
        return stock.run(inputs)  # each slice would count from the first position
    if not _treats_tokens_alone(module):
        return stock.run(inputs)
    shape = torch.broadcast_shapes(*(x.shape[:2] for x in tensors.values()))
    rows = [x.expand(*shape, *x.shape[2:]).flatten(0, 1)[None] for x in tensors.values()]
    count = -(-shape.numel() // _slice_for(rows[0]))
    slices = zip(*(x.tensor_split(count, 1) for x in rows), strict=True)
    first, *others = (inputs | dict(zip(tensors, some, strict=True)) for some in slices)
    found: Tensor = stock.run(first)
    # Not `cat`, which would hold the result twice.
    out = prefer_huge(found.new_empty(1, shape.numel(), found.shape[2]))
    places = out.tensor_split(count, 1)
    places[0].copy_(found)
    for place, some in zip(places[1:], others, strict=True):
        place.copy_(stock.run(some))
    return out.view(*shape, -1)


def _treats_tokens_alone(layer: nn.Module) -> bool:
    # A pickle may be opened where its class has been changed.
    return _method_to_slice(layer) is not None and is_as_written(layer)


def is_as_written(layer: nn.Module, also_known: Sequence[type] = ()) -> bool:
    """Whether all but its attention is stock's code, in which no hook would see the slices."""
    parts = (x for x in layer.children() if not any(map(layers_of, x.modules())))
    modules = [x for part in parts for x in part.modules()]
    if any(x.training for x in (layer, *modules)):
        return False  # dropout would draw other masks than a replay does
    if any(map(_holds_a_function, (layer, *modules))):
        return False
    return all(_is_known(x, also_known) and is_plain(x) for x in modules)


def _is_known(module: nn.Module, also_known: Sequence[type]) -> bool:
    """By where its `forward` was written, too, since that can be replaced on the class."""
    cls = type(module)
    if cls in _KNOWN_IN_TORCH or cls in also_known:
        return written_in(cls.forward).startswith("torch.nn.modules.")
    return cls.__module__.startswith(_KNOWN) and written_in(cls.forward).startswith(_KNOWN)


def _holds_a_function(module: nn.Module) -> bool:
    """Such as a `hidden_act` of the user's. transformers' own activations hold torch's."""
    held = (x for name, x in vars(module).items() if not name.startswith("_"))
    return type(module).__module__ != "transformers.activations" and any(map(callable, held))
