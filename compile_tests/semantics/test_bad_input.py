"""Does bad input get an error that names the argument and what was received?"""

import pytest
import torch

import lfattn
from compile_tests.support.tools import qkv

Q, K, V = qkv(2, 4, 10, 8)
FLAGS = torch.ones(2, 10, dtype=torch.bool)
BAD = [
    ({"query": Q[0]}, "query must have 4 dimensions"),
    ({"query": Q.long()}, "query must be float32, .* got torch.int64"),
    ({"query": Q[..., :0], "key": K[..., :0]}, "query needs at least one head"),
    ({"key": K[:, :, :9]}, r"key has shape \(2, 4, 9, 8\) but query has \(2, 4, 10, 8\)"),
    ({"value": V[:1]}, r"value has shape \(1, 4, 10, 8\)"),
    ({"key": K[..., :4]}, "key has head size 4 but query has 8"),
    ({"key": K[:, :3], "value": V[:, :3]}, "query has 4 heads, key 3 and value 3"),
    ({"value": V.half()}, "value is torch.float16 but query is torch.float32. Convert"),
    ({"key": K.to("meta")}, "key is on meta but query is on cpu. Move"),
    ({"window": 5}, "window must be even.* got 5. Pass window=4"),
    ({"window": -2}, "window must not be negative, got -2"),
    ({"window": (3, -1)}, r"window must not be negative, got \(left, right\) = \(3, -1\)"),
    ({"window": (1, 2, 3)}, r"window must be an even int or \(left, right\)"),
    ({"window": 4.0}, "window must hold Python ints, got a float"),
    ({"dilation": 0}, "dilation must be at least 1, got 0. Use 1"),
    ({"dilation": [1, 2]}, "dilation has 2 entries but there are 4 query heads"),
    ({"block": 0}, "block must be at least 1, got 0"),
    ({"block": 2, "dilation": 2}, "block=2 needs dilation 1"),
    ({"attention_mask": FLAGS.float()}, "attention_mask must be bool or .*float32.*additive"),
    ({"attention_mask": FLAGS[:, None, None]}, r"attention_mask must .* got \(2, 1, 1, 10\)"),
    ({"global_attention_mask": FLAGS[:1]}, r"global_attention_mask must .* got \(1, 10\)"),
    ({"segment_ids": FLAGS.float()}, "segment_ids must be bool or integer"),
    ({"global_qkv": (Q, K)}, "global_qkv must be .* got 2 items"),
    ({"global_qkv": (Q[:, :, :2], K, V)}, r"the query of global_qkv has shape \(2, 4, 2, 8\)"),
    ({"bias": torch.zeros(4, 4)}, r"bias must have shape .* got \(4, 4\)"),
    ({"scale": float("inf")}, "scale must be finite, got inf"),
    ({"scale": torch.tensor(0.5)}, "scale must be a Python number, got a Tensor"),
    ({"attention_mask": FLAGS.tolist()}, "attention_mask must be a tensor, got a list"),
    ({"softcap": 0.0}, "softcap must be positive and finite, got 0.0"),
    ({"dropout_p": -0.1}, "dropout_p must be between 0 and 1, got -0.1"),
]


def arguments(change):
    return {"query": Q, "key": K, "value": V, "window": 4} | change


@pytest.mark.parametrize("change, message", BAD)
def test_eager(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lfattn.sliding_window(**arguments(change))


@pytest.mark.parametrize("change, message", BAD)
def test_compiled(change, message):
    compiled = torch.compile(lfattn.sliding_window, fullgraph=True, backend="eager")
    with pytest.raises(Exception, match=message):
        compiled(**arguments(change))


def test_an_odd_window_after_even_ones_is_named_when_compiled():
    compiled = torch.compile(lfattn.sliding_window, fullgraph=True, backend="eager", dynamic=True)
    for window in (4, 6):
        torch.testing.assert_close(
            compiled(Q, K, V, window), lfattn.sliding_window(Q, K, V, window)
        )
    with pytest.raises(Exception, match=r"window must be even.* got 7"):
        compiled(Q, K, V, 7)


def test_direct_calls_are_checked_too():
    op = torch.ops.lfattn
    with pytest.raises(ValueError, match="dilation must be at least 1"):
        op.sliding_window(Q, K, V, 2, 2, [0])
    with pytest.raises(ValueError, match="needs a seed"):
        op.sliding_window(Q, K, V, 2, 2, dropout_p=0.5)
    with pytest.raises(ValueError, match="global_qkv needs a query, a key and a value"):
        op.sliding_window(Q, K, V, 2, 2, global_key=K)
    out, lse = op.sliding_window(Q, K, V, 2, 2)
    with pytest.raises(ValueError, match="grad_out must be"):
        op._sliding_window_backward(out, lse, out[:, :, :5], None, False, Q, K, V, 2, 2)
