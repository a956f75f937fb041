"""Huge pages for large results, as NumPy asks for by default and torch doesn't.

A large tensor is often fresh memory from the system. Faulting it in 4 kB at a time can take several
times as long as writing it.
"""

import ctypes
import functools
import mmap
from typing import Any

from torch import Tensor

from lfattn.core.layout import is_wrapped

SMALLEST = 2**22  # bytes; so many always hold a whole huge page


def prefer_huge(x: Tensor) -> Tensor:
    """For a new tensor that is about to be written whole. Only advice, so it can't fail."""
    if x.is_cpu and not is_wrapped(x) and x.nbytes >= SMALLEST and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -x.data_ptr() % mmap.PAGESIZE
        _madvise()(x.data_ptr() + skip, x.nbytes - skip, mmap.MADV_HUGEPAGE)
    return x


@functools.cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function
