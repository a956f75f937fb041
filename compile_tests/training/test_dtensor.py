"""Does the op on DTensors give what it gives on whole tensors, dropout included?"""

import pytest
import torch
import torch.distributed as dist
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils.checkpoint import checkpoint

import lfattn
from compile_tests.support.ranks import on_ranks

BATCH, HEADS, SEQUENCE, WHOLE = Shard(0), Shard(1), Shard(2), Replicate()


@pytest.fixture(autouse=True)
def _no_kernel_to_load(monkeypatch):
    """`test_sequence` runs DTensors on the fused kernel."""
    monkeypatch.setenv("LFATTN_BACKEND", "chunks")


@pytest.mark.sweep
def test_two_processes():
    on_ranks(2, on_a_line)


def test_four_processes_in_a_square():
    on_ranks(4, on_a_square)


def problem(batch=3, key_heads=4, content=False):
    torch.manual_seed(0)
    heads = [8, key_heads, key_heads] * 2 + [8, 8] * content
    leaves = [torch.randn(batch, 40, count, 8).transpose(1, 2) for count in heads]
    leaves += [] if content else [torch.randn(8, 7)]
    masks = {
        "attention_mask": torch.rand(batch, 40) > 0.1,
        "global_attention_mask": torch.zeros(batch, 40, dtype=torch.bool),
        "segment_ids": (torch.rand(batch, 40) < 0.05).cumsum(1),
    }
    masks["global_attention_mask"][0, [0, 17]] = True  # so only the first batch shard has any
    return leaves, masks


def attend(leaves, masks, dropout_p=0.3):
    return lfattn.sliding_window(
        *leaves[:3],
        6,
        dilation=[1, 1, 2, 3, 1, 4, 2, 5],
        global_qkv=leaves[3:6],
        bias=leaves[6] if len(leaves) == 7 else lfattn.ContentBias(*leaves[6:], torch.arange(5)),
        dropout_p=dropout_p,
        return_lse=True,
        **masks,
    )


def spread(leaves, mesh, placements):
    return [
        distribute_tensor(x, mesh, placements if x.dim() == 4 else [WHOLE] * mesh.ndim)
        for x in leaves
    ]


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def results(function, leaves, masks, seed=1, dropout_p=0.3):
    leaves = [x.detach().requires_grad_() for x in leaves]
    torch.manual_seed(seed)
    out, lse = function(leaves, masks, dropout_p)
    merged = out.transpose(1, 2).view(len(out), 40, -1)  # the layout must allow this view
    loss = whole(merged).square().sum() + whole(lse).nan_to_num(neginf=0).sum()
    return out, [whole(x) for x in (out, lse, *torch.autograd.grad(loss, leaves))]


def agrees(mesh, placements, expected=None, function=attend, seed=1, dropout_p=0.3, **shape):
    leaves, masks = problem(**shape)
    out, found = results(function, spread(leaves, mesh, placements), masks, seed, dropout_p)
    assert list(out.placements) == (expected or placements)
    _, alone = results(attend, leaves, masks, dropout_p=dropout_p)
    torch.testing.assert_close(found, alone, atol=1e-4, rtol=1e-4)


def on_a_line():
    mesh = init_device_mesh("cpu", (2,))
    for placement in (BATCH, HEADS):
        agrees(mesh, [placement])
        agrees(mesh, [placement], content=True)
    agrees(mesh, [BATCH], batch=1)  # the second process has no example
    agrees(mesh, [Shard(3)], [HEADS])
    agrees(mesh, [SEQUENCE], content=True, seed=1 + dist.get_rank())
    agrees(mesh, [HEADS], [WHOLE], key_heads=1)
    agrees(mesh, [WHOLE], seed=1 + dist.get_rank())

    leaves, masks = problem()
    for placement in (BATCH, HEADS):
        sharded = [x.requires_grad_() for x in spread(leaves, mesh, [placement])]
        with CommDebugMode() as communication:
            out, _ = attend(sharded, masks)
            torch.autograd.grad(out, sharded, out)
        assert communication.get_total_counts() == 0

    with pytest.raises(TypeError, match=r"bias is a plain tensor.*from_local"):
        attend([*sharded[:6], leaves[6]], masks)

    # Both ranks share Inductor's cache, and must not get each other's dilations from it.
    compiled = torch.compile(lambda *xs: attend(*xs)[0], fullgraph=True)
    with torch._inductor.config.patch(fallback_random=True):
        for turn in range(2):
            if turn == dist.get_rank():
                torch.manual_seed(1)
                out = compiled(sharded, masks)
                found = out, *torch.autograd.grad(out, sharded, out.detach())
            dist.barrier()
    torch.manual_seed(1)
    out, _ = attend([x.requires_grad_() for x in leaves], masks)
    expected = out, *torch.autograd.grad(out, leaves, out.detach())
    torch.testing.assert_close([whole(x) for x in found], expected, atol=1e-4, rtol=1e-4)
    compiled_on_a_sharded_sequence(mesh)


def compiled_on_a_sharded_sequence(mesh):
    def recomputed(*arguments):
        return checkpoint(attend, *arguments, use_reentrant=False)

    agrees(mesh, [SEQUENCE], function=recomputed)
    compiled = torch.compile(attend, fullgraph=True)
    with torch._inductor.config.patch(fallback_random=True):
        agrees(mesh, [SEQUENCE], function=compiled)
        leaves, masks = problem()
        leaves = [x.requires_grad_() for x in spread(leaves, mesh, [SEQUENCE])]
        masks["global_attention_mask"][1, 30 + dist.get_rank()] = True
        with torch.compiler.set_stance("fail_on_recompile"):
            with pytest.raises(ValueError, match="disagree on global_attention_mask's values"):
                compiled(leaves, masks, 0.3)
    # No dropout: torch 2.13 can't compile a checkpoint that has DTensors and draws random numbers.
    compiled = torch.compile(recomputed, fullgraph=True, dynamic=True, backend="aot_eager")
    agrees(mesh, [SEQUENCE], function=compiled, dropout_p=0.0)

    def reversing(graph, _):
        """A compiler that, on the second rank, puts the first call off until the end."""
        slice_op = torch.ops.lfattn._sliding_window_slice.default
        late = {graph.graph.find_nodes(op="call_function", target=slice_op)[0]}
        *nodes, output = graph.graph.nodes
        for node in nodes if dist.get_rank() == 1 else ():
            if late & {node, *node.all_input_nodes}:
                late.add(node)
                output.prepend(node)
        graph.recompile()
        return make_boxed_func(graph.forward)

    @torch.compile(fullgraph=True, backend=aot_autograd(fw_compiler=reversing))
    def two_towers(a, b):
        return lfattn.sliding_window(a, a, a, 4), lfattn.sliding_window(b, b, b, 4)

    with torch.no_grad(), pytest.raises(ValueError, match="disagree on the order of calls"):
        two_towers(*leaves[1:3])


def on_a_square():
    mesh = init_device_mesh("cpu", (2, 2))
    for placements in ([BATCH, HEADS], [HEADS, HEADS], [BATCH, BATCH], [WHOLE, HEADS]):
        agrees(mesh, placements, batch=5)
