"""Are the NEON kernels right on an emulated Arm CPU? The shared tests ask the rest."""

import dataclasses
import math
import re
import subprocess
from unittest import mock

import pytest
import torch

import lfattn
from compile_tests.semantics.test_diagonal_mm import check
from compile_tests.semantics.test_properties import EVERYTHING
from compile_tests.support import arm
from compile_tests.support.strategies import FUSED_DTYPES
from lfattn.core.band import MODES
from lfattn.kernels.tvm import toolchain
from lfattn.kernels.tvm.cpu import library
from lfattn.kernels.tvm.cpu.interface import Variant
from lfattn.tools.selftest import Case, Sample, compare

TILE = library.PROCESSORS["neon"].register_tile
# No size is a whole number of vectors.
ODD = dataclasses.replace(EVERYTHING, length=203, size=21, value_size=39, ragged=True)
# Between them, these hold every conversion and every part of the generator.
VARIANTS = [
    Variant("forward", "float16", TILE, "float16"),
    Variant("backward", "float16", TILE, "float16"),
    Variant("forward", "bfloat16", TILE),
    Variant("backward", "bfloat16", TILE),
    Variant("merge", "float16", TILE),
    *(Variant(mode, "float32", TILE) for mode in MODES),
]
every_dtype = pytest.mark.parametrize("dtype", FUSED_DTYPES, ids=str)
every_variant = pytest.mark.parametrize("variant", VARIANTS, ids=lambda x: f"{x.name}-{x.dtype}")


def compare_on_arm(case, load=arm.kernel):
    sample = Sample(case)
    with arm.on_arm(load):
        found = sample.run("tvm")
    compare(sample, found)


@every_dtype
@pytest.mark.parametrize("content_columns", [None, 19])
@pytest.mark.parametrize(
    "change",
    [{}, {"causal": True}, {"block": 7, "dilation": (1,)}],
    ids=["band", "causal", "block"],
)
def test_every_feature_at_once(dtype, content_columns, change):
    compare_on_arm(dataclasses.replace(ODD, dtype=dtype, content_columns=content_columns, **change))


@every_dtype
@pytest.mark.parametrize("mode", MODES)
def test_every_product(dtype, mode):
    with arm.on_arm(), lfattn.use_backend("tvm"):
        check(Case(203, (70, 41), 1, size=21, dtype=dtype, dilation=(1, 3)), mode)


@pytest.mark.parametrize("count", [1, 5])
def test_any_thread_count(count):
    torch.set_num_threads(count)
    compare_on_arm(dataclasses.replace(ODD, length=900, batch=1, window=(90, 70), ragged=False))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scale", [1.0, 0.5, 1.5])
def test_every_half_precision_value_is_read_and_rounded_as_torch_does(dtype, scale):
    """Subnormals, infinities and ties too, in vectors and in the columns left over."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    # Its tiles multiply `b` by zeros too, so an infinity or a NaN can only be in the band.
    band, finite = values.view(1, 1, -1, 1), values.nan_to_num(0, 0, 0).view(1, 1, -1, 8)
    for a, b in (
        (band, torch.full((1, 1, 2**16, 5), scale, dtype=dtype)),
        (torch.full((1, 1, 2**13, 1), scale, dtype=dtype), finite),
    ):
        with arm.on_arm(), lfattn.use_backend("tvm"):
            found = lfattn.diagonal_mm(a, b, (0, 0), mode="context")
        expected = (a.float() * b.float()).to(dtype)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_a_nan_of_either_sign_shows(sign, softcap):
    """An invalid operation makes a negative NaN on x86, and a positive one on Arm."""
    query, key, value = torch.randn(3, 1, 1, 40, 8)
    key[0, 0, 20, 3] = math.copysign(math.nan, sign)
    with arm.on_arm(), lfattn.use_backend("tvm"):
        out = lfattn.sliding_window(query, key, value, 4, softcap=softcap)
    sees_it = (torch.arange(40) - 20).abs() <= 2
    assert torch.equal(out[0, 0].isnan(), sees_it[:, None].expand(40, 8))


@every_variant
def test_what_runs_is_vector_code(variant):
    command = ["aarch64-linux-gnu-objdump", "-d", arm.kernel(variant).object]
    found = re.findall(r"fmla\s+v\d+\.4s", subprocess.check_output(command, text=True))
    vectors = 2 if variant.name in ("context", "transposed") else TILE.vectors  # of its microkernel
    assert len(found) >= (1 if variant.name == "merge" else TILE.rows * vectors)  # which has none


@every_variant
@pytest.mark.parametrize("system", ["linux", "macos"])
def test_the_jit_needs_only_what_every_process_has(tmp_path, variant, system):
    """The harness is linked with libgcc, whose helpers TVM's JIT would not find."""
    if system == "linux":
        command = ["aarch64-linux-gnu-nm", "-uj", arm.kernel(variant).object]
        needed = set(subprocess.check_output(command, text=True).split())
    else:
        source = arm.build(variant, "arm64-apple-darwin").inspect_source("asm")
        named = set(re.findall(r"^\s+(?:bl?|adrp\s+\w+,)\s+_(\w+)", source, re.MULTILINE))
        needed = named - set(re.findall(r"^_(\w+):", source, re.MULTILINE))
    ours = "TVMFFIErrorSetRaisedFromCStrParts"
    assert ours in needed
    libc = {"expf", "logf", "memcpy", "memmove", "memset", "bzero", "memset_pattern16"}
    assert needed <= {ours, *libc}


def test_a_planted_bug_is_caught():
    simd = toolchain.import_generator("lfattn.kernels.tvm.cpu.simd")

    def load(variant):
        if variant.name == "backward":
            return arm.kernel(variant)
        with mock.patch.object(simd, "_EXP2", simd._EXP2[:-2]):
            return arm.Kernel(variant)

    with pytest.raises(AssertionError, match="errors over"):
        compare_on_arm(ODD, load)


def test_a_refusal_and_a_crash_are_reported():
    def load(variant):
        def past_the_end(a, b, out, *rest):
            return arm.kernel(variant)(a, b, out, *rest[:-2], 0, rest[-1] * 2)

        return past_the_end

    with pytest.raises(RuntimeError, match=r"TypeError: Expected \d+ arguments"):
        arm.kernel(Variant("scores", "float32", TILE))(torch.zeros(1))
    case = Case(50, (4, 4))
    with arm.on_arm(load), lfattn.use_backend("tvm"):
        with pytest.raises(RuntimeError, match="Segmentation fault"):
            check(case, "scores")
    with arm.on_arm(), lfattn.use_backend("tvm"):
        check(case, "scores")
