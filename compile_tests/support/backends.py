"""The backends under test, and how each is made to run on this machine."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from unittest import mock

import pytest
import torch
from hypothesis import settings

import lfattn
from compile_tests.support.arm import on_arm
from compile_tests.support.emulator import emulated
from compile_tests.support.strategies import ALL_DTYPES, FUSED_DTYPES

# "cuda" under `make gpu-check`, and "rehearsal" when that is tried out on the CPU.
# "arm" under `make test-arm`.
MODE = os.environ.get("LFATTN_TEST_MODE", "cpu")
DEVICE = "cuda" if MODE == "cuda" else "cpu"


@dataclasses.dataclass(frozen=True)
class Subject:
    name: str
    dtypes: tuple = FUSED_DTYPES
    stand_in: Callable = contextlib.nullcontext  # for the GPU that it needs
    effort: float = 1.0  # its share of the profile's examples
    shards: int = 1  # tests that those are dealt out to, so that they run side by side
    small: bool = False  # it is slow, so its cases stay small
    sweep: bool = False  # its random cases are left to `make test-sweeps`

    @property
    def examples(self):
        return max(round(settings().max_examples * self.effort / self.shards), 1)

    @contextlib.contextmanager
    def running(self):
        with self.stand_in(), lfattn.use_backend(self.name), torch.device(DEVICE):
            yield


@contextlib.contextmanager
def interpreted_with_small_tiles(*order):
    """Inputs that the interpreter gets through in seconds then span many tiles and splits."""
    from compile_tests.support.interpreter import interpreted
    from lfattn.kernels.triton import launch, mask_tables
    from lfattn.kernels.triton.tiles import Tiles

    def tiles_for(kernel, *_):
        return Tiles(32, 32 if kernel == "forward" else 16, 4, 1, 16)

    with (
        interpreted(*order),
        mock.patch.object(launch, "tiles_for", tiles_for),
        many_splits(),
        mock.patch.object(mask_tables, "SCAN", 64),
    ):
        yield


@contextlib.contextmanager
def many_splits():
    """So that short inputs also split their global rows, and could show a race in the merge."""
    from compile_tests.support.plans import own_plans
    from lfattn.kernels.triton import launch

    with own_plans(), mock.patch.object(launch, "KEYS_PER_SPLIT", 40):
        yield


@contextlib.contextmanager
def with_cuda_sources(stand_in=contextlib.nullcontext):
    """A GPU machine may have neither TVM nor a folder from `lfattn build`."""
    from lfattn.kernels.tvm.cuda import interface, sources

    try:
        sources.source(interface.VARIANTS[0])
    except lfattn.BackendError as error:
        pytest.skip(str(error))
    with stand_in():
        yield


_INTERPRETED = Subject(
    "triton", stand_in=interpreted_with_small_tiles, effort=0.8, shards=4, small=True, sweep=True
)
SUBJECTS = {
    "cpu": {
        "dense": Subject("dense", ALL_DTYPES),
        "chunks": Subject("chunks", ALL_DTYPES),
        "tvm": Subject("tvm"),
        "triton": _INTERPRETED,
        "loop": Subject("loop", ALL_DTYPES, sweep=True),
        "tvm-cuda": Subject("tvm", stand_in=emulated, sweep=True),
    },
    "cuda": {
        # Nearly every example compiles three kernels.
        "triton": Subject("triton", stand_in=many_splits, effort=0.28, shards=14),
        "tvm": Subject("tvm", stand_in=with_cuda_sources),
        "chunks": Subject("chunks", ALL_DTYPES, effort=0.5),
    },
    "rehearsal": {
        "triton": dataclasses.replace(_INTERPRETED, effort=0.05, shards=2),
        "chunks": Subject("chunks", ALL_DTYPES, effort=0.1),
        "tvm": Subject("tvm", stand_in=lambda: with_cuda_sources(emulated), effort=0.1),
    },
    "arm": {
        "tvm": Subject("tvm", stand_in=on_arm),
        "chunks": Subject("chunks", ALL_DTYPES),  # tests pair its passes with the others'
    },
}[MODE]

every_subject = pytest.mark.parametrize("subject", SUBJECTS.values(), ids=SUBJECTS)
