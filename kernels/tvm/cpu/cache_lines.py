"""Cache lines: asking for them ahead of their use, and spreading rows over them."""

from collections.abc import Sequence

from lfattn.kernels.tvm import ir
from lfattn.kernels.tvm.ir import Buffer, Expr, T, Variable, i64, let

CACHE_LINE = 64  # bytes
FLOATS_PER_LINE = CACHE_LINE // 4


def odd_stride(floats: Expr) -> Expr:
    """A row's room, as an odd number of lines, so that a column doesn't crowd into a few sets."""
    return let((ir.ceil_div(floats, FLOATS_PER_LINE) | 1) * FLOATS_PER_LINE)


def prefetch(element: Expr) -> None:
    """Ask for its cache line, to read, in L2: L1 is too small to keep it until then."""
    options = (T.int32(x) for x in (0, 2, 1))
    T.evaluate(T.call_llvm_intrin("void", "llvm.prefetch", T.address_of(element), *options))


def prefetch_row(tensor: Buffer, index: Sequence[Expr]) -> None:
    """For a loop of its own, ahead of the one that copies the rows.

    A head's rows lie far apart in a model's tensors, where no hardware prefetcher follows, and a
    copy waits for far fewer of them at a time than prefetches do.
    """
    column = Variable(i64(0))
    with ir.repeat(column.value < ir.shape(tensor)[-1]):
        prefetch(tensor[(*index, column.value)])
        column.value += CACHE_LINE // ir.element_size(tensor)
