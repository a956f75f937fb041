"""The readers of ONNX. Each takes a model, and gives a function from named arrays to outputs."""

import tempfile

import numpy
import onnx
import onnxruntime
import openvino
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_softmax
from onnxruntime.transformers.optimizer import optimize_model
from packaging.version import Version


def onnx_runtime(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    # The optimizer drops an input that nothing reads.
    return lambda feed: session.run(None, {x.name: feed[x.name] for x in session.get_inputs()})


def optimized(model, **options):
    with tempfile.TemporaryDirectory() as folder:
        before, after = f"{folder}/before.onnx", f"{folder}/after.onnx"
        onnx.save(model, before)
        optimize_model(before, **options).save_model_to_file(after)
        model = onnx.load(after)
    # The checker refuses ONNX Runtime's RMS norm, which claims to be a standard operator.
    if all(node.op_type != "SimplifiedLayerNormalization" for node in model.graph.node):
        onnx.checker.check_model(model)
    return onnx_runtime(model)


def open_vino(model):
    """All calls share one request, so what one leaves behind may show in the next."""
    core = openvino.Core()
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", options)
    request = compiled.create_infer_request()
    names = {name for port in compiled.inputs for name in port.names}
    return lambda feed: request.infer({name: feed[name] for name in names & set(feed)}).to_tuple()


class Gather(OpRun):
    def _run(self, data, indices, axis):
        return (numpy.asarray(numpy.take(data, indices, axis)),)


class GatherElements(OpRun):
    def _run(self, data, indices, axis):
        return (numpy.take_along_axis(data, indices, axis),)


class Softmax(op_softmax.Softmax):
    def _run(self, x, axis=None):
        return super()._run(x, axis) if x.size else (x,)


def reference(model):
    # onnx 1.17's Gather and Softmax fail on empty tensors, and its GatherElements on long rows.
    is_old = Version(onnx.__version__) < Version("1.24")
    mended = [Gather, GatherElements, Softmax] if is_old else None
    evaluator = ReferenceEvaluator(model, new_ops=mended)

    def run(feed):
        with numpy.errstate(all="ignore"):  # NaN and infinities are meant
            return evaluator.run(None, feed)

    return run


RUNTIMES = (onnx_runtime, optimized, open_vino, reference)
