"""Overlapping chunks in plain PyTorch, for any device and dtype.

Many chunks go through torch's fused attention at a time. For what that can't compute, they go
through matrix products.
"""

import itertools
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from lfattn.backends import trials, verification
from lfattn.backends.common import fused, piecewise
from lfattn.backends.common.capture import refuse_capture
from lfattn.backends.common.partition import ROWS, SCORES, Cutter, Heads, Piece, head_runs, split
from lfattn.core.band import Product
from lfattn.core.call import Call, Gradients, Result, Upstream
from lfattn.core.errors import WrongKernelError

BULK_SCORES = 2**25  # in a piece, for all examples and heads: enough to outlast its launches
FEWEST_ROWS = 32  # in a chunk

_distrusted: set[torch.device] = set()


def prepare(call: Call, backward: bool) -> None:
    refuse_capture("chunks", call)


def forward(call: Call) -> Result:
    return (_FUSED if _fuses(call, None) else _UNFUSED).forward(call)


def backward(call: Call, upstream: Upstream) -> Gradients:
    return (_FUSED if _fuses(call, upstream) else _UNFUSED).backward(call, upstream)


def _fuses(call: Call, upstream: Upstream | None) -> bool:
    """On a GPU, our way of calling torch's kernel must pass a trial, as our own kernels do."""
    device = call.qkv.query.device
    if not fused.applies(call, upstream) or device in _distrusted:
        return False
    if not (fused.runs_as_cuda(call.qkv.query) and verification.is_on()):
        return True
    try:
        return verification.verify("chunks", _FUSED, trials.Attention.like(call, upstream), device)
    except torch.OutOfMemoryError:
        raise
    except (WrongKernelError, RuntimeError) as error:
        warnings.warn(f"lfattn is not using torch's fused attention. {error}", stacklevel=2)
        _distrusted.add(device)
        return False


class _Way:
    def __init__(self, fuses: bool) -> None:
        self.fuses = fuses

    def forward(self, call: Call) -> Result:
        is_bulk = self.fuses or not has_small_cache(call.qkv.query)
        return piecewise.forward(call, self._pieces(call, is_bulk), self.fuses)

    def backward(self, call: Call, upstream: Upstream) -> Gradients:
        pieces = self._pieces(call, not has_small_cache(call.qkv.query))
        return piecewise.backward(call, upstream, pieces, self.fuses)

    def _pieces(self, call: Call, is_bulk: bool) -> Iterator[Piece]:
        batch, heads, length, _ = call.qkv.query.shape
        most = min(BULK_SCORES // (batch * heads), 1024 * length) if is_bulk else 0
        cutter = Cutter(call, max(most, SCORES))
        # An eighth of the window, so that an eighth of the scores lie outside it.
        size = 1 << ((call.pattern.left + call.pattern.right + 1) // 16).bit_length()
        size = min(max(size, FEWEST_ROWS if self.fuses else ROWS), 4 * ROWS if is_bulk else ROWS)
        for run in head_runs(call.pattern, cutter.heads, cutter.key_heads):
            for residue in range(min(run.dilation, length)):
                yield from _band_pieces(cutter, run, range(residue, length, run.dilation), size)
        yield from cutter.global_pieces()


_FUSED, _UNFUSED = _Way(fuses=True), _Way(fuses=False)


def has_small_cache(x: Tensor) -> bool:
    """On a CPU, launches cost little, and large temporaries cost much."""
    return x.is_cpu


def _band_pieces(cutter: Cutter, heads: Heads, tokens: range, size: int) -> Iterator[Piece]:
    """Of one residue, over whose tokens dilation is a dense band. Chunks have `size` rows."""
    left, right, _, _, block = cutter.call.pattern
    count = cutter.most // (size * (left + size + right))  # chunks in a piece
    # Between these rows, no chunk's keys are cut off by an end, so all lie alike.
    start, stop = -(-left // size) * size, (len(tokens) - right) // size * size
    if size % block or count < 2 or stop - start < 2 * size:
        start = stop = 0
    for rows in split(range(start, stop), size * count or 1):
        keys = tokens[rows.start - left : rows.stop + right]
        piece = cutter.band_piece(heads, tokens[rows.start : rows.stop], keys, len(rows) // size)
        yield piece._replace(is_first=True)

    height = size * max(min(count, (max(left, right) + 2 * size - 1) // size), 1) if stop else size
    ends = split(range(start), height), split(range(stop, len(tokens)), height)
    for rows in itertools.chain(*ends):
        first = max(rows[0] - rows[0] % block - left, 0)
        last = rows[-1] - rows[-1] % block + block - 1 + right
        for at, keys in enumerate(split(tokens[first : last + 1], cutter.most // len(rows))):
            piece = cutter.band_piece(heads, tokens[rows.start : rows.stop], keys)
            yield piece._replace(is_first=at == 0)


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
