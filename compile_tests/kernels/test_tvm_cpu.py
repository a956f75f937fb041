"""Are the CPU kernels right for every instruction set and thread count?"""

import dataclasses
import re

import pytest
import torch

import lfattn
from compile_tests.semantics.test_properties import EVERYTHING
from compile_tests.support.tools import qkv
from lfattn.kernels.tvm import toolchain
from lfattn.kernels.tvm.cpu import library, threads
from lfattn.kernels.tvm.cpu.interface import Variant
from lfattn.selftest import TOLERANCE, Case, Sample, compare, errors


@pytest.mark.parametrize("level", library.PROCESSORS)
def test_every_register_tile_is_right(monkeypatch, level):
    # LLVM splits vectors that are too wide for this CPU, so any shape runs here.
    here = library.PROCESSORS[library.host()]
    name = f"{level}-on-host"
    monkeypatch.setitem(
        library.PROCESSORS,
        name,
        here._replace(register_tile=library.PROCESSORS[level].register_tile),
    )
    monkeypatch.setattr(library, "host", lambda: name)
    sample = Sample(dataclasses.replace(EVERYTHING, length=700, size=21, value_size=40))
    compare(sample, sample.run("tvm"))


@pytest.mark.parametrize(
    "level, triple, instruction",
    [
        ("avx512", "x86_64-linux-gnu", r"vfmadd\d+ps.*zmm"),
        ("avx2", "x86_64-linux-gnu", r"vfmadd\d+ps.*ymm"),
        ("neon", "aarch64-linux-gnu", r"fmla\s+v\d+\.4s"),
    ],
)
def test_every_instruction_set_gets_vector_code(level, triple, instruction):
    target, tile = library.PROCESSORS[level]
    builder = toolchain.import_generator("lfattn.kernels.tvm.cpu.build")
    module = builder.build(Variant("forward", "float16", tile), dict(target, mtriple=triple))
    assert len(re.findall(instruction, module.inspect_source("asm"))) >= tile.rows * tile.vectors


@pytest.mark.parametrize("count", [1, 3, 8])
def test_any_thread_count(count):
    torch.set_num_threads(count)
    change = {"length": 1500, "batch": 1, "key_heads": 1, "dilation": (1, 2), "window": (200, 150)}
    sample = Sample(dataclasses.replace(EVERYTHING, size=32, document_share=0.002, **change))
    compare(sample, sample.run("tvm"))


def test_a_head_longer_than_one_section():
    torch.set_num_threads(1)
    case = Case(9000, (70, 40), 1, 1, 2, dilation=(1, 3), global_share=0.001, bias_reach=5)
    # Too long for `dense`, so `chunks` in float64 is the reference.
    expected = Sample(dataclasses.replace(case, dtype=torch.float64)).run("chunks")
    assert max(errors(Sample(case).run("tvm"), expected).values()) < TOLERANCE[case.dtype]


def test_views_that_torch_resolves_lazily():
    query, key, value = qkv()
    negated = torch.complex(value, value).conj().imag
    expanded = key[:1, :1].expand_as(key)
    found = lfattn.sliding_window(query, expanded, negated, 4)
    torch.testing.assert_close(
        found, lfattn.sliding_window(query, expanded.contiguous(), -value, 4)
    )


def test_an_error_on_a_worker_thread_is_raised():
    def work(thread, first, last):
        if first <= 5 < last:
            raise KeyError("task 5")

    with pytest.raises(KeyError, match="task 5"):
        threads.run(10, 2, 1, work)
