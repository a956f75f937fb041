"""Do models avoid what another device would refuse, or would do in N x N memory?"""

from unittest import mock

import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import lfattn
from compile_tests.support.models import tiny, tokens
from compile_tests.support.windowed import LONG, both


@torch.no_grad()
def test_sdpa_gets_no_mask_with_grouped_heads():
    """On CUDA, only its math kernel takes both."""
    llamas = [tiny("llama", num_key_value_heads=2) for _ in range(2)]
    cases = [
        (lfattn.patch(llamas[0]), llamas[1], tokens()),
        (*both("qwen3", is_causal=False, num_key_value_heads=2), tokens(LONG)),
    ]
    functional = torch.nn.functional
    for ours, stock, inputs in cases:
        real, sdpa = inputs["attention_mask"].bool(), functional.scaled_dot_product_attention
        with mock.patch.object(functional, "scaled_dot_product_attention", wraps=sdpa) as noted:
            found = ours(**inputs)[0]
        assert_close(found[real], stock(**inputs)[0][real], atol=1e-4, rtol=1e-4)
        assert {call.args[1].shape[1] for call in noted.call_args_list} == {4}


def test_packed_documents_take_no_maximum_in_64_bits():
    """Apple's GPUs have none in `scatter_reduce`."""
    dtypes = set()

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.__name__.startswith("scatter_reduce"):
                dtypes.add(args[0].dtype)
            return function(*args, **kwargs or {})

    model = lfattn.patch(tiny("bert"), window=8)
    with Noting():
        model(tokens()["input_ids"], seq_idx=torch.arange(40).expand(2, -1) // 25)
    assert dtypes == {torch.int32}
