"""Do torch.func's transforms give what autograd gives, one sample at a time?"""

import pytest
import torch
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap

import lfattn
from compile_tests.support.tools import backends_used, qkv

SAMPLES = 3
PROJECTIONS = ("query", "key", "value", "global_query", "global_key", "global_value")
MASKS = ("attention_mask", "global_attention_mask", "segment_ids")
CONTENT = ("by_query", "by_key", "buckets")


@pytest.fixture(autouse=True)
def _portable():
    with lfattn.use_backend("chunks"):
        yield


def draw(name):
    if name in MASKS:
        return torch.rand(2, 12) < {"attention_mask": 0.8}.get(name, 0.2)
    if name == "buckets":
        return torch.randint(8, (5,))
    heads = 2 if name.endswith(("key", "value")) and name != "by_key" else 4
    return torch.randn((4, 5) if name == "bias" else (2, heads, 12, 8), dtype=torch.float64)


def loss(leaves, others, dropout_p=0.0):
    given = leaves | others
    query, key, value, *special = (given[name] for name in PROJECTIONS)
    content = "buckets" in given and lfattn.ContentBias(*(given[name] for name in CONTENT))
    out, lse = lfattn.sliding_window(
        query,
        key,
        value,
        4,
        dilation=[1, 2, 3, 1],
        global_qkv=special,
        bias=content or given.get("bias"),
        dropout_p=dropout_p,
        return_lse=True,
        **{name: given[name] for name in MASKS},
    )
    return out.square().sum() + lse.sigmoid().sum(), out


def split(given):
    leaves = {name: x for name, x in given.items() if x.is_floating_point()}
    return leaves, {name: x for name, x in given.items() if name not in leaves}


def by_autograd(leaves, others, **options):
    leaves = {name: x.detach().requires_grad_() for name, x in leaves.items()}
    total, out = loss(leaves, others, **options)
    return dict(zip(leaves, torch.autograd.grad(total, list(leaves.values())), strict=True)), out


@pytest.mark.parametrize(
    "extra, batched, calls",
    [
        ((), ("value",), 2),
        ((), MASKS, 2),
        (CONTENT, (*PROJECTIONS, *MASKS, "by_key"), 2),
        (("bias",), PROJECTIONS, 2),
        (("bias",), ("bias",), 2),
        (("bias",), ("query", *MASKS), 1 + SAMPLES),
        (("bias",), ("bias", "segment_ids"), 2 * SAMPLES),
        (CONTENT, ("buckets",), 2 * SAMPLES),
    ],
)
def test_per_sample_gradients(extra, batched, calls):
    shared = {name: draw(name) for name in (*PROJECTIONS, *MASKS, *extra)}
    samples = [shared | {name: draw(name) for name in batched} for _ in range(SAMPLES)]
    stacked = shared | {name: torch.stack([x[name] for x in samples], 1) for name in batched}
    axes = tuple({name: 1 if name in batched else None for name in x} for x in split(stacked))
    with backends_used() as used:
        grads, out = vmap(grad(loss, has_aux=True), axes)(*split(stacked))
    assert len(used) == calls
    for index, sample in enumerate(samples):
        found = {name: x[index] for name, x in grads.items()}, out[index]
        torch.testing.assert_close(found, by_autograd(*split(sample)))


def attend(x, **options):
    return lfattn.sliding_window(x, x.sin(), x.cos(), 4, **options)


def gradient_of(function, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x).square().sum(), x)[0]


def product(x):
    scores = lfattn.diagonal_mm(x, x.sin(), 4, mode="scores", dilation=[1, 2])
    return lfattn.diagonal_mm(scores, torch.ones(x.shape), 4, mode="context")


