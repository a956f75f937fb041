"""Does the op behave as torch expects of an op?"""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import lfattn
from compile_tests.support.tools import qkv, run_python
from lfattn.backends import dense
from lfattn.core.call import QKV, Call
from lfattn.core.dropout import draw_seed
from lfattn.core.pattern import Pattern

OP = torch.ops.lfattn.sliding_window.default


def test_the_schema_is_frozen():
    assert str(OP._schema).startswith(
        "lfattn::sliding_window(Tensor query, Tensor key, Tensor value, int left, int right, "
        "int[] dilation=[1], bool causal=False, int block=1, Tensor? attention_mask=None, "
        "Tensor? global_attention_mask=None, Tensor? segment_ids=None, Tensor? global_query=None, "
        "Tensor? global_key=None, Tensor? global_value=None, Tensor? bias=None, float? scale=None, "
        "float? softcap=None, float dropout_p=0., Tensor? seed=None, "
        "Tensor? bias_by_query=None, Tensor? bias_by_key=None, Tensor? bias_buckets=None, "
        "SymInt first_example=0, SymInt first_head=0, SymInt first_token=0, Tensor? key_mask=None"
    )


@pytest.mark.parametrize("backend", ["tvm", "chunks", "dense"])
@pytest.mark.parametrize("everything", [False, True])
def test_opcheck(backend, everything):
    inputs = [torch.randn(2, 20, 2, 8).transpose(1, 2), *qkv()[1:]]
    options = {}
    if everything:
        names = ("global_query", "global_key", "global_value")
        options = dict(zip(names, qkv(requires_grad=True), strict=True)) | {
            "dilation": [1, 2],
            "global_attention_mask": torch.rand(2, 20) < 0.2,
            "segment_ids": (torch.rand(2, 20) < 0.1).cumsum(1),
            "bias": torch.randn(2, 5, requires_grad=True),
            "softcap": 3.0,
            "dropout_p": 0.2,
            "seed": torch.tensor(5),
        }
    with lfattn.use_backend(backend):
        report = torch.library.opcheck(OP, (*(x.requires_grad_() for x in inputs), 3, 2), options)
    assert set(report.values()) == {"SUCCESS"}


def test_meta_tensors():
    query, key, _ = qkv(device="meta", requires_grad=True)
    value = torch.empty(2, 2, 20, 5, device="meta")
    out, lse = lfattn.sliding_window(query, key, value, 4, dropout_p=0.1, return_lse=True)
    assert (out.shape, lse.shape, out.is_meta) == ((2, 2, 20, 5), (2, 2, 20), True)
    assert torch.autograd.grad(out.sum(), key)[0].shape == key.shape


def test_fake_cuda_tensors():
    with FakeTensorMode():
        query = torch.empty(2, 2, 20, 8, device="cuda", dtype=torch.bfloat16)
        out, lse = lfattn.sliding_window(query, query, query, 4, return_lse=True)
    assert (out.device.type, out.dtype, lse.dtype) == ("cuda", torch.bfloat16, torch.float32)


def test_the_output_follows_the_querys_layout_and_can_be_changed_in_place():
    query = torch.randn(2, 20, 2, 8).transpose(1, 2).requires_grad_()
    assert lfattn.sliding_window(query, query, query, 4).mul_(2).transpose(1, 2).is_contiguous()
    assert lfattn.sliding_window(*qkv(), 4).is_contiguous()


@pytest.mark.parametrize("backend", ["tvm", "chunks", "dense"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_casts_the_inputs_and_nothing_inside(backend, dtype):
    inputs = qkv(requires_grad=True)
    with lfattn.use_backend(backend):
        expected = lfattn.sliding_window(*(x.to(dtype) for x in inputs), 4)
        expected_grads = torch.autograd.grad(expected.sum(), inputs)
        with torch.autocast("cpu", dtype):
            out = lfattn.sliding_window(inputs[0].to(dtype), *inputs[1:], 4)
            grads = torch.autograd.grad(out.sum(), inputs)
    torch.testing.assert_close((out, grads), (expected, expected_grads), rtol=0, atol=0)


def test_autocast_leaves_float64():
    with torch.autocast("cpu"):
        assert lfattn.sliding_window(*qkv(dtype=torch.float64), 4).dtype == torch.float64


def test_forward_mode_raises():
    query, key, value = qkv()
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda q: lfattn.sliding_window(q, key, value, 4), (query,), (query,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        lfattn.sliding_window(query, key, forward_ad.make_dual(value, value), 4)


def test_double_backward_raises():
    query, key, value = qkv(requires_grad=True)
    out = lfattn.sliding_window(query, key, value, 4)
    (grad,) = torch.autograd.grad(out.sum(), query, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (out.sum() + grad.square().sum()).backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_replays_under_checkpointing(reentrant):
    def attend(x):
        return lfattn.sliding_window(x, x, x, 8, dropout_p=0.5)

    source, grads = qkv()[0], []
    for run in (attend, lambda x: checkpoint(attend, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        x = source.clone().requires_grad_()
        run(x).square().sum().backward()
        grads.append(x.grad)
    assert torch.equal(*grads)


@pytest.mark.parametrize(
    "window, options",
    [
        ((3, 5), {"dilation": [1, 4]}),
        (100, {"causal": True}),
        ((2, 4), {"block": 6}),
        ((2, 4), {"block": 6, "causal": True}),
    ],
)
def test_flops_count_the_band(window, options):
    inputs = qkv(requires_grad=True)
    scores = int(dense.allowed(Call(QKV(*inputs), Pattern.parse(window, **options))).sum())
    with FlopCounterMode(display=False) as counter:
        out = lfattn.sliding_window(*inputs, window, **options)
        assert counter.get_total_flops() == scores * 2 * 2 * 8
        out.sum().backward()
        assert counter.get_total_flops() == scores * 7 * 2 * 8


def test_import_is_light_and_the_flop_formula_arrives_later():
    code = """
        import sys, torch, lfattn
        print([x for x in ("tvm", "tvm_ffi", "triton", "transformers") if x in sys.modules])
        from torch.utils.flop_counter import flop_registry
        print(torch.ops.lfattn.sliding_window in flop_registry)
    """
    assert run_python(code).split() == ["[]", "True"]


def test_the_seed_varies_on_a_device_that_draws_in_32_bits(monkeypatch):
    def narrow(*args, **options):
        *bounds, shape = args
        return draw(*[(x + 2**31) % 2**32 - 2**31 for x in bounds], shape, **options)

    draw = torch.randint
    monkeypatch.setattr(torch, "randint", narrow)
    seeds = torch.stack([draw_seed(torch.device("cpu")) for _ in range(20)])
    assert len((seeds >> 32).unique()) == len(seeds.int().unique()) == 20
