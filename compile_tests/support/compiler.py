"""Compiles the real Triton launch path for a GPU that isn't there, and reads the result."""

import collections
import contextlib
import dataclasses
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from compile_tests.support.plans import own_plans
from lfattn.backends import triton as backend
from lfattn.kernels.triton import launch
from lfattn.tools.selftest import Case, Sample

KIB = 1024
SHARED_MEMORY = {80: 163 * KIB, 86: 99 * KIB, 90: 227 * KIB, 100: 227 * KIB, "gfx942": 64 * KIB}

_PLAIN = Case(2000, (256, 256), 1, 2, layouts=("tokens",), dtype=torch.bfloat16)
_MODEL = dataclasses.replace(_PLAIN, ragged=True, global_share=0.01)
FEATURES = {
    "band": _PLAIN,
    "model": _MODEL,
    "padded": dataclasses.replace(_PLAIN, window=(64, 64), hidden_share=0.01),
    "decoder": dataclasses.replace(
        _PLAIN, window=(1023, 0), causal=True, group=2, hidden_share=0.01
    ),
    "training": dataclasses.replace(_MODEL, global_qkv=True, dropout_p=0.1),
    "deberta": dataclasses.replace(_MODEL, bias_reach=1024, content_columns=512, dropout_p=0.1),
    "everything": dataclasses.replace(
        _MODEL,
        group=2,
        dilation=(1, 2, 3, 4),
        causal=True,
        hidden_share=0.01,
        document_share=0.01,
        global_qkv=True,
        bias_reach=128,
        softcap=30.0,
        dropout_p=0.1,
        through_lse=True,
    ),
}


class Report(NamedTuple):
    shared: int
    registers: int
    spilled: int  # bytes of stack, or on AMD registers
    matrix_instructions: int
    narrow_loads: int  # of two bytes from global memory
    reloads: list[int]  # of spilled values, in each of `loops`
    loops: list[int]  # instructions in each innermost loop that holds a matrix product


def variant(features, dtype, size):
    return dataclasses.replace(FEATURES[features], dtype=dtype, size=size, value_size=size)


@contextlib.contextmanager
def compile_only(arch):
    """Yields the compiled kernels by name. Launches do nothing."""
    target = GPUTarget("hip", arch, 64) if isinstance(arch, str) else GPUTarget("cuda", arch, 32)
    driver = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: f"no {arch}")
    kernels, run = collections.defaultdict(list), JITFunction.run

    def compile_(kernel, *args, grid, warmup, **options):
        kernels[kernel.fn.__name__].append(run(kernel, *args, grid=grid, warmup=True, **options))

    with (
        own_plans(),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "run", compile_),
        mock.patch.object(launch, "architecture", lambda device: arch),
        mock.patch.object(backend, "check_device", lambda device, dtype: None),
    ):
        yield kernels


def reports(arch, case):
    with compile_only(arch) as kernels:
        Sample(case).run("triton")
    for small in ("tables_kernel", "buckets_kernel"):
        kernels.pop(small, None)
    return {name: report(kernel) for name, (kernel,) in kernels.items()}


def disassemble(cubin):
    """(resource usage, SASS)"""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        return [
            subprocess.check_output([tool, option, file.name], text=True, stderr=subprocess.DEVNULL)
            for option in ("-res-usage", "-sass")
        ]


def report(kernel):
    def number(pattern, text):
        return int(re.search(pattern + r":\s*(\d+)", text)[1])

    if "amdgcn" in kernel.asm:
        text = kernel.asm["amdgcn"]
        counts = (number(r"\.vgpr_count", text), number(r"\.vgpr_spill_count", text))
        narrow = len(re.findall(r"(global|buffer)_load_(ushort|short)", text))
        return Report(kernel.metadata.shared, *counts, text.count("v_mfma"), narrow, [], [])
    usage, sass = disassemble(kernel.asm["cubin"])
    code = {int(at, 16): line for at, line in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)}
    products = [at for at, line in code.items() if re.search(r"\b(HG?|UTCH)MMA\b", line)]
    jumps = [(re.search(r"\bBRA\b.*0x([0-9a-f]+)", line), at) for at, line in code.items()]
    loops = [(int(jump[1], 16), end) for jump, end in jumps if jump]
    loops = [(a, b) for a, b in loops if any(a <= at <= b for at in products)]
    innermost = [(a, b) for a, b in loops if sum(a <= c and d <= b for c, d in loops) == 1]
    sizes = [(b - a) // 16 + 1 for a, b in innermost]
    reloads = [sum("LDL" in code[at] for at in range(a, b, 16)) for a, b in innermost]
    counts = (number("REG", usage), number("STACK", usage))
    narrow = len(re.findall(r"\bLDG\S*\.[US]16", sass))
    return Report(kernel.metadata.shared, *counts, len(products), narrow, reloads, sizes)
