"""Does a patched model make the host wait for a GPU no more often than the stock one does?

The CPU stands in, and the calls that would copy a value from a GPU are counted.
"""

import copy

import pytest
import torch
from torch.overrides import TorchFunctionMode

import lfattn
from compile_tests.support.internals import encoder_of
from compile_tests.support.models import tiny, tokens
from lfattn.backends.common import capture
from lfattn.ops import global_rows

READS = {"item", "tolist", "nonzero", "__bool__", "__int__", "__index__", "__float__", "equal"}


class Waits(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        by_mask = name == "__getitem__" and getattr(args[1], "dtype", None) == torch.bool
        self.count += name in READS or by_mask
        return func(*args, **kwargs or {})


def waits(model, inputs):
    with Waits() as mode:
        model(**inputs)
    return mode.count


@pytest.fixture(autouse=True)
def _gpu(monkeypatch):
    monkeypatch.setattr(capture, "DEVICES", ("cpu",))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(global_rows, "most_in_an_example", lambda masks: 99)  # CPU only


@pytest.mark.parametrize("options", [{}, {"window": 4}], ids=["bare", "window"])
@pytest.mark.parametrize(
    "model_type, implementation",
    [
        *((x, None) for x in ("bert", "modernbert", "longformer", "deberta-v2", "t5", "mpnet")),
        ("roberta", "eager"),
    ],
)
def test_no_more_than_stock(model_type, implementation, options):
    stock = tiny(model_type, implementation=implementation)
    model = lfattn.patch(copy.deepcopy(stock), **options)
    stock, model = encoder_of(stock), encoder_of(model)
    ids, mask = tokens().values()
    positions = {} if model_type == "t5" else {"position_ids": torch.arange(2, 42).repeat(2, 1)}
    for more in (
        *({"attention_mask": x} for x in (mask, mask.bool(), mask.float(), torch.ones_like(mask))),
        {"attention_mask": mask} | positions,
        positions,
        {},
    ):
        inputs = {"input_ids": ids} | more
        model(**inputs)
        # Some stock models take no bools.
        as_numbers = {name: x * 1 for name, x in inputs.items()}
        assert waits(model, inputs) <= min(waits(stock, as_numbers), 1), more


@pytest.mark.parametrize("dtype", [torch.long, torch.float32])
def test_a_capture_reads_nothing(monkeypatch, dtype):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    model, inputs = lfattn.patch(tiny("bert"), window=4, global_tokens="none"), tokens()
    inputs["attention_mask"] = inputs["attention_mask"].to(dtype)
    with lfattn.use_backend("dense"), torch.profiler.profile() as profile:
        assert waits(model, inputs) == 0
    # The profiler also sees within ops.
    seen = [(x.name, x.cpu_parent and x.cpu_parent.name) for x in profile.events()]
    reads = {parent for name, parent in seen if name in ("aten::is_nonzero", "aten::nonzero")}
    assert reads <= {"aten::_assert_async"}  # which reads only on the CPU


@pytest.mark.parametrize(
    "model_type, is_capturing, kind",
    [("bert", False, ValueError), ("bert", True, RuntimeError), ("mpnet", False, RuntimeError)],
)
def test_an_additive_mask_is_still_refused(monkeypatch, model_type, is_capturing, kind):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_capturing)
    model, inputs = lfattn.patch(tiny(model_type), window=4), tokens()
    with pytest.raises(kind, match=r"attention_mask.* Pass 1 for real tokens"):
        model(inputs["input_ids"], (inputs["attention_mask"] - 1) * 1e4)
