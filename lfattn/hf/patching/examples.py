"""Made-up input for a trial run, by the name of an encoder's first argument and by its config."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from lfattn.hf.patching.target import Target
from lfattn.hf.surgery.subclass import Inputs

_TOKENS, _FRAMES, _SAMPLES = 24, 200, 8000
_BINS = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
_MASKS = ("attention_mask", "padding_mask", "input_features_mask")


class Example(NamedTuple):
    inputs: Inputs
    is_trained_size: bool = False  # its config names this size, so it was trained on it
    is_only_size: bool = False  # and it is no image, whose positions can be stretched


def candidates(target: Target) -> Iterator[Example]:
    """Models lay their input out in several ways. The one that stock takes is the right one."""
    names, config = target.signature.names, target.config
    devices = (x.device for x in target.encoder.parameters() if not x.is_meta)
    device = next(devices, torch.device("cpu"))

    def padding(length: int) -> Tensor:
        ends = torch.tensor([[length], [length // 2]], device=device)
        return (torch.arange(length, device=device) < ends).long()

    if target.family.text:
        length = min(_TOKENS, target.stock_length or _TOKENS)
        ids = 5 + _noise((2, length)) * (min(getattr(config, "vocab_size", 1000), 1000) - 5)
        yield Example({"input_ids": ids.long().to(device), "attention_mask": padding(length)})
    for shape, length in (x for x in shapes(names[0], config) if all(x[0])):
        inputs = {names[0]: (2 * _noise(shape) - 1).to(device, target.model.dtype)}
        inputs |= {name: padding(length) for name in _MASKS if length and name in names}
        yield Example(inputs, not length, not length and len(shape) != 4)


def varied(inputs: Inputs) -> Inputs:
    """With other values and the same masks. Integers stay, as the noise is under 1."""
    data = {k: x for k, x in inputs.items() if torch.is_tensor(x) and "mask" not in k}
    return inputs | {k: x + _noise(x.shape).to(x) ** 2 for k, x in data.items()}


def _noise(shape: tuple[int, ...]) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu")


def shapes(name: str, config: PreTrainedConfig) -> list[tuple[tuple[Any, ...], int]]:
    """Each with its number of steps in time, or 0 if the config fixes it."""

    def get(*names: str) -> Any:
        return next(filter(None, (getattr(config, x, None) for x in names)), 0)

    bins, size = get(*_BINS), get("image_size", "crop_size") or 224
    image = (get("num_channels") or 3, *(size if isinstance(size, list | tuple) else [size] * 2))
    clip = (1, bins, 2 * get("max_source_positions"))
    waves = [((2, _SAMPLES), _SAMPLES), ((2, 1, _SAMPLES), _SAMPLES)]
    return {
        "pixel_values": [((1, get("num_frames", "frames_per_clip"), *image), 0), ((1, *image), 0)],
        "input_values": [((1, get("max_length"), bins), 0), *waves],
        "input_features": [(clip, 0), ((2, _FRAMES, bins), _FRAMES), ((2, bins, _FRAMES), _FRAMES)],
        "past_values": [((1, get("context_length"), get("num_input_channels")), 0)],
    }.get("pixel_values" if name == "pixel_values_videos" else name, [])
