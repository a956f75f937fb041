"""Model sizes, and the schedule that each is trained on."""

import dataclasses

BOTTOM_WINDOW, TOP_WINDOW = 32, 512  # characters that a layer looks back, in the first phase
DILATED_HEADS = 2


@dataclasses.dataclass(frozen=True)
class Preset:
    """Each phase after the first doubles the windows, and halves the rate."""

    layers: int
    heads: int
    width: int
    dropout: float
    lengths: tuple[int, ...]  # in each phase
    learning_rate: float
    steps: tuple[int, ...]  # in each phase
    batch: tuple[int, ...]  # sequences in each phase's step, over all devices
    eval_length: int
    eval_step: int  # how many characters at the end of each sequence are scored

    def windows(self, phase: int) -> list[int]:
        growth = (TOP_WINDOW / BOTTOM_WINDOW) ** (1 / (self.layers - 1))
        return [round(BOTTOM_WINDOW * growth**layer) << phase for layer in range(self.layers)]

    def dilation(self, layer: int) -> list[int]:
        """None in the lower half, then 2, 3 and 4 in the three parts of the upper."""
        half = self.layers // 2
        step = 1 if layer < half else 2 + 3 * (layer - half) // (self.layers - half)
        return [1] * (self.heads - DILATED_HEADS) + [step] * DILATED_HEADS


_SMALL = Preset(
    layers=12,
    heads=8,
    width=512,
    dropout=0.2,
    lengths=(2048, 4096, 8192, 16_384, 23_040),
    learning_rate=2.5e-4,
    steps=(430_000, 50_000, 50_000, 35_000, 5_000),
    batch=(32, 32, 16, 16, 16),
    eval_length=32_256,
    eval_step=512,
)
PRESETS = {
    "small": _SMALL,
    "large": dataclasses.replace(
        _SMALL, layers=30, dropout=0.4, steps=(350_000, 25_000, 10_000, 5_000, 5_000)
    ),
    "tiny": Preset(
        layers=6,
        heads=4,
        width=128,
        dropout=0.0,
        lengths=(512, 1024, 2048, 4096, 8192),
        learning_rate=3e-3,
        steps=(900, 120, 60, 20, 10),
        batch=(4, 4, 2, 1, 1),
        eval_length=8192,
        eval_step=4096,
    ),
}
