"""In inference on a long recording, runs the first convolutions on a slice of it at a time.

Before they have subsampled it, wav2vec2's hold 6.5 MB for each second, forty times its hidden
states. A frame depends only on the samples near it, so the outputs stay the same.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lfattn.hf.forward import slices
from lfattn.hf.surgery import subclass
from lfattn.hf.surgery.plain_modules import written_in
from lfattn.hf.surgery.subclass import Inputs, Stock
from lfattn.hf.tracing import can_read

# Each is a stack of `conv_layers` with no padding. By name: the axis of time in its output.
_FEATURE_ENCODERS = {
    "OmniASREncoderSubsamplingConv1D": 1,
    **{
        f"{x}FeatureEncoder": 2
        for x in ("Data2VecAudio", "Hubert", "SEW", "SEWD", "UniSpeech", "UniSpeechSat", "WavLM")
    },
    **{f"{x}FeatureEncoder": 2 for x in ("Wav2Vec2", "Wav2Vec2Conformer")},
}
_CONVOLUTIONAL = (nn.Conv1d, nn.Conv2d, nn.GroupNorm)
_CPU_FRAMES, _GPU_FRAMES = 256, 4096  # of output, in a slice
_SLICED_FROM = 480_000  # samples: 30 seconds


def feature_encoders(model: nn.Module) -> list[nn.Module]:
    return [x for x in model.modules() if type(x).__name__ in _FEATURE_ENCODERS]


def prepare(model: nn.Module) -> None:
    for module in feature_encoders(model):
        forward = subclass.stock_class(type(module)).forward
        if written_in(forward).startswith("transformers.") and subclass.can_extend(module):
            subclass.extend(module, {"forward": in_slices})


def _is_long(samples: object = None, *others: object) -> bool:
    if others or not slices.is_eager_inference() or not isinstance(samples, Tensor):
        return False
    return can_read(samples) and samples.shape[-1] > _SLICED_FROM


@subclass.optional(_is_long)
def in_slices(module: Any, inputs: Inputs, stock: Stock) -> object:
    ((name, samples),) = inputs.items()
    convolutions = [layer.conv for layer in module.conv_layers]
    norms = [x for x in module.modules() if isinstance(x, nn.GroupNorm)]
    # wav2vec2-base norms each channel of its first convolution over the whole recording.
    is_usual = norms in ([], [getattr(module.conv_layers[0], "layer_norm", None)])
    is_usual &= all(x.num_groups == x.num_channels and x.affine for x in norms)
    if not (is_usual and slices.is_as_written(module, _CONVOLUTIONAL)):
        return stock.run(inputs)
    with _WholeNorm(convolutions[0], samples) if norms else contextlib.nullcontext():
        cuts = _cuts(samples, convolutions)
        parts = [stock.run({name: samples[..., cut]}) for cut in cuts]
    return torch.cat(parts, _FEATURE_ENCODERS[type(module).__name__])


def subsampled(module: nn.Module, inputs: Inputs, run: Callable[[Inputs], Tensor]) -> Tensor:
    """For Parakeet's padded convolutions over (B, steps, bins). A slice's edges are dropped."""
    features, mask = inputs["input_features"], inputs.get("attention_mask")
    convolutions = [x for x in module.modules() if isinstance(x, nn.Conv2d)]
    stride, reach = _receptive_field(convolutions)
    size, margin = _frames_in_a_slice(features) * stride, reach + -reach % stride
    can_slice = slices.is_eager_inference() and can_read(features)
    if not (can_slice and features.shape[1] > 2 * size):
        return run(inputs)
    if not slices.is_as_written(module, _CONVOLUTIONAL):
        return run(inputs)
    if mask is not None:  # of which it reads only the sum
        mask = torch.arange(mask.shape[1], device=mask.device) < mask.sum(1, keepdim=True)
    parts = []
    for start in range(0, features.shape[1], size):
        cut = slice(max(start - margin, 0), start + size + margin)
        own = {"input_features": features[:, cut], "attention_mask": mask}
        out = run(own if mask is None else own | {"attention_mask": mask[:, cut]})
        parts.append(out[:, (start - cut.start) // stride :][:, : size // stride])
    return torch.cat(parts, 1)


def _frames_in_a_slice(x: Tensor) -> int:
    return _CPU_FRAMES if x.is_cpu else _GPU_FRAMES


def _receptive_field(convolutions: list[Any]) -> tuple[int, int]:
    """The inputs from one output to the next, and how many each reads."""
    stride, reach = 1, 1
    for layer in convolutions:
        reach += (layer.kernel_size[0] - 1) * stride
        stride *= layer.stride[0]
    return stride, reach


def _cuts(samples: Tensor, convolutions: list[Any], frames: int = 0) -> list[slice]:
    """Overlapping slices, whose outputs are those of the whole, each once."""
    stride, reach = _receptive_field(convolutions)
    size = (frames or _frames_in_a_slice(samples)) * stride
    starts = range(0, samples.shape[-1] - reach + 1, size)
    return [slice(start, start + size - stride + reach) for start in starts]


class _WholeNorm(TorchFunctionMode):
    """Gives `group_norm` on a slice the mean and variance of the convolution of all samples."""

    def __init__(self, convolution: nn.Module, samples: Tensor) -> None:
        super().__init__()
        moments, sizes = [], []
        for cut in _cuts(samples, [convolution], 64 * _frames_in_a_slice(samples)):
            out = convolution(samples[:, None, cut])
            out = out.to(torch.promote_types(out.dtype, torch.float32))
            moments.append(torch.var_mean(out, 2, correction=0))
            sizes.append(out.shape[2])
        variances, means = (torch.stack(x, 2) for x in zip(*moments, strict=True))
        shares = means.new_tensor(sizes) / sum(sizes)
        self.mean = (means * shares).sum(2, keepdim=True)
        self.variance = ((variances + (means - self.mean).square()) * shares).sum(2, keepdim=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not nn.functional.group_norm:
            return func(*args, **kwargs or {})
        return self._normed(*args, **kwargs or {})

    def _normed(self, x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        scale = weight[:, None] * (self.variance + eps).rsqrt()
        return torch.addcmul(bias[:, None] - self.mean * scale, x, scale).to(x.dtype)
