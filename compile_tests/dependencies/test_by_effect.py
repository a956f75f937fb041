"""If a dependency stops calling us or passing things on, does a patched model say so?"""

import re

import pytest
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import lfattn
from compile_tests.support.internals import as_in_a_new_process
from compile_tests.support.models import tiny, tokens
from compile_tests.support.tools import ROOT, run_python
from lfattn.core.dependencies import LAST_TESTED

NAMES_IT = r"This is {} \d\S+, and the last that lfattn was tested with is \d"


def route(monkeypatch, function):
    monkeypatch.setitem(AttentionInterface._global_mapping, "lfattn", function)


def without_a_mask(module, query, key, value, mask, **options):
    return sdpa_attention_forward(module, query, key, value, None, **options)


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_call_that_never_reaches_our_attention(monkeypatch, is_compiled):
    model = lfattn.patch(tiny("bert"), window=4)
    as_in_a_new_process(monkeypatch)
    route(monkeypatch, without_a_mask)
    with pytest.raises(RuntimeError, match="ran without calling lfattn's attention"):
        (torch.compile(model, backend="eager") if is_compiled else model)(**tokens())


def test_one_compiled_model_does_not_end_the_check_for_others(monkeypatch):
    torch.compile(lfattn.patch(tiny("bert"), window=4), backend="eager")(**tokens())
    model = lfattn.patch(tiny("bert"), window=4)
    route(monkeypatch, without_a_mask)
    with pytest.raises(RuntimeError, match="ran without calling lfattn's attention"):
        model(**tokens())


def test_layers_that_are_compiled_alone_dropped_or_gone_raise_nothing():
    model, inputs = lfattn.patch(tiny("bert"), window=4), tokens()
    expected = model(**inputs)[0]
    for layer in model.encoder.layer:
        layer.compile(backend="eager", fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(model(**inputs)[0], expected)
    empty = lfattn.patch(tiny("roberta"), window=4)
    del empty.encoder.layer[:]
    dropping = lfattn.patch(tiny("bart"), window=4).train().encoder
    dropping.layerdrop = 1.0
    assert empty(**inputs)[0].shape == dropping(**inputs)[0].shape


@pytest.mark.parametrize(
    "model_type, options, old, new",
    [
        ("bert", {"global_projections": True}, "lfattn_global_qkv", None),
        ("albert", {"layers": {1: {"window": 8}}}, "lfattn_run", None),
        ("bert", {}, "scaling", "scale"),
        ("bert", {}, "dropout", "dropout_p"),
    ],
)
def test_a_keyword_that_is_lost_or_renamed(monkeypatch, model_type, options, old, new):
    def renaming(*args, **keywords):
        value = keywords.pop(old)
        return attend(*args, **keywords, **({new: value} if new else {}))

    model = lfattn.patch(tiny(model_type), window=4, **options)
    attend = AttentionInterface()["lfattn"]
    route(monkeypatch, renaming)
    with pytest.raises(RuntimeError, match=NAMES_IT.format("transformers")):
        model(**tokens())


@pytest.mark.sweep
def test_methods_that_another_library_wrapped_first(tmp_path):
    code = """
        import sys, peft, torch, transformers
        seen = []
        def logged(owner, name):
            original = getattr(owner, name)
            def method(self, *args, **kwargs):
                seen.append((args, kwargs))
                return original(self, *args, **kwargs)
            setattr(owner, name, method)
        for owner in (transformers.PreTrainedModel, peft.PeftModel):
            logged(owner, "save_pretrained")
        logged(peft.PeftModel, "__init__")
        import lfattn
        from compile_tests.support.models import tiny
        folder = sys.argv[1]
        tiny("bert").save_pretrained(f"{folder}/stock", True)
        print(seen == [((f"{folder}/stock", True), {})])
        model = lfattn.patch(transformers.BertModel.from_pretrained(f"{folder}/stock"), window=6)
        model.save_pretrained(f"{folder}/model", True)
        peft.get_peft_model(model, peft.LoraConfig()).save_pretrained(f"{folder}/adapter")
        for name in ("model", "adapter"):
            print(lfattn.describe(lfattn.from_pretrained(f"{folder}/{name}")).options["window"])
    """
    assert run_python(code, tmp_path).split() == ["True", "6", "6"]


def test_the_docs_and_the_errors_give_the_same_last_releases():
    text = (ROOT / "docs" / "install.md").read_text()
    for package, last in LAST_TESTED.items():
        assert re.search(rf"^\| {package} \| \S+ \| {re.escape(last)} \|$", text, re.I | re.M)
