"""A causal transformer over bytes, built on the op. Rotary positions make any length possible."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import lfattn
from examples.character_lm.presets import Preset

START = 256  # stands before a text's first byte


def rotated(x: Tensor, angle: Tensor) -> Tensor:
    cos, sin = angle.cos(), angle.sin()
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, preset: Preset, index: int) -> None:
        super().__init__()
        width, self.dilation = preset.width, preset.dilation(index)
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Sequential(nn.Linear(width, width), nn.Dropout(preset.dropout))
        self.feed = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(preset.dropout),
        )

    def forward(self, x: Tensor, angle: Tensor, window: int) -> Tensor:
        query, key, value = self.project(x).unflatten(2, (3, len(self.dilation), -1)).unbind(2)
        out = lfattn.sliding_window(
            rotated(query, angle).transpose(1, 2),
            rotated(key, angle).transpose(1, 2),
            value.transpose(1, 2),
            (window, 0),
            dilation=self.dilation,
            causal=True,
        )
        x = x + self.merge(out.transpose(1, 2).flatten(2))
        return x + self.feed(x)  # type: ignore[no-any-return]


class CharacterModel(nn.Module):
    def __init__(self, preset: Preset) -> None:
        super().__init__()
        self.preset, self.phase = preset, 0
        self.embed = nn.Embedding(START + 1, preset.width)
        self.layers = nn.ModuleList(Layer(preset, index) for index in range(preset.layers))
        self.predict = nn.Sequential(nn.LayerNorm(preset.width), nn.Linear(preset.width, 256))

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """`labels` holds each position's next byte, or -100. "nats" is each one's loss."""
        x, half = self.embed(input_ids), self.preset.width // self.preset.heads // 2
        position, column = (torch.arange(n, device=x.device) for n in (x.shape[1], half))
        angle = position[:, None, None] * 10_000 ** (-column / half)
        for layer, window in zip(self.layers, self.preset.windows(self.phase), strict=True):
            x = checkpoint(layer, x, angle, window, use_reentrant=False)
        logits = self.predict(x).float().flatten(0, 1)
        losses = nn.functional.cross_entropy(logits, labels.flatten(), reduction="none")
        return {"loss": losses.sum() / (labels >= 0).sum(), "nats": losses.view_as(labels)}
