"""Does the op compile and export as one node, in one graph?"""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import lfattn
from compile_tests.support.tools import backends_used, qkv


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(16, 96)
        self.bias = torch.nn.Parameter(torch.randn(2, 7))

    def forward(self, x, real, is_global):
        parts = self.project(x).unflatten(2, (6, 2, 8)).permute(2, 0, 3, 1, 4).unbind()
        out, lse = lfattn.sliding_window(
            *parts[:3],
            6,
            dilation=[1, 2],
            attention_mask=real,
            global_attention_mask=is_global,
            global_qkv=parts[3:],
            bias=self.bias,
            return_lse=True,
        )
        return (out * lse.sigmoid()[..., None]).transpose(1, 2).flatten(2)


def batch(length, global_count):
    position = torch.arange(length).expand(2, -1)
    return torch.randn(2, length, 16), position < length - 2, position < global_count


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_inductor_graph_serves_every_length_and_global_count():
    model, counter = Attention(), CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for length, global_count in [(40, 3), (41, 0), (5, 1), (300, 37)]:
        inputs = batch(length, global_count)
        outs = [run(*inputs) for run in (compiled, model)]
        torch.testing.assert_close(*outs)
        grads = [torch.autograd.grad(out.square().mean(), model.parameters()) for out in outs]
        torch.testing.assert_close(*grads)
    targets = [str(node.target) for node in counter.graphs[-1].graph.nodes]
    assert [name for name in targets if "lfattn" in name] == ["lfattn.sliding_window.default"]


@pytest.mark.sweep
def test_a_compiled_graph_follows_the_variable(monkeypatch):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(Attention(), fullgraph=True, backend=counter)
    compiled(*batch(30, 2)).sum().backward()
    for name in ("chunks", "dense", "tvm"):
        monkeypatch.setenv("LFATTN_BACKEND", name)
        with backends_used() as used:
            compiled(*batch(30, 2)).sum().backward()
        assert used == [name, name]
    assert counter.frame_count == 1
    monkeypatch.setenv("LFATTN_BACKEND", "fast")
    with pytest.raises(ValueError, match="LFATTN_BACKEND is 'fast'"):
        compiled(*batch(30, 2))


@pytest.mark.sweep
def test_two_compiled_calls_draw_different_dropout():
    @torch.compile(fullgraph=True)
    def twice(*inputs):
        return [lfattn.sliding_window(*inputs, 8, dropout_p=0.5) for _ in range(2)]

    inputs = qkv(requires_grad=True)
    first, second = twice(*inputs)
    assert not torch.equal(first, second)
    assert not torch.equal(first, twice(*inputs)[0])


def test_autocast_when_compiled():
    model, inputs = Attention(), batch(30, 2)
    with torch.autocast("cpu"):
        found = torch.compile(model, fullgraph=True, backend="aot_eager")(*inputs)
        torch.testing.assert_close(found, model(*inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_length(tmp_path, strict):
    model, length = Attention(), torch.export.Dim("length", max=10_000)
    program = torch.export.export(
        model, batch(30, 2), dynamic_shapes=[{1: length}] * 3, strict=strict
    )
    torch.export.save(program, tmp_path / "attention.pt2")
    loaded = torch.export.load(tmp_path / "attention.pt2").run_decompositions()
    assert torch.ops.lfattn.sliding_window.default in [node.target for node in loaded.graph.nodes]
    inputs = batch(77, 9)
    torch.testing.assert_close(loaded.module()(*inputs), model(*inputs))
