"""One description of a made-up call, and one comparison with `dense`."""

import dataclasses
import math

import torch
from torch import Tensor

from lfattn.backends import dense
from lfattn.core.call import QKV, Call, ContentBias, Masks
from lfattn.core.dropout import Dropout
from lfattn.core.pattern import Pattern

# The largest error allowed, as a share of the largest value in the float64 result (or of 1).
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}
LAYOUTS = ("heads", "tokens", "fused", "misaligned", "columns")
PROJECTIONS = ("query", "key", "value", "global_query", "global_key", "global_value")


@dataclasses.dataclass(frozen=True)
class Case:
    """Shares are each token's chance of being padding, hidden, global, or a document's first."""

    length: int
    window: tuple[int, int]
    batch: int = 2
    key_heads: int = 2
    group: int = 1
    size: int = 16
    value_size: int = 16
    dtype: torch.dtype = torch.float32
    dilation: tuple[int, ...] = (1,)
    causal: bool = False
    block: int = 1
    padding_share: float | None = None
    ragged: bool = False  # each example ends at a length of its own
    hidden_share: float | None = None
    global_share: float | None = None
    document_share: float | None = None
    global_qkv: bool = False
    bias_reach: int | None = None
    content_columns: int | None = None  # makes the bias a ContentBias
    scale: float | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    through_lse: bool = False
    layouts: tuple[str, ...] = ("tokens", "heads", "fused")
    mask_dtype: torch.dtype = torch.bool
    seed: int = 0


