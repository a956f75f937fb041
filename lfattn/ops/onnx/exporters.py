"""Registration with torch's two ONNX exporters. Their private API is touched here only.

The public way, `custom_translation_table=`, would be an argument that every caller has to know.
"""

from typing import Any, NoReturn

from lfattn.core.schema import Arguments
from lfattn.ops import diagonal
from lfattn.ops.op import forward_op


def register() -> None:
    """For the default exporter, once it has imported onnxscript."""
    from torch.onnx._internal.exporter._torchlib._torchlib_registry import onnx_impl

    onnx_impl(forward_op, no_compile=True)(_sliding_window)
    onnx_impl(diagonal.op, no_compile=True)(_refuse_diagonal_mm)


def register_refusals() -> None:
    """For the exporter that `dynamo=False` selects."""
    from torch.onnx import register_custom_op_symbolic

    register_custom_op_symbolic(forward_op.name(), refuse_old_exporter, opset_version=9)
    register_custom_op_symbolic(diagonal.op.name(), _refuse_diagonal_mm, opset_version=9)


def _sliding_window(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
    from torch.onnx._internal.exporter import _core

    from lfattn.ops.onnx.attention import attend
    from lfattn.ops.onnx.graph import Builder

    call, tracer = Arguments(*args, **kwargs).call(), _core.current_tracer
    assert tracer is not None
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
