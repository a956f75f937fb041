"""A made-up call of the public function, compared with `dense`. For tests and `lfattn check`."""

from typing import Any

import torch
from torch import Tensor

from lfattn.backends.common import samples
from lfattn.backends.common.samples import (
    LAYOUTS,
    PROJECTIONS,
    TOLERANCE,
    Case,
    errors,
    errors_against_dense,
)
from lfattn.backends.selection import use_backend
from lfattn.core.dropout import draw_seed
from lfattn.ops.functional import sliding_window

__all__ = [
    "LAYOUTS",
    "PROJECTIONS",
    "TOLERANCE",
    "Case",
    "Sample",
    "compare",
    "errors",
    "errors_against_dense",
]


class Sample(samples.Sample):
    def run(self, backend: str, backward_backend: str | None = None) -> dict[str, Tensor]:
        case, leaves = self.case, {k: x.detach().requires_grad_() for k, x in self.leaves.items()}
        call = self.call(leaves)
        options: dict[str, Any] = self.masks._asdict()
        for name in ("dilation", "causal", "block", "scale", "softcap", "dropout_p"):
            options[name] = getattr(case, name)
        options.update(global_qkv=call.global_qkv, bias=call.content or call.bias)
        torch.manual_seed(case.seed)
        with use_backend(backend):
            out, lse = sliding_window(*call.qkv, case.window, return_lse=True, **options)
        with use_backend(backward_backend or backend):
            grad_lse = self.grad_lse if case.through_lse else None
            return self._with_gradients(out, lse, leaves, self.grad_out, grad_lse)

    def dropout_seed(self) -> Tensor:
        """The one that `sliding_window` draws in `run`."""
        torch.manual_seed(self.case.seed)
        return draw_seed(self.device)


def compare(sample: Sample, found: dict[str, Tensor]) -> None:
    limit = TOLERANCE[sample.case.dtype]
    wrong = {k: f"{x:.2g}" for k, x in errors_against_dense(sample, found).items() if x > limit}
    if wrong:
        raise AssertionError(f"errors over {limit}: {wrong} in {sample.case}")
