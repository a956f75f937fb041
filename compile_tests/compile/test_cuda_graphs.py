"""Does a call that reads the device stay out of CUDA graphs? The CPU stands in for the GPU."""

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.utils import get_first_incompatible_cudagraph_node

import lfattn
from compile_tests.support.interpreter import interpreted
from compile_tests.support.tools import qkv
from lfattn.backends import triton
from lfattn.backends.common import capture

FIRST = (torch.arange(20) == 0).expand(2, -1)


@pytest.fixture(autouse=True)
def _graphs_on_the_cpu(monkeypatch):
    monkeypatch.setattr(capture, "DEVICES", ("cpu",))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


def left_out(size=8, **options):
    """For the forward graph and the backward's, whether Inductor would refuse to capture it."""
    verdicts = []

    def judge(graph, _):
        verdicts.append(get_first_incompatible_cudagraph_node(graph) is not None)
        return make_boxed_func(graph)

    def results(attend):
        out, lse = attend(*inputs, 4, return_lse=True, **options)
        bias = options.get("bias")
        leaves = [*inputs, *([bias] if torch.is_tensor(bias) else (bias or ())[:2])]
        return out, *torch.autograd.grad(out.square().sum() + lse.sum(), leaves)

    inputs, backend = qkv(size=size, requires_grad=True), aot_autograd(fw_compiler=judge)
    compiled = torch.compile(lfattn.sliding_window, backend=backend, fullgraph=True, dynamic=True)
    torch.testing.assert_close(results(compiled), results(lfattn.sliding_window), rtol=0, atol=0)
    return verdicts


@pytest.mark.sweep
def test_without_triton_only_calls_that_read_the_device_are_left_out():
    bias = torch.randn(2, 5, requires_grad=True)
    sides = (torch.randn(2, 2, 20, 3, requires_grad=True) for _ in range(2))
    assert left_out(global_attention_mask=FIRST, bias=bias) == [True, True]
    assert left_out(bias=lfattn.ContentBias(*sides, torch.arange(3))) == [True, True]
    assert left_out(attention_mask=torch.ones_like(FIRST)) == [False, False]


@pytest.mark.sweep_after_first
@pytest.mark.parametrize(
    "backend, size, expected", [("triton", 8, False), ("chunks", 8, True), ("auto", 300, True)]
)
def test_with_triton_it_depends_on_who_will_serve(backend, size, expected):
    with interpreted(), lfattn.use_backend(backend):
        assert left_out(size, global_attention_mask=FIRST) == [expected] * 2


def test_inductor_and_autocast_take_the_twin_and_export_never_sees_it():
    class Model(torch.nn.Module):
        def forward(self, query, key, value):
            return lfattn.sliding_window(query, key, value, 4, global_attention_mask=FIRST)

    inputs = tuple(qkv())
    with torch.autocast("cpu"), lfattn.use_backend("chunks"):
        found = torch.compile(Model(), fullgraph=True)(*inputs)
        torch.testing.assert_close(found, Model()(*inputs), rtol=0, atol=0)
    code = torch.export.export(Model(), inputs, strict=True).graph_module.code
    assert "lfattn.sliding_window" in code and "uncaptured" not in code


@pytest.mark.parametrize("old_gpu", [False, True])
def test_capturing_by_hand_advises_triton_only_where_it_runs(monkeypatch, old_gpu):
    def check_device(device, dtype):
        if old_gpu:
            raise lfattn.BackendError("It needs compute capability 8.0, got 7.5. Use auto.")

    monkeypatch.setattr(triton, "check_device", check_device)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with lfattn.use_backend("chunks"):
        assert lfattn.sliding_window(*qkv(), 4).isfinite().all()
        with pytest.raises(lfattn.BackendError, match="reduce-overhead") as caught:
            lfattn.sliding_window(*qkv(), 4, global_attention_mask=FIRST)
    assert ("LFATTN_BACKEND=triton" in str(caught.value)) != old_gpu
    assert str(caught.value).endswith("got 7.5.") == old_gpu


@pytest.mark.parametrize("backend", ["chunks", "dense"])
def test_capturing_a_content_bias_by_hand_names_the_cause(monkeypatch, backend):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    bias = lfattn.ContentBias(*torch.randn(2, 2, 2, 20, 3), torch.arange(3))
    with lfattn.use_backend(backend), pytest.raises(lfattn.BackendError, match="buckets"):
        lfattn.sliding_window(*qkv(), 4, bias=bias)
