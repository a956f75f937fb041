"""ONNX Runtime, OpenVINO and NNCF would report their use over the network."""

import os
import sys


def turn_off() -> None:
    """Call it before importing them."""
    os.environ.update(ORT_DISABLE_TELEMETRY="1", NNCF_CI="1")
    # OpenVINO reports from its converter, which it imports only if it can.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