@pytest.mark.parametrize("backend", ["tvm", "dense"])
@pytest.mark.parametrize("function", [attend, product])
def test_transforms_nest_in_any_order(function, backend):
    def total(x):
        return function(x).square().sum()

    x = torch.randn(2, SAMPLES, 1, 2, 9, 8)
    with lfattn.use_backend(backend):
        expected = torch.stack([gradient_of(function, one) for one in x.flatten(0, 1)]).view_as(x)
        out, pull_back = vjp(function, x[0, 0])
        torch.testing.assert_close(pull_back(2 * out), (expected[0, 0],))
        torch.testing.assert_close(vmap(vmap(grad(total)))(x), expected)
        torch.testing.assert_close(vmap(grad(lambda x: vmap(total)(x).sum()))(x), expected)
        torch.testing.assert_close(gradient_of(vmap(function), x[0]), expected[0])
        assert vmap(function)(x[0, :0]).shape == (0, 1, 2, 9, 8)


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_jacrev(dropout_p):
    def function(x, bias):
        torch.manual_seed(1)
        return attend(x, bias=bias, dropout_p=dropout_p)

    inputs = torch.randn(1, 2, 5, 2), torch.randn(2, 3)
    expected = torch.autograd.functional.jacobian(function, inputs)
    torch.testing.assert_close(jacrev(function, (0, 1))(*inputs), expected)
    torch.testing.assert_close(jacrev(function)(*inputs), expected[0])


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_randomness_and_the_backward_drops_the_same(randomness, has_bias):
    def weights_and_gradient(query):
        def attend(value, bias):
            bias = bias if has_bias else None
            return lfattn.sliding_window(query, query, value, 8, bias=bias, dropout_p=0.5)

        # With the identity for values, the output is the weights, and the gradient their transpose.
        identity = torch.eye(10).expand(2, 2, 10, 10)
        weights, pull_back = vjp(attend, identity, torch.ones(2, 3))
        return weights, pull_back(identity)[0]

    query = torch.randn(2, 2, 10, 4).expand(SAMPLES, -1, -1, -1, -1)
    weights, gradient = vmap(weights_and_gradient, randomness=randomness)(query)
    torch.testing.assert_close(gradient, weights.mT)
    assert torch.equal(weights[0] == 0, weights[2] == 0) == (randomness == "same")
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(weights_and_gradient)(query)


def test_derivatives_that_the_op_lacks_raise():
    def total(x):
        return attend(x).square().sum()

    x = torch.randn(1, 2, 5, 2)
    for forward_mode in (
        jacfwd(attend),
        hessian(total),
        lambda x: jvp(vmap(attend), (x[None],), (x[None],)),
        lambda x: jvp(vjp(attend, x)[1], (x,), (x,)),
        jacfwd(product),
        hessian(lambda x: product(x).square().sum()),
    ):
        with pytest.raises(NotImplementedError, match="forward-mode"):
            forward_mode(x)
    for second in (
        grad(lambda x: grad(total)(x).sum()),
        jacrev(jacrev(total)),
        lambda x: gradient_of(grad(total), x),
        lambda x: gradient_of(vmap(grad(total)), x[None]),
    ):
        with pytest.raises(NotImplementedError, match="no second derivative"):
            second(x)


def test_the_banded_product_has_second_derivatives():
    def total(x):
        return product(x).square().sum()

    x = torch.randn(1, 2, 5, 2)
    expected = torch.autograd.functional.hessian(total, x)
    torch.testing.assert_close(jacrev(grad(total))(x), expected, rtol=1e-4, atol=1e-3)


def test_functionalize_and_the_op_called_directly():
    def direct(x):
        return torch.ops.lfattn.sliding_window(x, x.sin(), x.cos(), 2, 2)[0].square().sum()

    x = torch.randn(1, 2, 9, 8)
    torch.testing.assert_close(torch.func.functionalize(attend)(x), attend(x))
    torch.testing.assert_close(grad(direct)(x), gradient_of(attend, x))


def test_a_message_gives_the_shape_of_one_sample():
    with pytest.raises(ValueError, match=r"must have 4 dimensions .* got shape \(2, 20, 8\)"):
        vmap(attend)(qkv()[0])


def test_compiled():
    per_sample = vmap(grad(lambda x, first: attend(x, global_attention_mask=first).square().sum()))
    inputs = torch.randn(SAMPLES, 1, 2, 9, 8), torch.rand(SAMPLES, 1, 9) < 0.3
    compiled = torch.compile(per_sample, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), per_sample(*inputs))
