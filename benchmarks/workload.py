"""What is timed: one shape of attention, with inputs laid out as transformers gives them."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from lfattn.core.pattern import Pattern
from lfattn.ops.flops import band_scores

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class Workload:
    device: str = "cpu"
    dtype: str = "float32"
    batch: int = 1
    heads: int = 12
    length: int = 4096
    size: int = 64
    window: int = 512
    globals: int = 8  # the first tokens
    dilation: int = 1
    block: int = 1
    dropout_p: float = 0.0
    bias: bool = False
    content_bias: bool = False  # DeBERTa-v3's, of 512 columns
    padding: int = 0  # tokens at the end
    document: int = 0  # the length of each packed document; 0 for no packing

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @property
    def flops(self) -> int:
        """Useful ones in a forward, leaving padding and packing aside."""
        band = band_scores(
            Pattern.parse(self.window, self.dilation, block=self.block), 1, self.length
        )
        beyond = max(self.length - self.window // 2 - self.globals // 2 - 1, 0)
        return 4 * self.batch * self.heads * (band + 2 * self.globals * beyond) * self.size

    def but(self, **changes: object) -> "Workload":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def positions(self) -> Tensor:
        return torch.arange(self.length, device=self.device).repeat(self.batch, 1)

    def tensors(self) -> list[Tensor]:
        """Query, key, value and the output's gradient."""
        shape = (self.batch, self.length, self.heads, self.size)
        random = torch.Generator(self.device).manual_seed(0)
        return [
            torch.randn(shape, generator=random, device=self.device, dtype=self.torch_dtype)
            .transpose(1, 2)
            .requires_grad_()
            for _ in range(4)
        ]

    def sees(self, i: Tensor, j: Tensor) -> Tensor:
        """The pattern, for the peers that take a mask."""
        reach, start = (
            self.window // 2 * self.dilation,
            i if self.block == 1 else i - i % self.block,
        )
        band = (j >= start - reach) & (j < start + self.block + reach)
        if self.dilation > 1:
            band = band & ((j - i) % self.dilation == 0)
        return band | (i < self.globals) | (j < self.globals) if self.globals else band
