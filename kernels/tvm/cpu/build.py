"""Compiles a CPU kernel to machine code, with the LLVM inside TVM's wheel."""

from pathlib import Path
from typing import Any

import tvm
from tvm.tirx import compilation_pipeline, transform

from lfattn.kernels.tvm import ir
from lfattn.kernels.tvm.cpu.backward import Backward
from lfattn.kernels.tvm.cpu.banded_product import BandedProduct
from lfattn.kernels.tvm.cpu.forward import Forward
from lfattn.kernels.tvm.cpu.interface import Variant
from lfattn.kernels.tvm.cpu.merge import Merge

_KERNELS: dict[str, Any] = {"forward": Forward, "backward": Backward, "merge": Merge}


def _pipeline() -> tuple[Any, Any, Any]:
    # The code is laid out by hand and LLVM optimises it, so TVM's own passes would only cost time.
    passes = [transform.FlattenBuffer(), transform.AnnotateEntryFunc(), transform.MakePackedAPI()]
    return (
        tvm.transform.Sequential(passes),
        compilation_pipeline.finalize_host_passes,
        compilation_pipeline.finalize_device_passes,
    )


compilation_pipeline.register_tir_pipeline("lfattn_cpu", _pipeline)


def build(variant: Variant, target: dict[str, Any]) -> Any:
    """A TVM module with one function, named after the variant."""
    variant.check()
    kernel = _KERNELS.get(variant.name, BandedProduct)
    function = ir.function(variant.name, lambda: kernel(variant).emit())
    if variant.bfloat16_dot:
        target = target | {"mattr": ["+avx512bf16"]}
    return tvm.tirx.build(function, tvm.target.Target(target), pipeline="lfattn_cpu")


def write_object(module: Any, path: Path) -> None:
    # LLVM ends the process if a write fails, so Python tries for the room first. The IR is larger.
    path.write_bytes(module.inspect_source("ll").encode())
    module.write_to_file(str(path), "o")
