"""Do the GPU backends keep to the rules of a GPU: streams, graphs, no waiting for the host?"""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters

import lfattn
from compile_tests.support.backends import DEVICE, SUBJECTS
from compile_tests.support.tools import backends_used, qkv
from lfattn.backends import verification
from lfattn.tools.selftest import TOLERANCE, Case, Sample, errors

LENGTH = 2000 if DEVICE == "cuda" else 50


@pytest.fixture(autouse=True)
def _triton():
    with contextlib.ExitStack() as stack:
        stack.enter_context(SUBJECTS["triton"].stand_in())
        stack.enter_context(lfattn.use_backend("triton"))
        if DEVICE == "cpu":
            # A rehearsal: these only check that they are called as their signatures allow.
            for name in (
                "Stream",
                "stream",
                "CUDAGraph",
                "graph",
                "synchronize",
                "set_sync_debug_mode",
            ):
                stack.enter_context(
                    mock.patch.object(torch.cuda, name, autospec=name != "Stream" or None)
                )
        yield


class Step:
    """A forward and backward between tensors that stay where they are."""

    def __init__(self, attend=lfattn.sliding_window, content=False):
        self.attend = attend
        self.inputs = qkv(2, 2, LENGTH, 64, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
        self.real = torch.arange(LENGTH, device=DEVICE).repeat(2, 1) < LENGTH - 5
        self.is_global = torch.zeros_like(self.real)
        self.bias = None
        if content:
            self.inputs += [torch.randn_like(x, requires_grad=True) for x in self.inputs[:2]]
            self.bias = lfattn.ContentBias(*self.inputs[3:], torch.arange(41, device=DEVICE) // 3)
        self.results = [torch.empty_like(self.inputs[0]) for _ in range(1 + len(self.inputs))]

    def __call__(self):
        masks = {"attention_mask": self.real, "global_attention_mask": self.is_global}
        out = self.attend(*self.inputs[:3], 32, dilation=[1, 2], bias=self.bias, **masks)
        grads = torch.autograd.grad(out, self.inputs, out.detach())
        for target, x in zip(self.results, (out.detach(), *grads), strict=True):
            target.copy_(x)

    def change(self, global_count):
        self.is_global.copy_(torch.arange(LENGTH, device=DEVICE) < global_count)
        self.inputs[0].detach().normal_()

    def assert_as_in_eager(self):
        found, attend = [x.clone() for x in self.results], self.attend
        self.attend = lfattn.sliding_window
        self()
        self.attend = attend
        torch.testing.assert_close(found, self.results, rtol=0, atol=0)


def test_auto_picks_triton():
    with lfattn.use_backend("auto" if DEVICE == "cuda" else "triton"), backends_used() as used:
        Step()()
    assert used == ["triton", "triton"]


@pytest.mark.parametrize("name", ["triton", "tvm"])
def test_the_trials_at_first_use_pass(name, monkeypatch):
    monkeypatch.setenv("LFATTN_VERIFY", "1")
    monkeypatch.setattr(verification, "_known", {})
    if DEVICE == "cpu":
        monkeypatch.setattr(verification, "DEVICES", ("cpu",))
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    stand_in = contextlib.nullcontext if name == "triton" else SUBJECTS[name].stand_in
    with stand_in(), lfattn.use_backend(name):
        Step()()
    assert [x.wrong for x in verification._known.values()] == [{}, {}]


@pytest.mark.parametrize("content", [False, True])
def test_no_host_sync(content):
    step = Step(content=content)
    step.change(3)
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    step.assert_as_in_eager()


@pytest.mark.parametrize("content", [False, True])
def test_one_cuda_graph_on_a_side_stream_serves_any_global_count(content):
    step, stream, graph = Step(content=content), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        step()
    if DEVICE == "cpu":
        graph.replay.side_effect = step
    for global_count in (5, 0, LENGTH // 2):
        step.change(global_count)
        graph.replay()
        step.assert_as_in_eager()


@pytest.mark.parametrize("name", ["triton", "tvm", "chunks"])
def test_compiled_with_cuda_graphs(name):
    """The last two read the number of global tokens, so they must run between graphs."""
    counters.clear()
    step = Step(torch.compile(lfattn.sliding_window, fullgraph=True, mode="reduce-overhead"))
    # The fixture has already entered the stand-in for `triton`.
    stand_in = contextlib.nullcontext if name == "triton" else SUBJECTS[name].stand_in
    with stand_in(), lfattn.use_backend(name):
        for global_count in (1, 2, 0, 40):
            torch.compiler.cudagraph_mark_step_begin()
            step.change(global_count)
            step()
            step.assert_as_in_eager()
    if (name, DEVICE) == ("triton", "cuda"):
        assert counters["inductor"]["cudagraph_skips"] == 0


@pytest.mark.parametrize("dtype, training", [(torch.bfloat16, False), (torch.float16, True)])
def test_a_full_gpu_merges_its_workers_the_same_way_every_time(dtype, training):
    batch, heads, length, repeats = (4, 12, 8192, 30) if DEVICE == "cuda" else (1, 1, 100, 1)
    case = Case(length, (256, 256) if DEVICE == "cuda" else (9, 9), batch, heads, 1, 64, 64, dtype)
    case = dataclasses.replace(case, ragged=True, global_qkv=training, dropout_p=0.1 * training)
    for count in (8, 200):
        sample = Sample(dataclasses.replace(case, global_share=count / 8192), DEVICE)
        first = sample.run("triton")
        expected = {name: x.double() for name, x in sample.run("chunks").items()}
        assert max(errors(first, expected).values()) < TOLERANCE[dtype]
        for _ in range(repeats):
            assert all(torch.equal(x, first[name]) for name, x in sample.run("triton").items())


def test_masks_of_a_long_input():
    length = 100_003 if DEVICE == "cuda" else 100
    shares = {"global_share": 0.001, "document_share": 0.0001, "ragged": True}
    sample = Sample(Case(length, (40, 40), 2, 1, dtype=torch.float16, **shares), DEVICE)
    expected = {name: x.double() for name, x in sample.run("chunks").items()}
    assert max(errors(sample.run("triton"), expected).values()) < TOLERANCE[torch.float16]


def test_tokens_that_lie_over_two_billion_elements_apart():
    def results(*inputs):
        inputs = [x.requires_grad_() for x in inputs]
        out = lfattn.sliding_window(*inputs, 32)
        return out, *torch.autograd.grad(out, inputs, out.detach())

    near = qkv(1, 1, 130, 64, dtype=torch.half, device=DEVICE)
    room = near[0].new_empty(1, 1, 130, 2**24)
    apart = [room[..., 64 * at : 64 * (at + 1)].copy_(x) for at, x in enumerate(near)]
    torch.testing.assert_close(results(*[x.detach() for x in apart]), results(*near))


def test_tvm_launches_on_the_current_stream():
    """A graph captures only what runs on its own stream."""
    with SUBJECTS["tvm"].running():
        a, b, _ = qkv(length=LENGTH, dtype=torch.half)
        out, graph = torch.empty(2, 2, LENGTH, 9, dtype=torch.half), torch.cuda.CUDAGraph()

        def step():
            return out.copy_(lfattn.diagonal_mm(a, b, 8, mode="scores"))

        step()
        with torch.cuda.graph(graph):
            step()
        if DEVICE == "cpu":
            graph.replay.side_effect = step
        a.normal_()
        graph.replay()
        assert torch.equal(out.clone(), step())
