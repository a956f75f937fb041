"""Registration with torch's two ONNX exporters."""

import functools
import sys
from typing import Any, NoReturn

import torch

from lfattn.core import torch_private
from lfattn.core.dependencies import relying_on
from lfattn.core.schema import Arguments


@functools.cache
def register() -> None:
    """For the default exporter, once it has imported onnxscript."""
    with relying_on("torch", "ONNX export"):
        _ = torch_private.onnx_exporter.current_tracer
    ops, onnx_impl = torch.ops.lfattn, torch_private.onnx_impl
    onnx_impl(ops.sliding_window.default, no_compile=True)(_sliding_window)
    onnx_impl(ops.diagonal_mm.default, no_compile=True)(_refuse_diagonal_mm)


def check_registered() -> None:
    """While the op is traced. The exporter would only say that it doesn't know the op."""
    if "onnxscript" in sys.modules and torch.onnx.is_in_onnx_export():
        register()


def register_refusals() -> None:
    """For the exporter that `dynamo=False` selects, as long as torch has it."""
    if register_symbolic := getattr(torch.onnx, "register_custom_op_symbolic", None):
        register_symbolic("lfattn::sliding_window", refuse_old_exporter, opset_version=9)
        register_symbolic("lfattn::diagonal_mm", _refuse_diagonal_mm, opset_version=9)


def _sliding_window(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
    from lfattn.ops.onnx.attention import attend
    from lfattn.ops.onnx.graph import Builder

    call, tracer = Arguments(*args, **kwargs).call(), torch_private.onnx_exporter.current_tracer
    if call.dropout is not None:
        raise NotImplementedError(
            f"lfattn can't export dropout_p={call.dropout.p} to ONNX. Call model.eval() first, "
            "or pass dropout_p=0."
        )
    out, lse = attend(Builder(tracer.nodes, tracer.opset.version), call)
    return out.value, lse.value


def refuse_old_exporter(*_: object) -> NoReturn:
    raise NotImplementedError(
        "Export lfattn with torch.onnx.export(..., dynamo=True), which is the default. "
        "The old exporter, dynamo=False, can't write it."
    )


def _refuse_diagonal_mm(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError(
        "lfattn.diagonal_mm has no ONNX form. Use lfattn.sliding_window, which has one, or ship "
        "this model with torch.export."
    )