class Sample:
    """A case's tensors. All hold NaN at padding, and those of keys also where a key is hidden."""

    def __init__(self, case: Case, device: torch.device | str = "cpu") -> None:
        self.case, self.device = case, torch.device(device)
        self._random = torch.Generator().manual_seed(case.seed)
        real = self._real()
        self._padded = (
            torch.zeros(case.batch, case.length, dtype=torch.bool) if real is None else ~real
        )
        starts = self._flags(case.document_share)
        # Ids come back, which must not join two documents.
        ids = None if starts is None else (starts.cumsum(1) % 3).to(device)
        hidden = self._flags(case.hidden_share)
        self._unseen = self._padded if hidden is None else self._padded | hidden
        flags = (real, self._flags(case.global_share), None if hidden is None else ~hidden)
        real, is_global, seen = (x if x is None else x.to(device, case.mask_dtype) for x in flags)
        self.masks = Masks(real, is_global, ids, seen)

        heads = case.key_heads * case.group
        shapes = [
            (heads, case.size),
            (case.key_heads, case.size),
            (case.key_heads, case.value_size),
        ]
        self.leaves = {
            name: self._heads(
                *shapes[at % 3], case.layouts[(at + at // 3) % len(case.layouts)], name
            )
            for at, name in enumerate(PROJECTIONS[: 6 if case.global_qkv else 3])
        }
        self.buckets = None
        if case.bias_reach is not None and case.content_columns is not None:
            for name in ("bias_by_query", "bias_by_key"):
                self.leaves[name] = self._heads(heads, case.content_columns, case.layouts[0], name)
            shape = (2 * case.bias_reach + 1,)
            self.buckets = torch.randint(case.content_columns, shape, generator=self._random).to(
                device
            )
        elif case.bias_reach is not None:
            self.leaves["bias"] = self._normal(heads, 2 * case.bias_reach + 1).to(
                device, case.dtype
            )
        self.grad_out = self._heads(heads, case.value_size, case.layouts[-1])
        self.grad_lse = self._heads(heads, 1, "tokens")[..., 0]

    def call(self, leaves: dict[str, Tensor]) -> Call:
        case = self.case
        query, key, value, *global_qkv = (leaves[name] for name in PROJECTIONS if name in leaves)
        return Call(
            QKV(query, key, value),
            Pattern(*case.window, case.dilation, case.causal, case.block),
            self.masks,
            QKV(*global_qkv) if global_qkv else None,
            leaves.get("bias"),
            case.scale,
            case.softcap,
            Dropout(case.dropout_p, self.dropout_seed()) if case.dropout_p else None,
            self._content(leaves),
        )

    def dropout_seed(self) -> Tensor:
        return torch.tensor(0x123456789ABCDEF + self.case.seed, device=self.device)

    def reference(
        self, returned: Tensor | None = None, gradients: bool = True
    ) -> dict[str, Tensor]:
        """`dense` in float64, differentiated by autograd.

        With `returned`, the gradients are those of an exact backward that is handed that output.
        """
        leaves = {k: x.detach().double().requires_grad_(gradients) for k, x in self.leaves.items()}
        out, lse = dense.attend(self.call(leaves))
        if not gradients:
            return {"out": out, "lse": lse}
        # Without the NaN at padding, which anomaly detection would report.
        grad_out, grad_lse = self.grad_out.nan_to_num(), self.grad_lse.nan_to_num()
        # A backward uses `out` only in grad_out . out, which stands beside the gradient of lse.
        shift = None if returned is None else (grad_out * (out.detach() - returned)).sum(3)
        if self.case.through_lse:
            shift = grad_lse.to(lse.dtype) + (0 if shift is None else shift)
        return self._with_gradients(out, lse, leaves, grad_out, shift)

    def _with_gradients(
        self,
        out: Tensor,
        lse: Tensor,
        leaves: dict[str, Tensor],
        grad_out: Tensor,
        grad_lse: Tensor | None,
    ) -> dict[str, Tensor]:
        outputs, upstream = [out], [grad_out.to(out.dtype)]
        if grad_lse is not None:
            outputs, upstream = [out, lse], [*upstream, grad_lse.to(lse.dtype)]
        grads = torch.autograd.grad(outputs, list(leaves.values()), upstream)
        named = {f"{name}'s gradient": grad for name, grad in zip(leaves, grads, strict=True)}
        return {"out": out.detach(), "lse": lse.detach(), **named}

    def _content(self, leaves: dict[str, Tensor]) -> ContentBias | None:
        if self.buckets is None:
            return None
        return ContentBias(leaves["bias_by_query"], leaves["bias_by_key"], self.buckets)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random)

    def _flags(self, share: float | None) -> Tensor | None:
        if share is None:
            return None
        return torch.rand(self.case.batch, self.case.length, generator=self._random) < share

    def _real(self) -> Tensor | None:
        case, padding = self.case, self._flags(self.case.padding_share)
        if not case.ragged:
            return None if padding is None else ~padding
        lengths = torch.randint(case.length + 1, (case.batch, 1), generator=self._random)
        real = torch.arange(case.length) < lengths
        return real if padding is None else real & ~padding

    def _heads(self, heads: int, size: int, layout: str, name: str = "") -> Tensor:
        batch, length = self._padded.shape
        values = self._normal(batch, heads, length, size)
        unread = self._unseen if name.endswith(("key", "value")) else self._padded
        values.masked_fill_(unread[:, None, :, None], math.nan)

        def blank(*shape: int) -> Tensor:
            return torch.full(shape, math.nan, dtype=self.case.dtype, device=self.device)

        view = {
            "heads": lambda: blank(batch, heads, length, size),
            "tokens": lambda: blank(batch, length, heads, size).transpose(1, 2),
            "fused": lambda: blank(batch, length, 3, heads, size)[:, :, 1].transpose(1, 2),
            "misaligned": lambda: blank(batch, heads, length, size + 3)[..., 1 : size + 1],
            "columns": lambda: blank(batch, heads, size, length).mT,
        }[layout]()
        return view.copy_(values)


def errors(found: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    """Each tensor's largest error, in the units of `TOLERANCE`. A stray NaN counts as infinite."""
    worst = {}
    for name, truth in expected.items():
        if found[name].shape != truth.shape:
            worst[name] = math.inf
        elif truth.numel() > 0:
            error = (found[name].double() - truth).abs().where(found[name] != truth, 0)
            # A bias's gradient sums over all rows. Its terms cancel; their rounding errors don't.
            # Those are float32's at most, and vanish beside the last rounding to half precision.
            sums_rows = name == "bias's gradient" and found[name].dtype.itemsize > 2
            unit = math.sqrt(max(expected["lse"][:, 0].numel(), 1)) if sums_rows else 1
            largest = truth.nan_to_num(neginf=0).abs().max().clamp(min=unit)
            worst[name] = float((error.max() / largest).nan_to_num(math.inf, math.inf))
    return worst


def errors_against_dense(
    sample: Sample, found: dict[str, Tensor], expected: dict[str, Tensor] | None = None
) -> dict[str, float]:
    worst = errors(found, expected or sample.reference())
    dtype = sample.case.dtype
    if dtype.itemsize == 2 and max(worst.values(), default=0) > TOLERANCE[dtype]:
        # Where a gradient's terms cancel, the output's own rounding can outweigh what is left.
        given = errors(found, sample.reference(found["out"], gradients=len(worst) > 2))
        worst = {name: min(error, given[name]) for name, error in worst.items()}
    return worst
