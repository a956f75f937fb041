"""Overlapping chunks in plain PyTorch: any device and dtype, with scratch of bounded size."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lfattn.backends.common import piecewise
from lfattn.backends.common.capture import refuse_capture
from lfattn.backends.common.partition import ROWS, SCORES, Cutter, Piece, head_runs, split
from lfattn.core.band import Product
from lfattn.core.call import Call, Gradients, Result, Upstream


def prepare(call: Call, backward: bool) -> None:
    refuse_capture("chunks", call)


def forward(call: Call) -> Result:
    return piecewise.forward(call, _band_pieces)


def backward(call: Call, upstream: Upstream) -> Gradients:
    return piecewise.backward(call, upstream, _band_pieces)


def _band_pieces(cutter: Cutter) -> Iterator[Piece]:
    pattern = cutter.call.pattern
    left, right, block = pattern.left, pattern.right, pattern.block
    for heads in head_runs(cutter.call.pattern, cutter.heads, cutter.key_heads):
        dilation = heads.dilation
        for rows in _row_chunks(cutter.length, dilation):
            first = max(rows[0] - rows[0] % block - left * dilation, rows[0] % dilation)
            last = rows[-1] - rows[-1] % block + block - 1 + right * dilation
            row_span = cutter.span(rows, cutter.ordinary_rows)
            for keys in split(range(first, min(last + 1, cutter.length), dilation), SCORES // ROWS):
                yield cutter.dense_piece(
                    heads, row_span, cutter.span(keys, cutter.ordinary_keys), "band"
                )


def _row_chunks(length: int, dilation: int) -> Iterator[range]:
    """Dilation is a dense band over the tokens of each residue."""
    for residue in range(min(dilation, length)):
        yield from split(range(residue, length, dilation), ROWS)


def prepare_product(product: Product) -> None:
    """It serves any."""


def multiply(product: Product) -> None:
    mode, (first, columns, dilation), a, b, out, scale = product
    length, dtype = a.shape[2], product.accumulate_dtype
    total = torch.zeros_like(out, dtype=dtype)
    for rows in _row_chunks(length, dilation):
        i = slice(rows.start, rows.stop, dilation)
        for diagonals in split(range(first, first + columns), SCORES // ROWS):
            # The chunk's keys, of which those from `skip` on are in the sequence.
            start = rows.start + diagonals.start * dilation
            width, skip = len(rows) + len(diagonals) - 1, max(-(start // dilation), 0)
            keys = range(start, min(start + width * dilation, length), dilation)[skip:]
            if not keys:
                continue
            j, c = (
                slice(keys.start, keys.stop, dilation),
                slice(diagonals.start - first, diagonals.stop - first),
            )
            block = total.new_zeros(*a.shape[:2], len(rows), width)
            inside, band = block[..., skip : skip + len(keys)], _diagonals(block, len(diagonals))
            if mode == "scores":
                inside.copy_(a[:, :, i].to(dtype) @ b[:, :, j].to(dtype).mT)
                total[:, :, i, c] = band
            elif mode == "context":
                band.copy_(a[:, :, i, c])
                total[:, :, i].add_(inside @ b[:, :, j].to(dtype))
            else:
                band.copy_(a[:, :, i, c])
                total[:, :, j].add_(inside.mT @ b[:, :, i].to(dtype))
    torch.mul(total, scale, out=out)


def _diagonals(block: Tensor, count: int) -> Tensor:
    """A view whose row r starts at the block's column r."""
    return block.as_strided((*block.shape[:3], count), (*block.stride()[:2], block.shape[3] + 1, 1))
