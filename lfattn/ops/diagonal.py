"""`lfattn::diagonal_mm`: the Longformer paper's banded matrix product, registered with torch."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lfattn.backends import selection
from lfattn.core import dispatch
from lfattn.core.band import MODES, Band, Mode, Product, runs_of
from lfattn.core.checks import (
    MAX_LENGTH,
    check_device,
    check_dtype,
    check_heads_tensor,
    refuse_nested,
)
from lfattn.core.pattern import Dilation, Pattern, Window
from lfattn.ops.batching import EXAMPLES, Samples, VmapInfo


def diagonal_mm(
    a: Tensor, b: Tensor, window: Window, *, mode: Mode, dilation: Dilation = 1
) -> Tensor:
    """A matrix product in which one matrix is a band, stored as its C = left + right + 1 diagonals.

    Column `c` of row `i` stands for key `i + (c - left) * dilation`. Keys outside the sequence
    count as zero.

    Args:
        a: (B, H, N, D) for `"scores"`, or else the band, (B, H, N, C).
        b: (B, H, N, D).
        window: an even int `w` for `w / 2` diagonals on each side, or `(left, right)`.
        mode: `"scores"` gives the band of `a @ b.T`, `"context"` gives `band @ b`, and
            `"transposed"` gives `band.T @ b`.
        dilation: the step between diagonals, for all heads or for each.
    """
    for name, x in (("a", a), ("b", b)):
        if isinstance(x, Tensor):
            refuse_nested(name, x)
    pattern = Pattern.parse(window, dilation)
    out: Tensor = op(a, b, pattern.left, pattern.right, mode, pattern.dilation)
    return out


def _fake(
    a: Tensor, b: Tensor, left: int, right: int, mode: str, dilation: Sequence[int] = (1,)
) -> Tensor:
    if mode not in MODES:
        raise ValueError(f"mode is {mode!r}. Use 'scores', 'context' or 'transposed'.")
    check_heads_tensor("a", a)
    check_heads_tensor("b", b)
    check_device("b", b, "a", a)
    check_dtype("b", b, "a", a)
    Pattern(left, right, tuple(dilation)).check(a.shape[1])
    columns = left + right + 1
    if columns > MAX_LENGTH:
        raise ValueError(
            f"window gives {columns} diagonals, over the limit of {MAX_LENGTH}. Use a narrower one."
        )
    expected = b.shape if mode == "scores" else (*b.shape[:3], columns)
    if a.shape != expected:
        raise ValueError(
            f"a has shape {tuple(a.shape)}, but mode={mode!r} with this window and b of shape "
            f"{tuple(b.shape)} needs {tuple(expected)}."
        )
    return b.new_empty(*b.shape[:3], columns if mode == "scores" else b.shape[3])


def _real(
    a: Tensor, b: Tensor, left: int, right: int, mode: Mode, dilation: Sequence[int] = (1,)
) -> Tensor:
    out = _fake(a, b, left, right, mode, dilation)
    _, heads, length, _ = a.shape
    steps = Pattern(left, right, tuple(min(step, length) for step in dilation)).per_head(heads)
    if out.numel() > 0:
        selection.multiply(
            [
                Product(
                    mode, Band(-left, left + right + 1, step), a[:, run], b[:, run], out[:, run]
                )
                for run, step in runs_of(steps)
            ]
        )
    return out


op = dispatch.define(
    "diagonal_mm",
    "(Tensor a, Tensor b, int left, int right, str mode, int[] dilation=[1]) -> Tensor",
    _real,
    _fake,
)


def _save(ctx: Any, args: Sequence[Any], out: Tensor) -> None:
    a, b, *ctx.constants = args
    ctx.save_for_backward(a, b)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Each mode's gradients are products in the other two, so it differentiates to any order."""
    (a, b), (left, right, mode, *dilation) = ctx.saved_tensors, ctx.constants
    products = {
        "scores": ((grad, b, "context"), (grad, a, "transposed")),
        "context": ((grad, b, "scores"), (a, grad, "transposed")),
        "transposed": ((b, grad, "scores"), (a, grad, "context")),
    }[mode]
    grads = (
        op(x, y, left, right, how, *dilation) if wanted else None
        for (x, y, how), wanted in zip(products, ctx.needs_input_grad, strict=False)
    )
    return *grads, *[None] * len(ctx.constants)


def _vmap(op: Any, info: VmapInfo, axes: Any, *args: Any) -> tuple[Tensor, int]:
    _, _, *constants = args
    samples = Samples.of(info, ("a", "b"), args, axes)
    if samples.number > 0:  # so that a message gives the shapes that the caller sees
        first = {**samples.tensors, **samples.one(0)}
        _fake(first["a"], first["b"], *constants)
    out = op(samples.folded("a", EXAMPLES), samples.folded("b", EXAMPLES), *constants)
    return samples.unfolded(out, "b", EXAMPLES), 0


dispatch.register_transforms(op, _save, _differentiate, _vmap)
dispatch.register_autocast(op, (0, 1))
