"""Stands in for torch's memory-efficient CUDA attention, with the demands that its source makes."""

import contextlib
import functools
import math
from unittest import mock

import pytest
import torch

from lfattn.backends import verification
from lfattn.backends.common import fused
from lfattn.core import torch_private


def _scores(query, key, value, bias, scale):
    """The first three are (B, N, H, D)."""
    assert bias.shape == (len(query), query.shape[2], query.shape[1], key.shape[1])
    assert query.shape[2] == key.shape[2] == value.shape[2]
    assert not query.shape[3] % 8 and not value.shape[3] % 8
    for x in (query, key, value, bias):
        assert x.dtype == query.dtype != torch.float64
        assert x.stride(3) == 1 and not x.data_ptr() % 16
        assert not any(
            step % 8 for step, size in zip(x.stride()[:3], x.shape[:3], strict=True) if size > 1
        )
    return torch.einsum("bihd,bjhd->bhij", query.float(), key.float()) * scale + bias


def _check_schema(op, *arguments, **options):
    """The dispatcher looks for a kernel only once the arguments fit."""
    with pytest.raises(NotImplementedError, match="'CPU' backend"):
        op(*arguments, **options)


def _forward(op, *qkv, **options):
    _check_schema(op, *qkv, **options)
    assert options["compute_log_sumexp"]
    scores = _scores(*qkv, options["bias"], options["scale"])
    found = scores.logsumexp(3).nan_to_num(math.nan, math.inf, 0)
    weights = (scores - found[..., None]).exp().to(qkv[2].dtype)
    lse = torch.nn.functional.pad(found, (0, -found.shape[2] % 32), value=math.inf)
    return torch.einsum("bhij,bjhd->bihd", weights, qkv[2]).contiguous(), lse


def _backward(op, grad_out, *qkv, **options):
    _check_schema(op, grad_out, *qkv, **options)
    out, lse, rows = options["out"], options["logsumexp"], grad_out.shape[1]
    assert out.is_contiguous() and lse.is_contiguous() and options["num_splits_key"] == 1
    assert lse.dtype == torch.float32 and lse.shape[2] == rows + -rows % 32
    assert (lse[..., rows:] == math.inf).all()
    weights = (_scores(*qkv, options["bias"], options["scale"]) - lse[..., :rows, None]).exp()
    query, key, value, grad_out, out = (x.float() for x in (*qkv, grad_out, out))
    delta = (grad_out * out).sum(3).mT[..., None]
    grad = weights * (torch.einsum("bihd,bjhd->bhij", grad_out, value) - delta) * options["scale"]
    grads = (
        torch.einsum("bhij,bjhd->bihd", grad, key),
        torch.einsum("bhij,bihd->bjhd", grad, query),
        torch.einsum("bhij,bihd->bjhd", weights, grad_out),
    )
    return *(x.to(qkv[0].dtype).contiguous() for x in grads), None


@contextlib.contextmanager
def efficient_attention(tries=False):
    """`chunks` then treats CPU tensors as it treats CUDA's. With `tries`, it runs its trials."""
    with contextlib.ExitStack() as stack:
        for name, stand_in in (("efficient_forward", _forward), ("efficient_backward", _backward)):
            if op := getattr(torch_private, name):
                stack.enter_context(
                    mock.patch.object(torch_private, name, functools.partial(stand_in, op))
                )
        for owner, name, value in (
            (fused, "runs_as_cuda", True),
            (fused, "has_efficient_kernel", True),
            (fused, "has_matrix_units", True),
            (verification, "is_on", tries),
            (torch.cuda, "is_current_stream_capturing", False),
        ):
            stack.enter_context(mock.patch.object(owner, name, return_value=value))
        yield
