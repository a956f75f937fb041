"""torch, ONNX Runtime and OpenVINO, each with its own way to bfloat16 and int8."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks import telemetry
from benchmarks.runtimes.job import Job, Ready, Unavailable, inputs_of, needs


@contextlib.contextmanager
def in_torch(job: Job, precision: str) -> Iterator[Ready]:
    model: Callable[..., Any] = job.model
    if precision == "int8":
        torchao, quantised = needs("torchao.quantization"), copy.deepcopy(job.model)
        config = torchao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
        torchao.quantize_(quantised, config)
        model = torch.compile(quantised, dynamic=False)  # which fuses the scaling

    def read(ids: Tensor) -> Any:
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            return model(**inputs_of(ids))[0]

    yield _ready(job, read)


@contextlib.contextmanager
def in_onnx_runtime(job: Job, precision: str) -> Iterator[Ready]:
    telemetry.turn_off()
    onnxruntime, path = needs("onnxruntime"), job.onnx_file
    if precision == "int8":
        path = path.with_suffix(".int8.onnx")
        needs("onnxruntime.quantization").quantize_dynamic(
            job.onnx_file, path, op_types_to_quantize=["MatMul"], per_channel=True
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or its idle threads would take the cores from the route whose turn it is.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    yield _ready(job, lambda ids: session.run(None, _arrays(ids))[0])


@contextlib.contextmanager
def in_openvino(job: Job, precision: str) -> Iterator[Ready]:
    telemetry.turn_off()
    core = needs("openvino").Core()
    has_bfloat16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    if precision == "bfloat16" and not has_bfloat16:
        raise Unavailable("not on this CPU")
    model = core.read_model(job.onnx_file)
    if precision == "int8":
        nncf = needs("nncf")
        samples = nncf.Dataset([_arrays(ids[None]) for ids in job.calibration])
        # NNCF trips on unused nodes that reading a loop leaves behind. A clone has none.
        model = nncf.quantize(model.clone(), samples, model_type=nncf.ModelType.TRANSFORMER)
    options = {
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bfloat16" else "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    compiled = core.compile_model(model, "CPU", options)
    del model  # a second copy of the weights
    yield _ready(job, lambda ids: compiled(_arrays(ids))[0])


def _ready(job: Job, read: Callable[[Tensor], Any]) -> Ready:
    def step() -> list[Any]:
        return [read(ids[None]) for ids in job.chunks]

    return Ready(torch.cat([torch.as_tensor(x).float() for x in step()]), step)


def _arrays(ids: Tensor) -> dict[str, Any]:
    return {name: x.numpy() for name, x in inputs_of(ids).items()}
