"""The op in standard ONNX operators."""
