"""Is the exported op right in each runtime, at other sizes than it was traced with?"""

import dataclasses
import itertools
import math

import onnx
import pytest
import torch

import lfattn
from compile_tests.support.runtimes import RUNTIMES, onnx_runtime, open_vino
from compile_tests.support.tools import qkv, run_python
from lfattn.core.call import Masks
from lfattn.tools.selftest import PROJECTIONS, TOLERANCE, Case, Sample, errors

HUGE = (2**31, 2**31)
_MASKS = {"padding_share": 0.1, "ragged": True, "global_share": 0.1}
CASES = {
    "plain": Case(20, (5, 9)),
    "queries with no key": Case(20, (0, 1), hidden_share=0.5),
    "everything": Case(
        20,
        (7, 3),
        group=2,
        value_size=5,
        dilation=(1, 1, 3, 2**33),
        hidden_share=0.3,
        document_share=0.02,
        global_qkv=True,
        bias_reach=4,
        scale=-0.2,
        softcap=1.5,
        mask_dtype=torch.int64,
        **_MASKS,
    ),
    "causal blocks": Case(20, (9, 4), causal=True, block=7, dtype=torch.float64, **_MASKS),
    "blocks": Case(20, (3, 4), block=100, dtype=torch.float16, mask_dtype=torch.uint8, **_MASKS),
    "content bias": Case(20, (6, 6), dilation=(2,), bias_reach=9, content_columns=6, **_MASKS),
    "hidden keys": Case(20, (1, 1), hidden_share=0.5, bias_reach=2, content_columns=3),
    "hidden keys, huge window": Case(20, HUGE, hidden_share=0.5, document_share=0.3),
    "huge window": Case(20, HUGE, **_MASKS),
    "tiny softcap": Case(20, (2, 2), softcap=1e-46),
    "huge causal window": Case(20, HUGE, causal=True, global_qkv=True, **_MASKS),
}


class Attention(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case
        self.eval()

    def forward(self, given):
        names = ("dilation", "causal", "block", "scale", "softcap", "dropout_p")
        query, key, value, *special = (given[name] for name in PROJECTIONS if name in given)
        bias = given.get("bias")
        if "buckets" in given:
            bias = lfattn.ContentBias(
                given["bias_by_query"], given["bias_by_key"], given["buckets"]
            )
        return lfattn.sliding_window(
            query,
            key,
            value,
            self.case.window,
            global_qkv=special or None,
            bias=bias,
            return_lse=True,
            **{name: getattr(self.case, name) for name in names},
            **{name: given.get(name) for name in Masks._fields},
        )


def inputs_of(sample):
    given = sample.leaves | sample.masks._asdict() | {"buckets": sample.buckets}
    return {name: x.contiguous() for name, x in given.items() if x is not None}


def dynamic_shapes(given):
    batch, length = torch.export.Dim("batch"), torch.export.Dim("length")
    axes = {name: {0: batch, 1 if name in Masks._fields else 2: length} for name in given}
    return (axes | {name: None for name in ("bias", "buckets") if name in given},)


def export(case, **options):
    given = inputs_of(Sample(case))
    options = {"dynamic_shapes": dynamic_shapes(given), "verbose": False} | options
    return torch.onnx.export(Attention(case), kwargs={"given": given}, **options).model_proto


def runner(model, runtime=onnx_runtime):
    call = runtime(model)

    def run(given):
        feed = {x.name: given[x.name.removeprefix("given_")].numpy() for x in model.graph.input}
        return dict(zip(("out", "lse"), map(torch.tensor, call(feed)), strict=True))

    return run


def runners(model, runtimes=RUNTIMES):
    return {runtime.__name__: runner(model, runtime) for runtime in runtimes}


def assert_right(runs, sample):
    expected = sample.reference()
    for runtime, run in runs.items():
        found = errors(run(inputs_of(sample)), {name: expected[name] for name in ("out", "lse")})
        worst = max(found.values(), default=0)
        assert worst <= TOLERANCE[sample.case.dtype], (runtime, found, sample.case)


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_right_at_any_batch_length_and_number_of_global_tokens(case):
    model = export(case)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in nodes_of(model.graph)} == {""}
    has_no_kernels = [open_vino] if case.dtype == torch.float64 else []
    runs = runners(model, [x for x in RUNTIMES if x not in has_no_kernels])
    sizes = [(1, 1, 0), (1, 1, 1), (3, 5, 0.3), (2, 0, 0), (0, 4, 0), (2, 129, 0), (4, 300, 0.02)]
    for seed, (batch, length, share) in enumerate([*sizes, (2, 391, 0.5), (1, 257, 1)]):
        other = dataclasses.replace(case, batch=batch, length=length, seed=seed)
        if case.global_share is not None:
            other = dataclasses.replace(other, global_share=share, ragged=batch > 1)
        assert_right(runs, Sample(other))


@pytest.mark.sweep
def test_any_example_may_lack_global_or_ordinary_tokens_or_both():
    """The shapes stay the same, so an output left from the call before would fit."""
    case = dataclasses.replace(CASES["causal blocks"], dtype=torch.float32, ragged=False)
    runs = runners(export(case))
    kinds = itertools.product(["mixed", "ordinary", "global", "padding"], repeat=2)
    for seed, examples in enumerate(kinds):
        sample = Sample(dataclasses.replace(case, seed=seed, global_share=0.3))
        for real, is_global, kind in zip(*sample.masks[:2], examples, strict=True):
            real &= kind != "padding"
            if kind != "mixed":
                is_global.fill_(kind == "global")
        assert_right(runs, sample)


