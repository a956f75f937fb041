"""AVX-512's bfloat16 dot product, which does two multiply-adds in each lane.

Its operands are pairs of bfloat16 that are neighbours along the product's depth. A pair travels as
one float32, so it is loaded, broadcast and stored like any other element. Sums are float32.
"""

import contextlib
from collections.abc import Iterator

from lfattn.kernels.tvm.ir import Expr, T

_ZIP = ", ".join(f"i32 {lane + half}" for lane in range(16) for half in (0, 16))
# TVM can't name LLVM's bfloat type, which these instructions take.
_LLVM = f"""
define <16 x float> @lfattn_dot(<16 x float> %a, <16 x float> %b, <16 x float> %acc) alwaysinline {{
  %x = bitcast <16 x float> %a to <32 x bfloat>
  %y = bitcast <16 x float> %b to <32 x bfloat>
  %sum = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
      <16 x float> %acc, <32 x bfloat> %y, <32 x bfloat> %x)
  ret <16 x float> %sum
}}
define <16 x float> @lfattn_join(<16 x float> %a, <16 x float> %b) alwaysinline {{
  %joined = call <32 x bfloat> @llvm.x86.avx512bf16.cvtne2ps2bf16.512(
      <16 x float> %b, <16 x float> %a)
  %pairs = bitcast <32 x bfloat> %joined to <16 x float>
  ret <16 x float> %pairs
}}
define <16 x float> @lfattn_zip(<16 x float> %a, <16 x float> %b) alwaysinline {{
  %joined = call <16 x float> @lfattn_join(<16 x float> %a, <16 x float> %b)
  %halves = bitcast <16 x float> %joined to <32 x i16>
  %zipped = shufflevector <32 x i16> %halves, <32 x i16> poison, <32 x i32> <{_ZIP}>
  %pairs = bitcast <32 x i16> %zipped to <16 x float>
  ret <16 x float> %pairs
}}
"""


@contextlib.contextmanager
def defined() -> Iterator[None]:
    """Goes around a kernel that calls the functions below."""
    with T.attr(0, "pragma_import_llvm", _LLVM):
        yield


def dot(a: Expr, b: Expr, acc: Expr) -> Expr:
    return T.call_pure_extern("float32x16", "lfattn_dot", a, b, acc)


def joined(a: Expr, b: Expr) -> Expr:
    """(a0, a1), (a2, a3), ..., (b14, b15), rounded to nearest even."""
    return T.call_pure_extern("float32x16", "lfattn_join", a, b)


def zipped(a: Expr, b: Expr) -> Expr:
    """(a0, b0), (a1, b1), ..., (a15, b15), rounded to nearest even."""
    return T.call_pure_extern("float32x16", "lfattn_zip", a, b)
