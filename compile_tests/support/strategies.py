"""The one Hypothesis strategy that every backend is tested with."""

import torch
from hypothesis import strategies as st

from lfattn.tools.selftest import LAYOUTS, Case

FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ALL_DTYPES = (*FUSED_DTYPES, torch.float64)
SIZES = (1, 5, 16, 24, 32, 64, 80)


def _maybe(*values):
    return st.none() | st.sampled_from(values)


def _any_of(*strategies):
    """`|` drops a branch that equals another, but only while Hypothesis's cache holds it."""
    return st.sampled_from(strategies).flatmap(lambda strategy: strategy)


@st.composite
def cases(draw, dtypes=FUSED_DTYPES, small=False, content=False):
    longest = 120 if small else 300
    length = draw(st.integers(0, 40) | st.integers(0, longest) | st.integers(longest // 2, longest))
    side = _any_of(
        st.integers(0, 8), st.integers(0, length // 2 + 1), st.sampled_from([length, 2**40])
    )
    key_heads, group = draw(st.integers(1, 2)), draw(st.sampled_from([1, 1, 2, 3]))
    batch = draw(st.integers(1, 3))
    if small and batch * key_heads * group > 4:
        batch, key_heads = 1, 1 if group == 3 else key_heads
    block = draw(st.sampled_from([1, 1, 1, 1, 2, 7, 32, 100]))
    step = st.integers(1, 4) | st.sampled_from([1, 2, 7, 5 if small and length > 20 else 2**33])
    per_head = st.tuples(*[step] * (key_heads * group))
    size = draw(st.sampled_from(SIZES))
    return Case(
        length=length,
        window=draw(st.tuples(side, side)),
        batch=batch,
        key_heads=key_heads,
        group=group,
        size=size,
        value_size=draw(st.just(size) | st.sampled_from(SIZES)),
        dtype=draw(st.just(dtypes[0]) | st.sampled_from(dtypes)),
        dilation=(1,) if block > 1 else draw(_any_of(st.just((1,)), st.tuples(step), per_head)),
        causal=draw(st.booleans()),
        block=block,
        padding_share=draw(_maybe(0.0, 0.05, 0.5)),
        ragged=draw(st.booleans()),
        hidden_share=draw(st.sampled_from([None, None, 0.05, 0.8])),
        global_share=draw(st.sampled_from([None, 0.0, 0.02, 0.1, 0.5, 1.0])),
        document_share=draw(_maybe(0.01, 0.1)),
        global_qkv=draw(st.booleans()),
        bias_reach=draw(_maybe(0, 3, 40)),
        content_columns=draw(_maybe(1, 6)) if content else None,
        scale=draw(_maybe(0.05, -0.2)),
        softcap=draw(_maybe(1.5, 30.0)),
        dropout_p=draw(st.sampled_from([0.0, 0.0, 0.1, 0.6])),
        through_lse=draw(st.booleans()),
        layouts=draw(st.tuples(*[st.sampled_from(LAYOUTS)] * 4)),
        mask_dtype=draw(st.sampled_from([torch.bool, torch.int64, torch.uint8])),
        seed=draw(st.integers(0, 2**31)),
    )
