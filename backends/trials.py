"""A small made-up call that needs the same compiled kernels as a real one, and its errors."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor

from lfattn.backends import Backend, BandedBackend, loop
from lfattn.backends.common.samples import TOLERANCE, Case, Sample, errors, errors_against_dense
from lfattn.core.band import Band, Mode, Product
from lfattn.core.call import Call, Result, Upstream
from lfattn.core.nested import each, tensors_in, with_tensors

# Long enough for a global row to be split, and wide enough for tiles that need no mask.
BASE = Case(592, (150, 90), layouts=("heads",))


class Placement(NamedTuple):
    """What a compiler may assume of a tensor."""

    dtype: torch.dtype
    is_aligned: bool
    # Each is 1, or 16 or 8 if that divides it, or else 3. Empty for a plain table.
    strides: tuple[int, ...]
    is_by_token: bool

    @staticmethod
    def of(x: Tensor) -> "Placement":
        strides = [n if n == 1 else 3 if n % 8 else math.gcd(16, n) for n in x.stride()]
        has_heads, is_aligned = x.dim() == 4, x.data_ptr() % 16 == 0
        kept = tuple(strides) if has_heads or not x.is_contiguous() else ()
        return Placement(x.dtype, is_aligned, kept, has_heads and x.stride(1) < x.stride(2))

    def copy(self, x: Tensor, device: torch.device) -> Tensor:
        strides, size = [0] * x.dim(), 1
        order = (3, 1, 2, 0) if self.is_by_token else reversed(range(x.dim()))
        for dim in sorted(order, key=lambda dim: self.strides[dim : dim + 1] != (1,)):
            if self.strides and not self.strides[dim] == size == 1:
                size += -size % 16 + self.strides[dim] % 16
            strides[dim], size = size, size * x.shape[dim]
        room = torch.empty(size + 1, dtype=self.dtype, device=device)
        return room.as_strided(x.shape, strides, int(not self.is_aligned)).copy_(x)


class _Sample(Sample):
    def _real(self) -> Tensor | None:
        length = self.case.length
        return (
            torch.arange(length) < torch.tensor([[length], [length // 2]])
            if self.case.ragged
            else None
        )


class Attention(NamedTuple):
    case: Case
    placements: tuple[Placement, ...]  # of the call's tensors, then of the backward's
    is_backward: bool
    wants_bias: bool

    @staticmethod
    def like(call: Call, upstream: Upstream | None) -> "Attention":
        (query, key, value), pattern, content = call.qkv, call.pattern, call.content
        real, is_global, segment_ids, key_mask = call.masks
        columns = None if content is None else content.by_query.shape[3]
        if columns is not None and columns > 1:
            # They may grow with the length, and a kernel knows only what divides their strides.
            columns = 16 + math.gcd(16, columns)
        # Otherwise the sizes decide which strides of the results are multiples of 16.
        is_round = math.gcd(16, query.shape[3], value.shape[3], columns or 0) == 16
        steps = sorted({1, *pattern.dilation})
        case = dataclasses.replace(
            BASE,
            length=BASE.length + (1 if is_round else math.gcd(16, query.shape[2])),
            key_heads=2 if is_round and len(pattern.dilation) == 1 else key.shape[1],
            group=query.shape[1] // key.shape[1],
            size=query.shape[3],
            value_size=value.shape[3],
            dtype=query.dtype,
            dilation=tuple([1 + steps.index(step) for step in pattern.dilation]),
            causal=pattern.causal,
            block=24 if pattern.block > 1 else 1,
            ragged=real is not None,
            hidden_share=None if key_mask is None else 0.002,
            global_share=None if is_global is None else 0.03,
            document_share=None if segment_ids is None else 0.003,
            global_qkv=call.global_qkv is not None,
            bias_reach=None if call.bias is None and content is None else 40,
            content_columns=columns,
            scale=None if call.score_scale > 0 else -(query.shape[3] ** -0.5),
            softcap=call.softcap and 5.0,
            dropout_p=0.0 if call.dropout is None else 0.1,
            through_lse=upstream is not None and upstream.grad_lse is not None,
        )
        placements = tuple(map(Placement.of, tensors_in((call, upstream))))
        return Attention(
            case, placements, upstream is not None, bool(upstream and upstream.wants_bias)
        )

    @property
    def dtype(self) -> torch.dtype:
        """The coarsest that a result is rounded to."""
        return max((x.dtype for x in self.placements), key=lambda x: TOLERANCE.get(x, 0))

    def __str__(self) -> str:
        features = [name for name in _FEATURES if getattr(self.case, name) != getattr(BASE, name)]
        direction = "backward" if self.is_backward else "forward"
        return ", ".join(
            [
                direction,
                str(self.case.dtype),
                f"size {self.case.size}",
                *map(_FEATURES.__getitem__, features),
            ]
        )

    def errors(self, backend: Backend, device: torch.device) -> dict[str, float]:
        """The reference is worked out on the CPU, and takes none of the GPU's memory."""
        sample = _Sample(self.case)
        if (ids := sample.masks.segment_ids) is not None:  # 0 and 1, since they may be bools
            sample.masks = sample.masks._replace(segment_ids=(ids != ids.roll(1, 1)).cumsum(1) % 2)
        if sample.buckets is not None:
            sample.buckets = sample.buckets.sort().values  # as DeBERTa's are
        expected = sample.reference(gradients=self.is_backward)
        call, found, upstream = sample.call(sample.leaves).simplified(), dict(expected), None
        if self.is_backward:
            result = Result(found["out"].to(self.case.dtype), found["lse"])
            grad_lse = sample.grad_lse if self.case.through_lse else None
            upstream = Upstream(result, sample.grad_out, grad_lse, self.wants_bias)
        pairs = zip(self.placements, tensors_in((call, upstream)), strict=True)
        call, upstream = with_tensors((call, upstream), (how.copy(x, device) for how, x in pairs))
        if upstream is None:
            found |= backend.forward(call)._asdict()
        else:
            names = [f"{name}'s gradient" for name in sample.leaves]
            found |= zip(names, tensors_in(backend.backward(call, upstream)), strict=False)
            found["out"] = upstream.result.out
        return errors_against_dense(sample, each(Tensor.cpu, found), expected)


_FEATURES = {
    "dilation": "dilation",
    "causal": "causal",
    "block": "blocks",
    "ragged": "padding",
    "hidden_share": "key_mask",
    "global_share": "global tokens",
    "global_qkv": "global_qkv",
    "document_share": "documents",
    "bias_reach": "bias",
    "softcap": "softcap",
    "dropout_p": "dropout",
}


class BandedProduct(NamedTuple):
    mode: Mode
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"diagonal_mm, {self.dtype}, {self.mode}"

    def errors(self, backend: BandedBackend, device: torch.device) -> dict[str, float]:
        band, size = Band(-70, 150, 2), 72  # neither is a whole number of tiles
        widths = (size, size, band.columns) if self.mode == "scores" else (band.columns, size, size)
        random = torch.Generator().manual_seed(0)
        a, b, out = (torch.randn(2, 2, 300, x, generator=random).to(self.dtype) for x in widths)
        exact = Product(self.mode, band, a.double(), b.double(), out.double())
        tried = Product(self.mode, band, a.to(device), b.to(device), out.to(device))
        loop.multiply(exact)
        backend.multiply(tried)
        return errors({"out": tried.out.cpu()}, {"out": exact.out})
