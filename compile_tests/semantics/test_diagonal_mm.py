"""Is `diagonal_mm` the band of a dense product, on every backend?"""

import math

import pytest
import torch
from hypothesis import given, settings
from torch.utils.flop_counter import FlopCounterMode

import lfattn
from compile_tests.support.backends import DEVICE, SUBJECTS
from compile_tests.support.strategies import cases
from compile_tests.support.tools import backends_used, qkv
from lfattn.core.band import MODES
from lfattn.tools.selftest import TOLERANCE, Case, Sample

BANDED = [name for name in SUBJECTS if name not in ("dense", "triton")]


def specification(a, b, window, mode, dilation):
    (left, right), length = window, a.shape[2]
    position, column = (
        torch.arange(length, device=a.device),
        torch.arange(left + right + 1, device=a.device),
    )
    keys = (
        position[:, None] + (column - left) * torch.tensor(dilation, device=a.device)[:, None, None]
    )
    exists = (keys >= 0) & (keys < length)
    keys = keys.where(exists, length).expand(*a.shape[:3], -1)  # a spare column for the others
    if mode == "scores":
        return torch.nn.functional.pad(a @ b.mT, (0, 1)).gather(3, keys)
    matrix = a.new_zeros(*a.shape[:3], length + 1).scatter_add(3, keys, a)[..., :-1]
    return (matrix if mode == "context" else matrix.mT) @ b


def check(case, mode):
    """Outputs and gradients, on a case's layouts."""
    window = tuple(min(side, case.length + 3) for side in case.window)
    width = case.size if mode == "scores" else sum(window) + 1
    plain = {"length": case.length, "batch": case.batch, "dtype": case.dtype, "seed": case.seed}
    plain |= {"key_heads": case.key_heads * case.group, "layouts": case.layouts}
    leaves = Sample(Case(window=window, size=width, value_size=case.size, **plain), DEVICE).leaves
    inputs = [leaves[name].requires_grad_() for name in ("query", "value")]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    found = lfattn.diagonal_mm(*inputs, window, mode=mode, dilation=case.dilation)
    expected = specification(*exact, window, mode, case.dilation)
    upstream = torch.randn_like(found)
    for x, truth in zip(
        (found, *torch.autograd.grad(found, inputs, upstream)),
        (expected, *torch.autograd.grad(expected, exact, upstream.double())),
        strict=True,
    ):
        largest = max(truth.detach().abs().max().item(), 1) if truth.numel() else 1
        torch.testing.assert_close(x.double(), truth, rtol=0, atol=TOLERANCE[case.dtype] * largest)


@pytest.mark.sweep_after_first("mode")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", BANDED)
def test_matches_dense(name, mode):
    subject = SUBJECTS[name]

    @settings(max_examples=subject.examples // 3)
    @given(cases(subject.dtypes))
    def run(case):
        with subject.stand_in(), lfattn.use_backend(subject.name):
            check(case, mode)

    run()


@pytest.mark.parametrize("name", BANDED)
def test_worked_on_paper(name):
    with SUBJECTS[name].running():
        x = torch.tensor([1.0, 2, 3, 4]).view(1, 1, 4, 1)
        band = lfattn.diagonal_mm(x, 10 * x, (1, 0), mode="scores", dilation=2)
        assert band[0, 0].tolist() == [[0, 10], [0, 40], [30, 90], [80, 160]]
        band[0, 0, :2, 0] = math.nan  # these stand for keys before the first
        for mode, sums in (("context", [10, 80, 300, 800]), ("transposed", [100, 400, 270, 640])):
            assert (
                lfattn.diagonal_mm(band, x, (1, 0), mode=mode, dilation=2).flatten().tolist()
                == sums
            )
        assert lfattn.diagonal_mm(x * math.nan, x, (1, 0), mode="scores")[0, 0, 0, 0] == 0


@pytest.mark.parametrize("name", BANDED)
def test_more_diagonals_than_any_piece_holds(name):
    with SUBJECTS[name].stand_in(), lfattn.use_backend(SUBJECTS[name].name):
        check(Case(700, (600, 550), 1, 1, size=70), "scores")


@pytest.mark.parametrize("mode", MODES)
def test_as_an_op(mode):
    a = torch.randn(1, 2, 6, 3 if mode == "scores" else 4, dtype=torch.float64, requires_grad=True)
    b = torch.randn(1, 2, 6, 3, dtype=torch.float64, requires_grad=True)

    def product(a, b):
        return lfattn.diagonal_mm(a, b, (2, 1), mode=mode, dilation=[1, 2])

    report = torch.library.opcheck(torch.ops.lfattn.diagonal_mm.default, (a, b, 2, 1, mode, [1, 2]))
    assert set(report.values()) == {"SUCCESS"}
    assert torch.autograd.gradgradcheck(product, (a, b))
    torch.testing.assert_close(
        torch.compile(product, fullgraph=True, backend="aot_eager")(a, b), product(a, b)
    )
    assert product(a.to("meta"), b.to("meta")).shape == product(a, b).shape
    with FlopCounterMode(display=False) as counter:
        product(a, b)
    assert counter.get_total_flops() == 2 * 3 * ((6 + 5 + 4 + 5) + (6 + 4 + 2 + 4))


@pytest.mark.parametrize("asked, serves", [("dense", "tvm"), ("triton", "tvm"), ("loop", "loop")])
def test_a_backend_without_a_product_leaves_it_to_auto(asked, serves):
    with SUBJECTS["tvm"].running(), lfattn.use_backend(asked), backends_used() as used:
        with torch.autocast(DEVICE, torch.bfloat16):
            assert lfattn.diagonal_mm(*qkv()[:2], 4, mode="scores").dtype == torch.bfloat16
    assert used == [serves]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"mode": "qk"}, "mode is 'qk'"),
        ({"mode": "context"}, r"a has shape \(2, 2, 20, 8\).*needs \(2, 2, 20, 5\)"),
        ({"mode": "scores", "dilation": 0}, "dilation must be at least 1"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        lfattn.diagonal_mm(*qkv()[:2], 4, **options)