@pytest.mark.sweep
def test_a_length_whose_square_would_not_fit_in_memory():
    case = Case(20, (8, 8), batch=2, key_heads=1, size=4, value_size=4, global_share=0.1)
    long = dataclasses.replace(case, batch=1, length=500_000, global_share=1e-5)
    given = inputs_of(Sample(long))
    with lfattn.use_backend("chunks"):
        expected, _ = Attention(case)(given)
    for run in runners(export(case), [onnx_runtime, open_vino]).values():
        torch.testing.assert_close(run(given)["out"], expected)


@pytest.mark.sweep
@pytest.mark.parametrize("window", [(2, 2), HUGE])
def test_what_only_lse_needs_is_left_out_of_a_model_that_ignores_it(window):
    x = qkv()[0]
    model = Function(lambda x: lfattn.sliding_window(x, x, x, window))
    graph = torch.onnx.export(model, (x,), verbose=False).model_proto.graph
    kinds = [node.op_type for node in nodes_of(graph)]
    assert (kinds.count("Loop"), kinds.count("Softmax"), kinds.count("Log")) == (1, 1, 0)
    # ONNX Runtime prints a warning for each that nothing reads.
    read = {name for node in nodes_of(graph) for name in node.input}
    assert {x.name for x in graph.initializer} <= read


def test_a_bias_may_hide_every_key_and_nan_shows():
    case = Case(20, (2, 2), bias_reach=2)
    runs, sample = runners(export(case)), Sample(case)
    sample.leaves["bias"][0] = -math.inf
    sample.leaves["bias"][1, :3] = -math.inf
    assert_right(runs, sample)
    sample.leaves["key"][0, 1, 7] = math.nan
    for runtime, run in runs.items():
        found = run(inputs_of(sample))
        assert found["out"][0, 1, 5:7].isnan().all(), runtime
        assert found["lse"][0, 1, 5:7].isnan().all(), runtime
        assert not found["out"][1].isnan().any(), runtime


@pytest.mark.sweep
@pytest.mark.parametrize("bucket", [-1, 6])
def test_a_bucket_out_of_range_is_an_error(bucket):
    case = Case(20, (2, 2), bias_reach=1, content_columns=6)
    given = inputs_of(Sample(case)) | {"buckets": torch.tensor([0, bucket, 1])}
    with pytest.raises(Exception, match="GatherElements"):
        runner(export(case))(given)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options", [{"optimize": False}, {"opset_version": 18}, {"dynamic_shapes": None}], ids=str
)
def test_the_exporters_options(options):
    case = Case(20, (3, 3), **_MASKS)
    assert_right(runners(export(case, **options)), Sample(dataclasses.replace(case, seed=1)))


def test_an_exported_program_keeps_the_op_and_converts_later():
    case = Case(20, (3, 3), **_MASKS)
    given = inputs_of(Sample(case))
    program = torch.export.export(Attention(case), (given,), dynamic_shapes=dynamic_shapes(given))
    model = torch.onnx.export(program, verbose=False).model_proto
    assert_right(runners(model, [onnx_runtime]), Sample(dataclasses.replace(case, length=150)))
    targets = [node.target for node in program.run_decompositions().graph.nodes]
    assert torch.ops.lfattn.sliding_window.default in targets


def test_dropout_is_refused():
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"dropout_p=0.1 .* model.eval\(\)"):
        export(Case(20, (2, 2), dropout_p=0.1))


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.gain = function, torch.nn.Parameter(torch.ones(()))
        self.eval()

    def forward(self, x):
        return self.function(x * self.gain)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_old_exporter_says_what_to_use(tmp_path):
    model = Function(lambda x: lfattn.sliding_window(x, x, x, 4))
    with lfattn.use_backend("chunks"), pytest.raises(NotImplementedError, match="dynamo=True"):
        torch.onnx.export(model, (qkv()[0],), tmp_path / "model.onnx", dynamo=False)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dynamo", [True, False])
def test_diagonal_mm_says_what_to_use(tmp_path, dynamo):
    model = Function(lambda x: lfattn.diagonal_mm(x, x, 4, mode="scores"))
    with lfattn.use_backend("chunks"), pytest.raises(RuntimeError, match="has no ONNX form"):
        torch.onnx.export(model, (qkv()[0],), tmp_path / "model.onnx", dynamo=dynamo)


@pytest.mark.sweep
def test_the_exporter_is_found_though_it_is_imported_later():
    code = """
        import sys, torch, lfattn
        print([x for x in ("onnx", "onnx_ir", "onnxscript", "torch.onnx") if x in sys.modules])
        class Model(torch.nn.Module):
            def forward(self, x):
                return lfattn.sliding_window(x, x, x, 0)
        x = torch.randn(1, 2, 5, 4)
        print(torch.allclose(torch.onnx.export(Model().eval(), (x,), verbose=False)(x)[0], x))
    """
    imported, *_, is_right = run_python(code).split()  # an older exporter prints between them
    assert (imported, is_right) == ("[]", "True")
