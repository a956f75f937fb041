"""The ways to compute the op. Each module here that `selection` names is a `Backend`."""

from typing import Protocol

from lfattn.core.band import Product
from lfattn.core.call import Call, Gradients, Plan, Result, Upstream


class Backend(Protocol):
    """Gets calls that are checked, simplified and not empty."""

    def prepare(self, call: Call, backward: bool) -> None:
        """Load what the call needs, or raise `BackendError` with the reason and the fix."""

    def forward(self, call: Call) -> Result: ...

    def backward(self, call: Call, upstream: Upstream) -> Gradients:
        """Accepts the result of any backend's forward."""


class PlanningBackend(Protocol):
    """A backend whose work on the host can be kept for the next such call. See `plans`.

    It checks a `ContentBias`'s buckets itself, since those are data.
    """

    def forward_and_plan(self, call: Call) -> tuple[Result, Plan]: ...

    def backward_and_plan(self, call: Call, upstream: Upstream) -> tuple[Gradients, Plan]: ...


class BandedBackend(Protocol):
    """A backend with a banded product of its own, for `diagonal_mm`."""

    def prepare_product(self, product: Product) -> None: ...

    def multiply(self, product: Product) -> None: ...
