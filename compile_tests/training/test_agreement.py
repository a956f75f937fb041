"""When one rank of a sharded sequence is given bad input, do all raise, and can all go on?"""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import lfattn
from compile_tests.support.ranks import on_ranks, own_part
from compile_tests.support.tools import qkv
from lfattn.backends import dense
from lfattn.ops.sharding import agreement

ODD_ONE = 3  # the rank whose input is bad


def test_on_a_mesh_that_also_shards_the_batch(monkeypatch):
    monkeypatch.setenv("LFATTN_BACKEND", "chunks")
    on_ranks(4, refusals)


def test_messages_go_through_the_device_of_the_tensors():
    """Which need not be the current GPU. Fake tensors can lie on one that isn't there."""
    mesh = mock.Mock(device_type="cuda", ndim=0)
    with FakeTensorMode():
        beside = [torch.empty(1, device=name) for name in ("cpu", "cuda:3")]
    for given, expected in ((beside, "cuda:3"), (beside[:1], "cuda")):
        with mock.patch.object(torch, "tensor", return_value=torch.tensor([[0, 0, 0]])) as make:
            with mock.patch.object(dist, "get_rank", lambda: 0), agreement(mesh, given):
                pass
        assert make.call_args.kwargs["device"] == torch.device(expected)


def refusals():
    mesh, placements = init_device_mesh("cpu", (2, 2)), [Shard(0), Shard(2)]
    is_odd = dist.get_rank() == ODD_ONE

    def spread(tensors, where=placements):
        return [own_part(x, mesh, where) for x in tensors]

    def named(tensors):
        return dict(zip(("query", "key", "value"), tensors, strict=True))

    torch.manual_seed(0)
    whole, is_global = qkv(), (torch.arange(20) == 4).expand(2, -1)
    query, key, value = spread(whole)
    good = named((query, key, value)) | {"window": 4, "global_attention_mask": is_global}
    expected = lfattn.sliding_window(**good | named(whole))
    miscut = DTensor.from_local(
        key.to_local()[:, :, 1:], mesh, placements, shape=key.shape, stride=key.stride()
    )
    for changes, kind, message in (
        ({"window": 3}, ValueError, "window must be even"),
        ({"scale": "1"}, TypeError, "scale must be a Python number"),
        ({"causal": "yes"}, RuntimeError, "causal"),
        ({"dilation": 0}, ValueError, "dilation must be at least 1"),
        ({"query": whole[0]}, TypeError, "query is a plain tensor"),
        ({"value": value.double()}, TypeError, "value is torch.float64"),
        ({"attention_mask": is_global[:, :10]}, ValueError, "attention_mask must have shape"),
        ({"key": miscut}, ValueError, r"key has shape .* Cut it as torch\.chunk does"),
        ({"window": 6}, ValueError, "disagree on left: rank 2 has 2, and rank 3 has 3"),
        ({"dropout_p": 0.1}, ValueError, "disagree on dropout_p"),
        ({"global_attention_mask": None}, ValueError, "disagree on global_attention_mask"),
        ({"global_attention_mask": is_global.roll(1)}, ValueError, "disagree on .*mask's values"),
        ({"value": spread(qkv(size=4))[0]}, ValueError, r"disagree on value: .*\(2, 2, 20, 4\)"),
        ({"key": spread(whole, [Replicate()] * 2)[1]}, ValueError, "disagree on key: .*Replicate"),
    ):
        with pytest.raises(kind, match=message):
            lfattn.sliding_window(**good | (changes if is_odd else {}))

    sides = spread(qkv(size=3)[:2])
    with pytest.raises(ValueError, match="buckets goes from 0 to 4"):
        lfattn.sliding_window(**good, bias=lfattn.ContentBias(*sides, torch.arange(5)))

    with lfattn.use_backend("dense"), pytest.MonkeyPatch.context() as patch:
        out = lfattn.sliding_window(**good | {"query": query.detach().requires_grad_()})
        if is_odd:
            patch.setattr(dense, "MAX_SCORES", 1)
        with pytest.raises(lfattn.BackendError, match="over its limit"):
            lfattn.sliding_window(**good)
        with pytest.raises(lfattn.BackendError, match="over its limit"):
            out.backward(out.detach())

    with pytest.raises(KeyError if is_odd else RuntimeError, match="missing"), agreement(mesh):
        if is_odd:
            raise KeyError("missing")
    with pytest.raises(ValueError, match=r"disagree on ids: .*checksum"), agreement(mesh) as facts:
        facts.update(length=3, ids=torch.tensor([7, 9, 8] if is_odd else [7, 8, 9]))

    # A device's type alone would mean the current GPU.
    with mock.patch.object(torch, "tensor", wraps=torch.tensor) as make:
        out = lfattn.sliding_window(**good)
    assert {type(call.kwargs.get("device")) for call in make.call_args_list} == {torch.device}
    torch.testing.assert_close(out.full_tensor(), expected)
