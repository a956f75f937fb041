"""Does torch.func give a patched model's gradients for each example?"""

import pytest
import torch
from torch.func import functional_call, grad, vmap

import lfattn
from compile_tests.support.models import tiny, tokens


@pytest.mark.sweep_after_first
@pytest.mark.parametrize(
    "model_type, options, length",
    [
        ("bert", {}, 40),
        ("bert", {"max_length": 256}, 200),
        ("bert", {"window": 8, "global_projections": True}, 40),
        *((name, {"window": 8}, 40) for name in ("roberta", "modernbert", "deberta-v2", "mpnet")),
        ("longformer", {}, 40),
    ],
)
def test_per_sample_gradients(model_type, options, length):
    model, inputs = lfattn.patch(tiny(model_type), **options), tokens(length)
    weights = dict(model.named_parameters())

    def total(weights, example):
        one = {name: x[None] for name, x in example.items()}
        found = functional_call(model, weights, kwargs=one)
        return found.last_hidden_state.sin().sum()

    found = vmap(grad(total), (None, 0))({name: x.detach() for name, x in weights.items()}, inputs)
    for index in range(len(inputs["input_ids"])):
        one = total(weights, {name: x[index] for name, x in inputs.items()})
        expected = torch.autograd.grad(one, list(weights.values()), materialize_grads=True)
        torch.testing.assert_close(
            [x[index] for x in found.values()], expected, atol=1e-4, rtol=1e-4
        )
